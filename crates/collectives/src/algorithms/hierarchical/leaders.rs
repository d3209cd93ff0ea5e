//! A rank's view of the hierarchy in one call.

use rankwire_core::{Element, Exchange, Rank, Step};

use crate::algorithms::pipeline::{self, Edges};
use crate::algorithms::team::Team;
use crate::layout::{Hierarchy, Layout, Route};
use crate::selection::fills_chain;

#[derive(Clone, Copy)]
pub(super) struct Leaders<'a> {
    pub exchange: &'a Exchange<'a>,
    pub hierarchy: &'a Hierarchy,
    /// It leads its process and its group. Rank 0, for a collective with no root.
    pub root: Rank,
    /// The index of this rank's group.
    pub group: usize,
}

impl<'a> Leaders<'a> {
    pub fn new(exchange: &'a Exchange<'a>, root: Rank) -> Leaders<'a> {
        let hierarchy = Layout::of(exchange.comm()).get_hierarchy();
        Leaders { exchange, hierarchy, root, group: hierarchy.find_group(exchange.comm().rank()) }
    }

    pub fn get_leader(self, group: usize) -> Rank {
        self.hierarchy.get_leader(self.hierarchy.groups[group], self.root)
    }

    /// The team of the groups' leaders, of which this rank must be one. `ranks` must call [`Self::get_leader`].
    pub fn get_team(self, ranks: &'a (dyn Fn(usize) -> Rank + Sync)) -> Team<'a> {
        Team { exchange: self.exchange, index: self.group, size: self.hierarchy.groups.len(), ranks }
    }

    /// This rank's edges in the whole hierarchy.
    pub fn find_route(self) -> Route {
        self.hierarchy.find_route(self.exchange.comm().rank(), self.root, self.hierarchy.get_top_node())
    }

    /// This rank's edges within its group. Only the leader has no parent.
    pub fn find_group_route(self) -> Route {
        self.hierarchy.find_route(self.exchange.comm().rank(), self.root, self.hierarchy.groups[self.group])
    }

    /// The edges on which `bytes` go from the leader to the rest of this rank's group.
    pub fn find_group_edges(self, bytes: usize) -> Edges {
        let hierarchy = self.hierarchy;
        let positions = &hierarchy.nodes[hierarchy.groups[self.group]].positions;
        if !fills_chain(bytes, positions.len()) {
            return self.find_group_route().into();
        }
        // The members are sorted by process, so the chain passes through one process after another.
        let get_index = |rank| hierarchy.positions[rank] - positions.start;
        let ranks = |index| hierarchy.ranks[positions.start + index];
        let index = get_index(self.exchange.comm().rank());
        let team = Team { exchange: self.exchange, index, size: positions.len(), ranks: &ranks };
        Edges::new(team, get_index(self.get_leader(self.group)), 1)
    }

    /// Copies the leader's `buffer` to the rest of this rank's group.
    pub async fn broadcast_in_group<T: Element>(self, buffer: &mut [T]) -> Step {
        pipeline::broadcast(self.exchange, buffer, &self.find_group_edges(size_of_val(buffer))).await
    }
}

impl From<Route> for Edges {
    /// The largest subtree comes first, since it has the furthest to go.
    fn from(route: Route) -> Edges {
        Edges { parent: route.parent, children: route.children.iter().rev().map(|&(child, _)| child).collect() }
    }
}
