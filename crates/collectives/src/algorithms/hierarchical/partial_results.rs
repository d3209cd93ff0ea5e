//! The partial results of a node of the hierarchy: one vector for each of its maximal subtrees.

use std::ops::Range;

use rankwire_core::{Element, Exchange, Rank, Step};

use crate::algorithms::recursive_halving::Combine;
use crate::flow;
use crate::layout::{Hierarchy, MergeStep, NodeId, merge_subtrees};
use crate::operator::Side;

pub(super) struct PartialResults<'a, P> {
    hierarchy: &'a Hierarchy,
    combine: Combine<'a, P>,
    node: NodeId,
    /// The elements of the caller's slice that each vector stands for.
    pub range: Range<usize>,
    /// The vectors, one after another.
    pub data: Vec<P>,
    scratch: Vec<P>,
}

impl<'a, P: Element> PartialResults<'a, P> {
    pub fn new(hierarchy: &'a Hierarchy, combine: Combine<'a, P>) -> Self {
        PartialResults { hierarchy, combine, node: 0, range: 0..0, data: Vec::new(), scratch: Vec::new() }
    }

    /// Starts over with the values of one rank.
    pub fn load(&mut self, rank: Rank, values: &[P], range: Range<usize>) {
        values[range.clone()].clone_into(&mut self.data);
        (self.node, self.range) = (self.hierarchy.positions[rank], range);
    }

    /// Starts over with the results of `node` for `len` elements, which [`store_into`](Self::store_into) must fill.
    pub fn reserve(&mut self, node: NodeId, len: usize) {
        (self.node, self.range) = (node, 0..len);
        self.data.resize(self.hierarchy.nodes[node].subtrees.len() * len, P::zeroed());
    }

    /// Copies these results to their range in `whole`, which has the same node and starts at element 0.
    pub fn store_into(&self, whole: &mut Self) {
        let targets = whole.data.chunks_mut(whole.range.len().max(1));
        for (target, vector) in targets.zip(self.data.chunks(self.range.len().max(1))) {
            target[self.range.clone()].copy_from_slice(vector);
        }
    }

    /// Sends the elements in `sent` to `to`, and drops all but those in `kept`.
    pub fn send_half(&mut self, exchange: &Exchange<'_>, [sent, kept]: [Range<usize>; 2], to: Rank) -> Step {
        self.pack_range(sent);
        exchange.send(&self.scratch, to)?;
        self.pack_range(kept.clone());
        std::mem::swap(&mut self.data, &mut self.scratch);
        self.range = kept;
        Ok(())
    }

    fn pack_range(&mut self, range: Range<usize>) {
        self.scratch.clear();
        for vector in self.data.chunks(self.range.len().max(1)) {
            self.scratch.extend_from_slice(&vector[range.start - self.range.start..][..range.len()]);
        }
    }

    /// Receives the sibling's results for the same range, and becomes the parent's.
    pub async fn recv_sibling(&mut self, exchange: &Exchange<'_>, from: Rank) -> Step {
        let nodes = &self.hierarchy.nodes;
        let count = nodes[nodes[self.node].sibling].subtrees.len() * self.range.len();
        flow::recv_with(exchange, count, from, |received| self.merge_sibling(received)).await
    }

    fn merge_sibling(&mut self, received: &[P]) {
        let (nodes, len) = (&self.hierarchy.nodes, self.range.len());
        let node = &nodes[self.node];
        let (sibling, parent) = (&nodes[node.sibling], &nodes[node.parent]);
        self.node = node.parent;
        if let ([own], [other], [_]) = (&node.subtrees[..], &sibling.subtrees[..], &parent.subtrees[..]) {
            return (self.combine)(&mut self.data, received, Side::of(other.first_rank, own.first_rank));
        }
        let stack = &mut self.scratch;
        stack.clear();
        merge_subtrees(&node.subtrees, &sibling.subtrees, |step| match step {
            MergeStep::PushFirst(index) => stack.extend_from_slice(&self.data[index * len..][..len]),
            MergeStep::PushSecond(index) => stack.extend_from_slice(&received[index * len..][..len]),
            MergeStep::Combine => {
                let top = stack.len() - len;
                let (rest, right) = stack.split_at_mut(top);
                (self.combine)(&mut rest[top - len..], right, Side::Right);
                stack.truncate(top);
            }
        });
        std::mem::swap(&mut self.data, &mut self.scratch);
    }
}
