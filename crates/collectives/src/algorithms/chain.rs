//! A scan along a chain. Each rank sends the next a *stack*: the totals of the whole subtrees that cover the ranks so
//! far, with the latest and smallest on top. A prefix is the stack folded from the top down.

use bytemuck::cast_slice;
use rankwire_core::{Comm, Element, Exchange, Step};

use crate::flow;
use crate::operator::{Operator, Partials, Side, is_direct, merge};
use crate::tree::Tree;

/// What a rank does with the stack.
#[derive(Clone, Copy)]
struct StackUpdate {
    /// How many totals it gets.
    depth: usize,
    /// How many of them it replaces by the total of the subtree that it completes.
    merged_count: usize,
    is_last: bool,
}

impl StackUpdate {
    #[inline]
    fn new(comm: &Comm) -> StackUpdate {
        let (tree, rank) = (Tree::new(comm.size()), comm.rank());
        let (depth, merged_count) = match tree.get_leaf(rank) {
            Some(leaf) if leaf < tree.pairs => (leaf.count_ones(), 0),
            Some(leaf) => (leaf.count_ones(), leaf.trailing_ones()),
            None => ((rank / 2).count_ones() + 1, (rank / 2).trailing_ones() + 1),
        };
        StackUpdate { depth: depth as usize, merged_count: merged_count as usize, is_last: rank + 1 == comm.size() }
    }
}

/// Puts a total from the stack in front of `prefix`, or in its place if that is to hold nothing yet.
#[inline]
fn prepend_total<T: Element, O: Operator<T>>(op: &O, prefix: &mut [O::Partial], total: &[O::Partial], is_empty: bool) {
    if is_empty { flow::copy(prefix, total) } else { merge(op, prefix, total, Side::Left) }
}

/// The whole stack is one message.
#[inline]
pub(crate) async fn scan<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    is_exclusive: bool,
) -> Step {
    let (rank, len, update) = (exchange.comm().rank(), values.len(), StackUpdate::new(exchange.comm()));
    if update.depth == 0 && is_direct::<T, O>() {
        return if update.is_last { Ok(()) } else { exchange.send(values, 1) };
    }
    let mut stack = Partials::<T, O>::new();
    // The top comes first, after room for one more.
    let stack = stack.room((update.depth + 1) * len);
    if rank > 0 {
        exchange.recv(&mut stack[len..], rank - 1).await?;
    }
    let mut prefixes = Partials::new();
    let (prefix, (own, totals)) = (prefixes.open(op, values), stack.split_at_mut(len));
    flow::copy(own, prefix);
    for index in 0..update.depth {
        let total = &totals[index * len..][..len];
        prepend_total(op, prefix, total, is_exclusive && index == 0);
        if index < update.merged_count && !update.is_last {
            merge(op, own, total, Side::Left);
        }
    }
    if rank > 0 {
        prefixes.close(op, values, 0..len);
    }
    if update.is_last {
        return Ok(());
    }
    if update.merged_count > 0 {
        stack.copy_within(..len, update.merged_count * len);
    }
    exchange.send(&stack[update.merged_count * len..], rank + 1)
}

/// A segment at a time, with a message for each total.
pub(crate) async fn scan_pipelined<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    is_exclusive: bool,
) -> Step {
    let (rank, update) = (exchange.comm().rank(), StackUpdate::new(exchange.comm()));
    let (mut prefixes, mut own_totals) = (Partials::new(), Partials::new());
    for segment in flow::split_segments::<O::Partial>(0..values.len()) {
        let values = &mut values[segment.range.clone()];
        // Until the merged totals are in, an inclusive prefix is this rank's new total.
        let mut own = (is_exclusive && update.merged_count > 0 && !update.is_last).then(|| own_totals.copy(op, values));
        let prefix = prefixes.open(op, values);
        for index in 0..=update.depth {
            if index == update.merged_count && !update.is_last {
                segment.send(exchange, own.take().as_deref().unwrap_or(prefix), rank + 1).await?;
            }
            if index < update.depth {
                let total = flow::receive_buffer::<O::Partial>(exchange, prefix.len(), rank - 1).await?;
                prepend_total(op, prefix, cast_slice(&total), is_exclusive && index == 0);
                if let Some(own) = &mut own {
                    merge(op, own, cast_slice(&total), Side::Left);
                }
                if index >= update.merged_count && !update.is_last {
                    flow::forward_buffer::<O::Partial>(exchange, total, rank + 1)?;
                }
            }
        }
        if rank > 0 {
            segment.acknowledge(exchange, rank - 1)?;
            prefixes.close(op, values, 0..values.len());
        }
    }
    Ok(())
}
