//! Reductions of long vectors by recursive halving, in which each rank sends and combines the vector about once. With
//! the allgather or gather that follows, these are Rabenseifner's algorithms.
//!
//! The vector has one *slot* for each leaf of the [`Tree`]. Partners are one leaf apart, then two, then four, so every
//! element is combined in the tree's order. Each leaf ends up with the slot whose number is its own, bits reversed.

use std::ops::Range;

use rankwire_core::{Element, Exchange, Rank, Step};

use super::team::{Offsets, Team};
use crate::flow;
use crate::layout::Layout;
use crate::operator::{Operator, Partials, Side, merge};
use crate::selection::get_halving_chunk_bytes;
use crate::tree::Tree;

/// `combine(local, received, side of received)`.
pub(super) type Combine<'a, P> = &'a (dyn Fn(&mut [P], &[P], Side) + Sync);

fn get_chunk_len<P>(exchange: &Exchange<'_>) -> usize {
    flow::count_elements::<P>(get_halving_chunk_bytes(Layout::of(exchange.comm())))
}

/// The offsets of equal slots for `len` elements.
pub(super) fn split_evenly(tree: Tree, len: usize) -> impl Fn(usize) -> usize + Sync {
    move |slot| (len as u64 * slot as u64 / tree.leaves as u64) as usize
}

fn get_slot(tree: Tree, leaf: usize) -> usize {
    leaf.reverse_bits().unbounded_shr(usize::BITS - tree.leaves.ilog2())
}

/// The elements of the aligned group of `width` slots around `slot`.
fn locate_slots(offsets: Offsets<'_>, slot: usize, width: usize) -> Range<usize> {
    let first = slot & !(width - 1);
    offsets(first)..offsets(first + width)
}

/// The elements that `leaf` keeps after its exchange at `distance`.
pub(super) fn locate_half(tree: Tree, offsets: Offsets<'_>, leaf: usize, distance: usize) -> Range<usize> {
    locate_slots(offsets, get_slot(tree, leaf), tree.leaves / distance / 2)
}

async fn halve<P: Element>(
    exchange: &Exchange<'_>,
    data: &mut [P],
    offsets: Offsets<'_>,
    combine: Combine<'_, P>,
) -> Step<Range<usize>> {
    let (tree, rank) = (Tree::new(exchange.comm().size()), exchange.comm().rank());
    let Some(leaf) = tree.get_leaf(rank) else {
        return flow::send_segmented(exchange, data, rank - 1).await.map(|()| 0..0);
    };
    if leaf < tree.pairs {
        let merge = |local: &mut [P], received: &[P]| combine(local, received, Side::Right);
        flow::recv_segmented(exchange, data, rank + 1, Some(&merge)).await?;
    }
    for distance in tree.distances() {
        let partner = tree.get_rank(leaf ^ distance);
        let halves = [leaf ^ distance, leaf].map(|leaf| locate_half(tree, offsets, leaf, distance));
        let merge = |local: &mut [P], received: &[P]| combine(local, received, Side::of(partner, rank));
        flow::sendrecv_segmented(exchange, data, halves, partner, Some(&merge)).await?;
    }
    Ok(locate_slots(offsets, get_slot(tree, leaf), 1))
}

/// Leaves the final result in this rank's slot of `values`, and anything in the others. Returns the slot's range.
async fn reduce_slot<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    offsets: Offsets<'_>,
    op: &O,
    partials: &mut Partials<T, O>,
) -> Step<Range<usize>> {
    if let Some(pair) = O::PAIR.filter(|_| exchange.comm().size() == 2) {
        return halve(exchange, values, offsets, &|local, received, _| pair(local, received)).await;
    }
    let data = partials.open(op, values);
    let slot = halve(exchange, data, offsets, &|local, received, side| merge(op, local, received, side)).await?;
    partials.close(op, values, slot.clone());
    Ok(slot)
}

/// Retraces the halving, so that every member has every slot.
pub(super) async fn allgather_slots<T: Element>(team: Team<'_>, values: &mut [T], offsets: Offsets<'_>) -> Step {
    let (Team { exchange, index, .. }, tree) = (team, Tree::new(team.size));
    let Some(leaf) = tree.get_leaf(index) else {
        return flow::recv_segmented(exchange, values, team.get_rank(index - 1), None).await;
    };
    for distance in tree.distances().rev() {
        let halves = [leaf, leaf ^ distance].map(|leaf| locate_half(tree, offsets, leaf, distance));
        flow::sendrecv_segmented(exchange, values, halves, team.get_rank(tree.get_rank(leaf ^ distance)), None).await?;
    }
    if leaf < tree.pairs { flow::send_segmented(exchange, values, team.get_rank(index + 1)).await } else { Ok(()) }
}

/// Fills the root's `values` with the slots that the other members send it, unless they are empty.
pub(super) async fn recv_slots<T: Element>(team: Team<'_>, values: &mut [T], offsets: Offsets<'_>) -> Step {
    let tree = Tree::new(team.size);
    for leaf in (0..tree.leaves).filter(|&leaf| tree.get_rank(leaf) != team.index) {
        let slot = locate_slots(offsets, get_slot(tree, leaf), 1);
        if !slot.is_empty() {
            flow::recv_segmented(team.exchange, &mut values[slot], team.get_rank(tree.get_rank(leaf)), None).await?;
        }
    }
    Ok(())
}

pub(crate) async fn allreduce<T: Element, O: Operator<T>>(exchange: &Exchange<'_>, values: &mut [T], op: &O) -> Step {
    let (tree, mut partials) = (Tree::new(exchange.comm().size()), Partials::new());
    for values in values.chunks_mut(get_chunk_len::<O::Partial>(exchange)) {
        let offsets = split_evenly(tree, values.len());
        reduce_slot(exchange, values, &offsets, op, &mut partials).await?;
        allgather_slots(Team::of_all(exchange), values, &offsets).await?;
    }
    Ok(())
}

pub(crate) async fn reduce<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    root: Rank,
) -> Step {
    let (tree, rank) = (Tree::new(exchange.comm().size()), exchange.comm().rank());
    let (mut partials, mut copy) = (Partials::new(), Vec::new());
    for mut values in values.chunks_mut(get_chunk_len::<O::Partial>(exchange)) {
        let offsets = split_evenly(tree, values.len());
        if rank != root {
            values.clone_into(&mut copy);
            values = &mut copy;
        }
        let slot = reduce_slot(exchange, values, &offsets, op, &mut partials).await?;
        if rank == root {
            recv_slots(Team::of_all(exchange), values, &offsets).await?;
        } else if !slot.is_empty() {
            flow::send_segmented(exchange, &values[slot], root).await?;
        }
    }
    Ok(())
}

/// Leaves the result for `offsets(rank)..offsets(rank + 1)` in that part of each rank's `values`.
pub(crate) async fn reduce_scatter<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    offsets: Offsets<'_>,
    op: &O,
) -> Step {
    let (tree, rank) = (Tree::new(exchange.comm().size()), exchange.comm().rank());
    let slot_offsets = |slot| offsets(tree.get_rank(slot));
    let reduced = reduce_slot(exchange, values, &slot_offsets, op, &mut Partials::new()).await?;
    let Some(leaf) = tree.get_leaf(rank) else {
        return flow::recv_segmented(exchange, &mut values[locate_slots(offsets, rank, 1)], rank - 1, None).await;
    };
    let owner = get_slot(tree, leaf);
    if owner != leaf {
        let ranges = [reduced, locate_slots(&slot_offsets, leaf, 1)];
        flow::sendrecv_segmented(exchange, values, ranges, tree.get_rank(owner), None).await?;
    }
    if leaf < tree.pairs {
        flow::send_segmented(exchange, &values[locate_slots(offsets, rank + 1, 1)], rank + 1).await?;
    }
    Ok(())
}
