//! The short rounds in which ranks set something up together.

use rankwire_core::{Comm, Element, Exchange, Rank, Step, stable_hash};

use crate::allreduce;
use crate::operator::Operator;
use crate::tree::Tree;

pub(crate) async fn reduce(exchange: &Exchange<'_>, value: u64, op: impl Operator<u64>) -> Step<u64> {
    let mut values = [value];
    allreduce::in_place(exchange, &mut values, &op).await.map(|()| values[0])
}

/// Joins the ranks' lists at rank 0, which alone gets the result, in rank order.
pub(crate) async fn collect<T: Element>(exchange: &Exchange<'_>, mut list: Vec<T>) -> Step<Option<Vec<T>>> {
    let (tree, rank) = (Tree::new(exchange.comm().size()), exchange.comm().rank());
    for child in tree.children(rank, tree.leaves) {
        list.extend_from_slice(bytemuck::cast_slice(&exchange.recv_buffer::<T>(child).await?));
    }
    match tree.parent(rank) {
        Some(parent) => exchange.send(&list, parent).map(|()| None),
        None => Ok(Some(list)),
    }
}

/// Hands rank 0's `list` down the tree, and returns what is left of it here. `share(list, first)` gives the part for
/// the ranks from `first` on, and may take that out.
pub(crate) async fn spread<T: Element>(
    exchange: &Exchange<'_>,
    list: Option<Vec<T>>,
    share: impl Fn(&mut Vec<T>, Rank) -> Vec<T>,
) -> Step<Vec<T>> {
    let (tree, rank) = (Tree::new(exchange.comm().size()), exchange.comm().rank());
    let mut list = match tree.parent(rank) {
        Some(parent) => exchange.recv_buffer::<T>(parent).await?.into_vec(),
        None => list.unwrap_or_default(),
    };
    tree.children(rank, tree.leaves).rev().try_for_each(|child| exchange.send(&share(&mut list, child), child))?;
    Ok(list)
}

/// Waits until every rank has made the call, and derives a communicator of the same ranks.
pub(crate) async fn duplicate(exchange: &Exchange<'_>) -> Step<Comm> {
    allreduce::barrier(exchange).await?;
    Ok(exchange.comm().derive(exchange.comm().group().clone(), exchange.name(), false)?)
}

/// A hash of a list of numbers.
pub(crate) fn digest(numbers: impl IntoIterator<Item = usize>) -> u64 {
    numbers.into_iter().fold(0, |hash, number| stable_hash(&[hash, number as u64]))
}
