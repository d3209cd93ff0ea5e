//! Hierarchical allreduce and reduce, with the same bits as the flat ones.
//!
//! The members reduce to their group's leader. If the vector `is_long`, the leaders go on by recursive halving, a chunk
//! at a time. Otherwise an allreduce goes on by recursive doubling, and a reduce up the hierarchy.

use bytemuck::cast_slice;
use rankwire_core::{Element, Exchange, Rank, Step};

use super::leaders::Leaders;
use super::partial_results::PartialResults;
use crate::algorithms::recursive_halving::{self, Combine, locate_half, split_evenly};
use crate::algorithms::team::{Offsets, Team};
use crate::flow;
use crate::layout::Route;
use crate::operator::{Operator, Partials, is_direct, merge};
use crate::selection::{HIERARCHICAL_CHUNK_BYTES, SEGMENT_BYTES};
use crate::tree::Tree;

/// One rank's part in a reduction. It depends only on the type of the partial results, to be compiled less often.
struct Reduction<'a, P> {
    leaders: Leaders<'a>,
    route: Route,
    /// Few enough elements that any node's results for them are one segment.
    segment_len: usize,
    segment_results: PartialResults<'a, P>,
    results: PartialResults<'a, P>,
}

impl<'a, P: Element> Reduction<'a, P> {
    fn new(leaders: Leaders<'a>, route: Route, combine: Combine<'a, P>) -> Self {
        let segment_len = flow::count_elements::<P>(SEGMENT_BYTES / leaders.hierarchy.max_subtree_count);
        let [segment_results, results] = [(); 2].map(|()| PartialResults::new(leaders.hierarchy, combine));
        Reduction { leaders, route, segment_len, segment_results, results }
    }

    fn get_chunk_len(&self) -> usize {
        self.segment_len * (HIERARCHICAL_CHUNK_BYTES / SEGMENT_BYTES)
    }

    /// Reduces `values` along the route, a segment at a time. A rank with no parent gets the `results`.
    async fn reduce_along_route(&mut self, values: &[P]) -> Step {
        let Reduction { leaders: Leaders { exchange, .. }, route, segment_results, results, .. } = self;
        if route.parent.is_none() {
            results.reserve(route.node, values.len());
        }
        for segment in flow::split_segments_of(self.segment_len, 0..values.len()) {
            if let (Some(parent), []) = (route.parent, &route.children[..]) {
                segment.send(exchange, &values[segment.range.clone()], parent).await?;
                continue;
            }
            segment_results.load(exchange.comm().rank(), values, segment.range.clone());
            for &(child, _) in &route.children {
                segment_results.recv_sibling(exchange, child).await?;
                segment.acknowledge(exchange, child)?;
            }
            match route.parent {
                Some(parent) => segment.send(exchange, &segment_results.data, parent).await?,
                None => segment_results.store_into(results),
            }
        }
        Ok(())
    }

    /// Reduces the leaders' `results`, by recursive halving into slots if there are `slot_offsets`, and otherwise by
    /// recursive doubling. An extra leader is left with no elements.
    async fn reduce_among_leaders(&mut self, team: Team<'_>, slot_offsets: Option<Offsets<'_>>) -> Step {
        let (exchange, results, tree) = (self.leaders.exchange, &mut self.results, Tree::new(team.size));
        let Some(leaf) = tree.get_leaf(team.index) else {
            return results.send_half(exchange, [results.range.clone(), 0..0], team.get_rank(team.index - 1));
        };
        if leaf < tree.pairs {
            results.recv_sibling(exchange, team.get_rank(team.index + 1)).await?;
        }
        for distance in tree.distances() {
            let partner = team.get_rank(tree.get_rank(leaf ^ distance));
            match slot_offsets {
                Some(offsets) => {
                    let halves = [leaf ^ distance, leaf].map(|leaf| locate_half(tree, offsets, leaf, distance));
                    results.send_half(exchange, halves, partner)?;
                }
                None => exchange.send(&results.data, partner)?,
            }
            results.recv_sibling(exchange, partner).await?;
        }
        Ok(())
    }
}

/// Converts final results back to elements.
fn store_results<T: Element, O: Operator<T>>(op: &O, results: &[O::Partial], values: &mut [T]) {
    if is_direct::<T, O>() { values.copy_from_slice(cast_slice(results)) } else { op.narrow(results, values) }
}

/// The chunks of `len` elements: at least one.
fn split_chunks<P: Element>(
    reduction: &Reduction<'_, P>,
    len: usize,
    is_long: bool,
) -> impl Iterator<Item = std::ops::Range<usize>> + Send + use<P> {
    let chunk_len = if is_long { reduction.get_chunk_len() } else { len.max(1) };
    flow::split_segments_of(chunk_len, 0..len).map(|chunk| chunk.range)
}

pub(crate) async fn allreduce<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    is_long: bool,
) -> Step {
    let (leaders, mut partials) = (Leaders::new(exchange, 0), Partials::new());
    let combine = |local: &mut [O::Partial], received: &[O::Partial], side| merge(op, local, received, side);
    let mut reduction = Reduction::new(leaders, leaders.find_group_route(), &combine);
    let ranks = |group| leaders.get_leader(group);
    let (team, tree) = (leaders.get_team(&ranks), Tree::new(leaders.hierarchy.groups.len()));
    for chunk in split_chunks(&reduction, values.len(), is_long) {
        let values = &mut values[chunk];
        reduction.reduce_along_route(partials.open(op, values)).await?;
        if reduction.route.parent.is_none() {
            let offsets = split_evenly(tree, values.len());
            reduction.reduce_among_leaders(team, is_long.then_some(&offsets)).await?;
            store_results(op, &reduction.results.data, &mut values[reduction.results.range.clone()]);
            match tree.get_leaf(team.index) {
                _ if is_long => recursive_halving::allgather_slots(team, values, &offsets).await?,
                None => exchange.recv(values, team.get_rank(team.index - 1)).await?,
                Some(leaf) if leaf < tree.pairs => exchange.send(values, team.get_rank(team.index + 1))?,
                Some(_) => {}
            }
        }
        leaders.broadcast_in_group(values).await?;
    }
    Ok(())
}

pub(crate) async fn reduce<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    root: Rank,
    is_long: bool,
) -> Step {
    let (leaders, mut partials, mut slot) = (Leaders::new(exchange, root), Partials::new(), Vec::new());
    let combine = |local: &mut [O::Partial], received: &[O::Partial], side| merge(op, local, received, side);
    let route = if is_long { leaders.find_group_route() } else { leaders.find_route() };
    let mut reduction = Reduction::new(leaders, route, &combine);
    let ranks = |group| leaders.get_leader(group);
    let team = leaders.get_team(&ranks);
    for chunk in split_chunks(&reduction, values.len(), is_long) {
        let values = &mut values[chunk];
        reduction.reduce_along_route(partials.open(op, values)).await?;
        if reduction.route.parent.is_some() {
            continue;
        }
        let offsets = split_evenly(Tree::new(team.size), values.len());
        if is_long {
            reduction.reduce_among_leaders(team, Some(&offsets)).await?;
        }
        let PartialResults { data, range, .. } = &reduction.results;
        if exchange.comm().rank() == root {
            store_results(op, data, &mut values[range.clone()]);
            if is_long {
                recursive_halving::recv_slots(team, values, &offsets).await?;
            }
        } else if !range.is_empty() {
            slot.resize(range.len(), T::zeroed());
            store_results(op, data, &mut slot);
            flow::send_segmented(exchange, &slot, root).await?;
        }
    }
    Ok(())
}
