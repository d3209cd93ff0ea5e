//! Broadcast, reduce, gather and scatter along the edges of the [`Tree`], in `log n` steps.

use std::ops::Range;

use rankwire_core::{Comm, Element, Exchange, Rank, Step};

use crate::flow;
use crate::operator::{Operator, Partials, Side, merge};
use crate::tree::Tree;

/// A rank's edges when results are collected at `root`: the root represents every subtree that it is in, and the first
/// rank any other. With root 0, these are the edges of [`Tree::parent`].
pub(crate) struct Edges {
    tree: Tree,
    rank: Rank,
    root: Rank,
    leaf: usize,
    /// The levels at which it has a child. Level 0 is within a pair.
    levels: Range<u32>,
    pub parent: Option<Rank>,
    /// The ranks that it represents.
    subtree: Range<Rank>,
}

impl Edges {
    #[inline]
    pub fn new(comm: &Comm, root: Rank) -> Edges {
        let (tree, rank) = (Tree::new(comm.size()), comm.rank());
        let leaf = tree.get_containing_leaf(rank);
        let first = u32::from(leaf >= tree.pairs);
        let mut edges = Edges { tree, rank, root, leaf, levels: first..first, parent: None, subtree: rank..rank + 1 };
        for level in first..=tree.leaves.ilog2() {
            let subtree = tree.get_subtree(leaf, 1 << level);
            if edges.get_representative(&subtree) != rank {
                edges.parent = Some(edges.get_representative(&subtree));
                break;
            }
            (edges.levels.end, edges.subtree) = (level + 1, subtree);
        }
        edges
    }

    #[inline]
    fn get_representative(&self, ranks: &Range<Rank>) -> Rank {
        if ranks.contains(&self.root) { self.root } else { ranks.start }
    }

    #[inline]
    fn is_childless(&self) -> bool {
        self.levels.is_empty()
    }

    /// Whether it has a parent and children.
    #[inline]
    pub fn is_inner(&self) -> bool {
        self.parent.is_some() && !self.is_childless()
    }

    /// Sends `buffer` to each child, the one with the largest subtree first.
    #[inline(always)]
    pub fn send_to_children<T: Element>(&self, exchange: &Exchange<'_>, buffer: &[T]) -> Step {
        self.children().rev().try_for_each(|(child, _)| exchange.send(buffer, child))
    }

    /// Each child and the ranks that it represents, in the order that they are combined.
    #[inline]
    fn children(&self) -> impl DoubleEndedIterator<Item = (Rank, Range<Rank>)> + Send {
        self.levels.clone().map(|level| {
            let ranks = match level.checked_sub(1) {
                None => self.rank ^ 1..(self.rank ^ 1) + 1,
                Some(level) => self.tree.get_subtree(self.leaf ^ (1 << level), 1 << level),
            };
            (self.get_representative(&ranks), ranks)
        })
    }

    /// Where the blocks of `ranks`, of `count` elements each, are among those of this rank's subtree.
    #[inline]
    fn locate_blocks(&self, ranks: Range<Rank>, count: usize) -> Range<usize> {
        (ranks.start - self.subtree.start) * count..(ranks.end - self.subtree.start) * count
    }

    /// This rank's partial results, which are a copy if they will change and it is not the root.
    #[inline(always)]
    fn open_partials<'a, T: Element, O: Operator<T>>(
        &self,
        partials: &'a mut Partials<T, O>,
        op: &O,
        values: &'a mut [T],
    ) -> &'a mut [O::Partial] {
        if self.parent.is_none() || self.is_childless() { partials.open(op, values) } else { partials.copy(op, values) }
    }
}

#[inline(always)]
pub(crate) async fn broadcast<T: Element>(exchange: &Exchange<'_>, buffer: &mut [T], root: Rank) -> Step {
    let edges = Edges::new(exchange.comm(), root);
    if let Some(parent) = edges.parent {
        exchange.recv(buffer, parent).await?;
    }
    edges.send_to_children(exchange, buffer)
}

/// Returns on `root` once every rank has called it.
pub(crate) async fn acknowledge(exchange: &Exchange<'_>, root: Rank) -> Step {
    let edges = Edges::new(exchange.comm(), root);
    for (child, _) in edges.children() {
        flow::await_token(exchange, child).await?;
    }
    edges.parent.map_or(Ok(()), |parent| exchange.send_signature(parent))
}

#[inline(always)]
pub(crate) async fn reduce<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    root: Rank,
) -> Step {
    let (edges, count) = (Edges::new(exchange.comm(), root), values.len());
    let (mut partials, mut scratch) = (Partials::new(), Partials::<T, O>::new());
    let (local, received) = (edges.open_partials(&mut partials, op, values), scratch.room(count));
    for (child, _) in edges.children() {
        exchange.recv(received, child).await?;
        merge(op, local, received, Side::of(child, edges.rank));
    }
    match edges.parent {
        Some(parent) => exchange.send(local, parent)?,
        None => partials.close(op, values, 0..count),
    }
    Ok(())
}

pub(crate) async fn reduce_segmented<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    root: Rank,
) -> Step {
    let (edges, mut partials) = (Edges::new(exchange.comm(), root), Partials::new());
    for segment in flow::split_segments::<O::Partial>(0..values.len()) {
        let values = &mut values[segment.range.clone()];
        let local = edges.open_partials(&mut partials, op, values);
        for (child, _) in edges.children() {
            let side = Side::of(child, edges.rank);
            segment.recv(exchange, local, child, Some(&|local, received| merge(op, local, received, side))).await?;
        }
        match edges.parent {
            Some(parent) => segment.send(exchange, local, parent).await?,
            None => partials.close(op, values, 0..segment.range.len()),
        }
    }
    Ok(())
}

pub(crate) async fn gather<T: Element>(exchange: &Exchange<'_>, block: &[T], all: &mut [T], root: Rank) -> Step {
    let (edges, rank, count) = (Edges::new(exchange.comm(), root), exchange.comm().rank(), block.len());
    if let Some(parent) = edges.parent.filter(|_| edges.is_childless()) {
        return exchange.send(block, parent);
    }
    let mut scratch = vec![T::zeroed(); if rank == root { 0 } else { edges.subtree.len() * count }];
    let blocks = if rank == root { all } else { &mut scratch };
    blocks[edges.locate_blocks(rank..rank + 1, count)].copy_from_slice(block);
    for (child, ranks) in edges.children() {
        exchange.recv(&mut blocks[edges.locate_blocks(ranks, count)], child).await?;
    }
    edges.parent.map_or(Ok(()), |parent| exchange.send(blocks, parent))
}

pub(crate) async fn scatter<T: Element>(exchange: &Exchange<'_>, all: &[T], block: &mut [T], root: Rank) -> Step {
    let (edges, rank, count) = (Edges::new(exchange.comm(), root), exchange.comm().rank(), block.len());
    let mut scratch = Vec::new();
    if let Some(parent) = edges.parent {
        if edges.is_childless() {
            return exchange.recv(block, parent).await;
        }
        scratch.resize(edges.subtree.len() * count, T::zeroed());
        exchange.recv(&mut scratch, parent).await?;
    }
    let blocks = if rank == root { all } else { &scratch };
    block.copy_from_slice(&blocks[edges.locate_blocks(rank..rank + 1, count)]);
    let mut children = edges.children().rev();
    children.try_for_each(|(child, ranks)| exchange.send(&blocks[edges.locate_blocks(ranks, count)], child))
}
