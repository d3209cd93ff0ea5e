//! The hierarchical collectives that only move data.

use std::ops::Range;

use rankwire_core::{Element, Exchange, Rank, Step};

use super::leaders::Leaders;
use crate::algorithms::pipeline::{self, Edges};
use crate::algorithms::team::Offsets;
use crate::algorithms::{recursive_doubling, ring};
use crate::counts::Starts;
use crate::flow;
use crate::selection::{fills_chain, suits_ring};

/// Down the hierarchy. If `is_long`, through one pipeline that passes each leader once and branches into its group.
pub(crate) async fn broadcast<T: Element>(
    exchange: &Exchange<'_>,
    buffer: &mut [T],
    root: Rank,
    is_long: bool,
) -> Step {
    let (leaders, bytes) = (Leaders::new(exchange, root), size_of_val(buffer));
    let mut edges = if is_long { leaders.find_group_edges(bytes) } else { leaders.find_route().into() };
    if is_long && edges.parent.is_none() {
        let ranks = |group| leaders.get_leader(group);
        let team = leaders.get_team(&ranks);
        let fanout = if fills_chain(bytes, team.size) { 1 } else { 2 };
        let local_children = edges.children;
        edges = Edges::new(team, leaders.hierarchy.find_group(root), fanout);
        edges.children.extend(local_children);
    }
    pipeline::broadcast(exchange, buffer, &edges).await
}

/// Gathers at the leaders, which run an allgather and broadcast its result. Rank `r`'s block goes to
/// `offsets(r)..offsets(r + 1)`, but until the broadcast the blocks in `all` are in the order of the positions.
pub(crate) async fn allgather<T: Element>(
    exchange: &Exchange<'_>,
    block: &[T],
    all: &mut [T],
    offsets: Offsets<'_>,
    is_long: bool,
) -> Step {
    let leaders = Leaders::new(exchange, 0);
    let (hierarchy, route) = (leaders.hierarchy, leaders.find_group_route());
    let permuted_starts = (!hierarchy.is_in_rank_order)
        .then(|| Starts::new(&Vec::from_iter(hierarchy.ranks.iter().map(|&rank| offsets(rank + 1) - offsets(rank)))));
    let get_offset = |position| permuted_starts.as_ref().map_or_else(|| offsets(position), |it| it.at(position));
    let locate = |node: usize| {
        let positions = &hierarchy.nodes[node].positions;
        get_offset(positions.start)..get_offset(positions.end)
    };
    all[locate(hierarchy.positions[exchange.comm().rank()])].copy_from_slice(block);
    for &(child, node) in &route.children {
        flow::recv_segmented(exchange, &mut all[locate(node)], child, None).await?;
    }
    if let Some(parent) = route.parent {
        flow::send_segmented(exchange, &all[locate(route.node)], parent).await?;
        return leaders.broadcast_in_group(all).await;
    }
    let (ranks, len) = (|group| leaders.get_leader(group), all.len());
    let group_offsets = |group: usize| hierarchy.groups.get(group).map_or(len, |&node| locate(node).start);
    let team = leaders.get_team(&ranks);
    match is_long && suits_ring(size_of_val(all), team.size) {
        true => ring::allgather(team, None, all, &group_offsets).await?,
        false => recursive_doubling::allgather(team, all, &group_offsets, 1).await?,
    }
    if !hierarchy.is_in_rank_order {
        let permuted = all.to_vec();
        for (position, &rank) in hierarchy.ranks.iter().enumerate() {
            all[offsets(rank)..offsets(rank + 1)].copy_from_slice(&permuted[locate(position)]);
        }
    }
    leaders.broadcast_in_group(all).await
}

/// Blocks of `count` elements, in place. Each leader gathers its members' blocks, sends every other leader one message,
/// and scatters what it receives.
pub(crate) async fn alltoall<T: Element>(exchange: &Exchange<'_>, values: &mut [T], count: usize) -> Step {
    let (leaders, len) = (Leaders::new(exchange, 0), values.len());
    let (hierarchy, leader) = (leaders.hierarchy, leaders.get_leader(leaders.group));
    if exchange.comm().rank() != leader {
        exchange.send(values, leader)?;
        return exchange.recv(values, leader).await;
    }
    let get_members = |group: usize| &hierarchy.ranks[hierarchy.nodes[hierarchy.groups[group]].positions.clone()];
    let (members, group_count) = (get_members(leaders.group), hierarchy.groups.len());
    // A row for each member, the leader first, with a block for each rank.
    let mut rows = values.repeat(members.len());
    let locate = |row: usize, rank: Rank| -> Range<usize> { row * len + rank * count..row * len + (rank + 1) * count };
    for (row, &member) in members.iter().enumerate().skip(1) {
        exchange.recv(&mut rows[row * len..][..len], member).await?;
    }
    let mut packed = Vec::new();
    // This group comes last, so that its blocks stay in `packed`.
    for group in (1..=group_count).map(|distance| (leaders.group + distance) % group_count) {
        packed.clear();
        for &to in get_members(group) {
            (0..members.len()).for_each(|row| packed.extend_from_slice(&rows[locate(row, to)]));
        }
        if group != leaders.group {
            exchange.send(&packed, leaders.get_leader(group))?;
        }
    }
    for group in (0..group_count).map(|distance| (leaders.group + group_count - distance) % group_count) {
        let sources = get_members(group);
        if group != leaders.group {
            packed.resize(members.len() * sources.len() * count, T::zeroed());
            exchange.recv(&mut packed, leaders.get_leader(group)).await?;
        }
        let slots = (0..members.len()).flat_map(|row| sources.iter().map(move |&from| locate(row, from)));
        slots.zip(packed.chunks(count.max(1))).for_each(|(slot, block)| rows[slot].copy_from_slice(block));
    }
    values.copy_from_slice(&rows[..len]);
    members.iter().enumerate().skip(1).try_for_each(|(row, &member)| exchange.send(&rows[row * len..][..len], member))
}
