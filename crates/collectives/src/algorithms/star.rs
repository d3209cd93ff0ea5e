//! Short allreduces, allgathers and alltoalls between processes that share cores.
//!
//! Such a process gets one time slice in each round of the kernel's scheduler, so every step of a tree costs about half
//! a round. Here a whole subtree sends to its first rank, the *centre*, which runs recursive doubling with the other
//! centres and answers them all.

use std::ops::Range;

use rankwire_core::{Comm, Element, Exchange, Step};

use super::recursive_halving::Combine;
use super::team::Offsets;
use crate::layout::Layout;
use crate::operator::Side;
use crate::selection::get_star_width;
use crate::tree::Tree;

/// The tree, how many of its leaves a star has, and the first leaf of this rank's star.
fn find_star(comm: &Comm) -> (Tree, usize, usize) {
    let (tree, width) = (Tree::new(comm.size()), get_star_width(Layout::of(comm)));
    (tree, width, tree.get_containing_leaf(comm.rank()) & !(width - 1))
}

/// Fills `all` from every rank's own block, which is at `offsets(rank)..offsets(rank + 1)`.
pub(crate) async fn allgather<T: Element>(exchange: &Exchange<'_>, all: &mut [T], offsets: Offsets<'_>) -> Step {
    let ((tree, width, first_leaf), rank) = (find_star(exchange.comm()), exchange.comm().rank());
    let members = tree.get_subtree(first_leaf, width);
    let locate = |ranks: Range<usize>| offsets(ranks.start)..offsets(ranks.end);
    if rank != members.start {
        exchange.send(&all[locate(rank..rank + 1)], members.start)?;
        return exchange.recv(all, members.start).await;
    }
    for member in members.clone().skip(1) {
        exchange.recv(&mut all[locate(member..member + 1)], member).await?;
    }
    for distance in tree.distances().filter(|&distance| distance >= width) {
        let partner = tree.get_rank(first_leaf ^ distance);
        exchange.send(&all[locate(tree.get_subtree(first_leaf, distance))], partner)?;
        exchange.recv(&mut all[locate(tree.get_subtree(first_leaf ^ distance, distance))], partner).await?;
    }
    members.skip(1).rev().try_for_each(|member| exchange.send(all, member))
}

/// Blocks of `count` elements, in place, through one star of all the ranks.
pub(crate) async fn alltoall<T: Element>(exchange: &Exchange<'_>, values: &mut [T], count: usize) -> Step {
    let (size, len) = (exchange.comm().size(), values.len());
    if exchange.comm().rank() > 0 {
        exchange.send(values, 0)?;
        return exchange.recv(values, 0).await;
    }
    let mut rows = values.repeat(size);
    for from in 1..size {
        exchange.recv(&mut rows[from * len..][..len], from).await?;
    }
    for to in (0..size).rev() {
        for from in 0..size {
            values[from * count..][..count].copy_from_slice(&rows[from * len + to * count..][..count]);
        }
        if to > 0 {
            exchange.send(values, to)?;
        }
    }
    Ok(())
}

/// Reduces `local` in the tree's order and leaves the result on every rank, using `received` for the incoming operands.
pub(crate) async fn allreduce<P: Element>(
    exchange: &Exchange<'_>,
    local: &mut [P],
    received: &mut [P],
    combine: Combine<'_, P>,
) -> Step {
    let ((tree, width, first_leaf), rank, len) = (find_star(exchange.comm()), exchange.comm().rank(), local.len());
    let centre = tree.get_rank(first_leaf);
    if rank != centre {
        exchange.send(local, centre)?;
        return exchange.recv(local, centre).await;
    }
    // The results of the finished subtrees that still lack a right sibling, largest first.
    let (mut stack, mut depth) = (local.repeat(width.ilog2() as usize + 1), 0);
    for leaf in first_leaf..first_leaf + width {
        let top = &mut stack[depth * len..][..len];
        if leaf != first_leaf {
            exchange.recv(top, tree.get_rank(leaf)).await?;
        }
        if leaf < tree.pairs {
            exchange.recv(received, tree.get_rank(leaf) + 1).await?;
            combine(top, received, Side::Right);
        }
        for _ in 0..(leaf - first_leaf).trailing_ones() {
            let (left, right) = stack[(depth - 1) * len..].split_at_mut(len);
            combine(left, &right[..len], Side::Right);
            depth -= 1;
        }
        depth += 1;
    }
    local.copy_from_slice(&stack[..len]);
    for distance in tree.distances().filter(|&distance| distance >= width) {
        let partner = tree.get_rank(first_leaf ^ distance);
        exchange.sendrecv(local, partner, received, partner)?.await?;
        combine(local, received, Side::of(partner, rank));
    }
    (centre + 1..tree.get_rank(first_leaf + width)).rev().try_for_each(|member| exchange.send(local, member))
}
