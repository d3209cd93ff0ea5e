//! A binary tree over a communicator's members in which each process and each host is one node.
//!
//! A *group* is a host, or a process if there is only one host. The members are sorted by group and then by process,
//! so each node covers a range of *positions* in that order. One member, its *leader*, sends and receives for a node.
//!
//! Reductions must follow the [`Tree`] and not this one. So a node's partial result has one vector for each maximal
//! subtree of the `Tree` that lies within it. For consecutive ranks those are at most two for each level.

use std::ops::Range;

use rankwire_core::Rank;
use smallvec::SmallVec;

use crate::tree::Tree;

/// An index into [`Hierarchy::nodes`]. The node of one member is its position.
pub(crate) type NodeId = usize;

/// A subtree of the [`Tree`].
#[derive(Clone, Copy)]
pub(crate) struct Subtree {
    pub first_rank: Rank,
    /// As in a binary heap: the root is 1, and the children of `i` are `2 * i` and `2 * i + 1`.
    heap_index: usize,
}

pub(crate) struct Node {
    pub positions: Range<usize>,
    /// Both are meaningless in the top node.
    pub parent: NodeId,
    pub sibling: NodeId,
    /// In rank order.
    pub subtrees: SmallVec<Subtree, 1>,
}

pub(crate) struct Hierarchy {
    /// The rank at each position.
    pub ranks: Vec<Rank>,
    /// The position of each rank.
    pub positions: Vec<usize>,
    /// Children come before their parent.
    pub nodes: Vec<Node>,
    /// The node of each group. Above them, the nodes follow the [`Tree`] for that many ranks.
    pub groups: Vec<NodeId>,
    /// Whether each rank is its own position.
    pub is_in_rank_order: bool,
    pub max_group_size: usize,
    /// The most subtrees in one node.
    pub max_subtree_count: usize,
}

/// A member's edges in the hierarchy.
pub(crate) struct Route {
    /// Each child and its node, from the bottom level up.
    pub children: SmallVec<(Rank, NodeId), 8>,
    pub parent: Option<Rank>,
    /// The highest node that the member leads.
    pub node: NodeId,
}

/// An instruction for a stack of partial results.
pub(crate) enum MergeStep {
    /// Push this subtree of the first list.
    PushFirst(usize),
    PushSecond(usize),
    /// Pop the right operand, and combine it into the left operand beneath it.
    Combine,
}

/// Returns the maximal subtrees of the union of two disjoint lists, and tells `visit` how to compute them.
pub(crate) fn merge_subtrees(
    first: &[Subtree],
    second: &[Subtree],
    mut visit: impl FnMut(MergeStep),
) -> SmallVec<Subtree, 8> {
    let (mut stack, mut first_index) = (SmallVec::<Subtree, 8>::new(), 0);
    for merged_count in 0..first.len() + second.len() {
        let second_index = merged_count - first_index;
        let get_key = |subtree: Option<&Subtree>| subtree.map_or(Rank::MAX, |subtree| subtree.first_rank);
        if get_key(first.get(first_index)) < get_key(second.get(second_index)) {
            stack.push(first[first_index]);
            visit(MergeStep::PushFirst(first_index));
            first_index += 1;
        } else {
            stack.push(second[second_index]);
            visit(MergeStep::PushSecond(second_index));
        }
        while let [.., left, right] = &mut stack[..]
            && left.heap_index ^ 1 == right.heap_index
        {
            left.heap_index /= 2;
            stack.pop();
            visit(MergeStep::Combine);
        }
    }
    stack
}

impl Hierarchy {
    /// The arguments hold, for each rank, the lowest rank of its group and of its process.
    pub fn new(group_leaders: &[Rank], process_leaders: &[Rank]) -> Hierarchy {
        let (size, tree) = (group_leaders.len(), Tree::new(group_leaders.len()));
        let mut ranks = Vec::from_iter(0..size);
        ranks.sort_by_key(|&rank| (group_leaders[rank], process_leaders[rank]));
        let (mut positions, mut nodes) = (vec![0; size], Vec::with_capacity(2 * size));
        for (position, &rank) in ranks.iter().enumerate() {
            positions[rank] = position;
            let heap_index = get_path(tree, rank) >> u32::from(rank >= 2 * tree.pairs);
            let subtrees = [Subtree { first_rank: rank, heap_index }].into();
            nodes.push(Node { positions: position..position + 1, parent: 0, sibling: 0, subtrees });
        }
        let mut groups = Vec::new();
        for group in ranks.chunk_by(|&left, &right| group_leaders[left] == group_leaders[right]) {
            let processes = group.chunk_by(|&left, &right| process_leaders[left] == process_leaders[right]);
            let processes = Vec::from_iter(processes.map(|process| {
                let members = Vec::from_iter(process.iter().map(|&rank| (get_path(tree, rank), positions[rank])));
                (members[0].0, join_by_paths(&mut nodes, &members))
            }));
            groups.push(join_by_paths(&mut nodes, &processes));
        }
        let group_tree = Tree::new(groups.len());
        let paths = groups.iter().enumerate().map(|(group, &node)| (get_path(group_tree, group), node));
        join_by_paths(&mut nodes, &Vec::from_iter(paths));
        Hierarchy {
            is_in_rank_order: ranks.is_sorted(),
            max_group_size: groups.iter().map(|&group| nodes[group].positions.len()).max().unwrap_or(1),
            max_subtree_count: nodes.iter().map(|node| node.subtrees.len()).max().unwrap_or(1),
            ranks,
            positions,
            nodes,
            groups,
        }
    }

    pub fn get_top_node(&self) -> NodeId {
        self.nodes.len() - 1
    }

    /// The index of `rank`'s group.
    pub fn find_group(&self, rank: Rank) -> usize {
        self.groups.partition_point(|&group| self.nodes[group].positions.end <= self.positions[rank])
    }

    /// `root` leads every node that it is in, and the first member any other. Rank 0 is the first of all.
    pub fn get_leader(&self, node: NodeId, root: Rank) -> Rank {
        let positions = &self.nodes[node].positions;
        if positions.contains(&self.positions[root]) { root } else { self.ranks[positions.start] }
    }

    /// The edges of `rank` within `top`, which must contain it.
    pub fn find_route(&self, rank: Rank, root: Rank, top: NodeId) -> Route {
        let mut route = Route { children: SmallVec::new(), parent: None, node: self.positions[rank] };
        while route.node != top {
            let Node { parent, sibling, .. } = self.nodes[route.node];
            let leader = self.get_leader(parent, root);
            if leader != rank {
                route.parent = Some(leader);
                break;
            }
            route.children.push((self.get_leader(sibling, root), sibling));
            route.node = parent;
        }
        route
    }
}

/// A leading 1, then a bit for each branch from the root to `rank`, as if every leaf were a pair.
fn get_path(tree: Tree, rank: Rank) -> usize {
    2 * (tree.leaves + tree.get_containing_leaf(rank)) + usize::from(tree.get_leaf(rank).is_none())
}

/// Joins nodes, given with their paths in ascending order, where those paths branch. Returns the node of them all.
fn join_by_paths(nodes: &mut Vec<Node>, members: &[(usize, NodeId)]) -> NodeId {
    let ((first_path, first_node), (last_path, _)) = (members[0], members[members.len() - 1]);
    let Some(branch_bit) = (first_path ^ last_path).checked_ilog2() else { return first_node };
    let (left, right) = members.split_at(members.partition_point(|(path, _)| path >> branch_bit & 1 == 0));
    let (left, right, parent) = (join_by_paths(nodes, left), join_by_paths(nodes, right), nodes.len());
    (nodes[left].parent, nodes[left].sibling) = (parent, right);
    (nodes[right].parent, nodes[right].sibling) = (parent, left);
    let subtrees = merge_subtrees(&nodes[left].subtrees, &nodes[right].subtrees, drop).into_iter().collect();
    let positions = nodes[left].positions.start..nodes[right].positions.end;
    nodes.push(Node { positions, parent: 0, sibling: 0, subtrees });
    parent
}
