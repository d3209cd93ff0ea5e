//! Recursive doubling: partners one leaf apart exchange all that they have, then those two apart, then four.
//!
//! That takes half the steps of going up the [`Tree`] and down again. The ranks of a subtree of `core_width` leaves go
//! up and down it all the same, since they share a core and their messages would only take turns.

use std::ops::Range;

use rankwire_core::{Comm, Element, Exchange, Rank, Step};

use super::team::{Offsets, Team};
use crate::flow;
use crate::operator::{Operator, Partials, Side, merge};
use crate::selection::SEGMENT_BYTES;
use crate::tree::Tree;

/// Reduces `local` and leaves the result on every rank, using `received` for the incoming operands.
///
/// It is one loop with one `await`, to keep the future small: that is copied at every call, while the partner waits.
#[inline(always)]
pub(crate) async fn allreduce<P: Element>(
    exchange: &Exchange<'_>,
    local: &mut [P],
    received: &mut [P],
    merge: impl Fn(&mut [P], &[P], Side),
    core_width: usize,
) -> Step {
    let mut distance = 0;
    while let Some(edge) = find_next_edge(exchange.comm(), &mut distance, core_width) {
        let (Edge::Child(peer) | Edge::Partner(peer) | Edge::Parent(peer)) = edge;
        if !matches!(edge, Edge::Child(_)) {
            exchange.send(local, peer)?;
        }
        exchange.recv(received, peer).await?;
        if let Edge::Parent(_) = edge {
            local.copy_from_slice(received);
            break;
        }
        merge(local, received, Side::of(peer, exchange.comm().rank()));
    }
    let (comm, tree) = (exchange.comm(), Tree::new(exchange.comm().size()));
    tree.children(comm.rank(), core_width).rev().try_for_each(|child| exchange.send(local, child))
}

#[inline(always)]
pub(crate) fn barrier(exchange: &Exchange<'_>, core_width: usize) -> impl Future<Output = Step> + Send {
    allreduce::<u8>(exchange, &mut [], &mut [], |_, _, _| (), core_width)
}

/// The peer in one step of an allreduce.
#[derive(Clone, Copy)]
enum Edge {
    Child(Rank),
    Partner(Rank),
    Parent(Rank),
}

/// `next_distance` is 0 at first, and then the distance in leaves to the subtree that is combined next.
#[inline(always)]
fn find_next_edge(comm: &Comm, next_distance: &mut usize, core_width: usize) -> Option<Edge> {
    let (tree, rank) = (Tree::new(comm.size()), comm.rank());
    let Some(leaf) = tree.get_leaf(rank) else { return Some(Edge::Parent(rank - 1)) };
    if *next_distance == 0 && leaf < tree.pairs {
        *next_distance = 1;
        return Some(Edge::Child(rank + 1));
    }
    let distance = (*next_distance).max(1);
    let peer = (distance < tree.leaves).then(|| tree.get_rank(leaf ^ distance))?;
    *next_distance = 2 * distance;
    Some(match distance < core_width {
        true if leaf & distance == 0 => Edge::Child(peer),
        true => Edge::Parent(peer),
        false => Edge::Partner(peer),
    })
}

/// Fills `all` from every member's own block, which is at `offsets(index)..offsets(index + 1)`.
pub(crate) async fn allgather<T: Element>(
    team: Team<'_>,
    all: &mut [T],
    offsets: Offsets<'_>,
    core_width: usize,
) -> Step {
    let (Team { exchange, index, .. }, tree) = (team, Tree::new(team.size));
    let locate = |members: Range<usize>| offsets(members.start)..offsets(members.end);
    for child in tree.children(index, core_width) {
        let blocks = &mut all[locate(tree.get_descendants(child))];
        flow::recv_segmented(exchange, blocks, team.get_rank(child), None).await?;
    }
    match (tree.get_leaf(index), tree.parent(index)) {
        (Some(leaf), _) if leaf & (core_width - 1) == 0 => {
            for distance in tree.distances().filter(|&distance| distance >= core_width) {
                let ranges = [leaf, leaf ^ distance].map(|leaf| locate(tree.get_subtree(leaf, distance)));
                let partner = team.get_rank(tree.get_rank(leaf ^ distance));
                flow::sendrecv_segmented(exchange, all, ranges, partner, None).await?;
            }
        }
        (_, Some(parent)) => {
            flow::send_segmented(exchange, &all[locate(tree.get_descendants(index))], team.get_rank(parent)).await?;
            flow::recv_segmented(exchange, all, team.get_rank(parent), None).await?;
        }
        (_, None) => {}
    }
    for child in tree.children(index, core_width).rev() {
        flow::send_segmented(exchange, all, team.get_rank(child)).await?;
    }
    Ok(())
}

/// At each level, partners exchange the totals of their subtrees, and the later one puts the earlier total in front of
/// its prefix. An extra rank has no partners: the rank before it passes those totals on.
pub(crate) async fn scan<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    is_exclusive: bool,
) -> Step {
    let comm = exchange.comm();
    let (mut prefixes, mut totals) = (Partials::new(), Partials::new());
    let mut chunks = values.chunks_mut(flow::count_elements::<O::Partial>(flow::get_window(comm) * SEGMENT_BYTES));
    while let Some(values) = chunks.next() {
        let total = totals.copy(op, values);
        let prefix = prefixes.open(op, values);
        ChunkScan { exchange, op, prefix, total, is_empty: is_exclusive, is_last: chunks.len() == 0 }.run().await?;
        if comm.rank() > 0 {
            prefixes.close(op, values, 0..values.len());
        }
    }
    Ok(())
}

struct ChunkScan<'a, T: Element, O: Operator<T>> {
    exchange: &'a Exchange<'a>,
    op: &'a O,
    prefix: &'a mut [O::Partial],
    /// The total of this rank's subtree.
    total: &'a mut [O::Partial],
    /// Nothing is in the prefix yet.
    is_empty: bool,
    is_last: bool,
}

impl<T: Element, O: Operator<T>> ChunkScan<'_, T, O> {
    async fn run(&mut self) -> Step {
        let (exchange, rank, size) = (self.exchange, self.exchange.comm().rank(), self.exchange.comm().size());
        let tree = Tree::new(size);
        let Some(leaf) = tree.get_leaf(rank) else {
            self.send_total(rank - 1)?;
            for _ in 0..=(rank / 2).count_ones() {
                self.recv_total(rank - 1, false, None).await?;
            }
            return Ok(());
        };
        let extra = (leaf < tree.pairs).then_some(rank + 1);
        if let Some(extra) = extra {
            self.send_total(extra)?;
            self.recv_total(extra, true, None).await?;
        }
        for distance in tree.distances() {
            let partner = tree.get_rank(leaf ^ distance);
            // The total of a subtree that reaches the last rank is in nobody's prefix. Its later half sends only a
            // token, which keeps the earlier half from running chunks ahead.
            let needs_total = tree.get_subtree(leaf, 2 * distance).end < size;
            if needs_total || partner > rank {
                self.send_total(partner)?;
            } else if !self.is_last {
                exchange.send_signature(partner)?;
            }
            if needs_total || partner < rank {
                self.recv_total(partner, needs_total, extra.filter(|_| partner < rank)).await?;
            } else if !self.is_last {
                flow::await_token(exchange, partner).await?;
            }
        }
        Ok(())
    }

    fn send_total(&self, to: Rank) -> Step {
        let total = &*self.total;
        flow::split_segments::<O::Partial>(0..total.len())
            .try_for_each(|segment| self.exchange.send(&total[segment.range], to))
    }

    async fn recv_total(&mut self, from: Rank, updates_total: bool, forward_to: Option<Rank>) -> Step {
        let (exchange, op, side) = (self.exchange, self.op, Side::of(from, self.exchange.comm().rank()));
        for flow::Segment { range, .. } in flow::split_segments::<O::Partial>(0..self.prefix.len()) {
            let count = range.len();
            let read = |received: &[O::Partial]| {
                if updates_total {
                    merge(op, &mut self.total[range.clone()], received, side);
                }
                match side {
                    Side::Left if self.is_empty => self.prefix[range].copy_from_slice(received),
                    Side::Left => merge(op, &mut self.prefix[range], received, side),
                    Side::Right => {}
                }
                forward_to.map_or(Ok(()), |extra| exchange.send(received, extra))
            };
            flow::recv_with(exchange, count, from, read).await??;
        }
        self.is_empty &= matches!(side, Side::Right);
        Ok(())
    }
}
