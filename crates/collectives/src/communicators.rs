//! The calls that make something new from a communicator.

use rankwire_core::{Comm, Element, Error, Group, Op, Operation, Peer, Result, Signature};

use crate::call::Scope;
use crate::start::start_owned;
use crate::{Cartesian, Collectives, Graph, Shuffle, ShuffleOptions, Window};
use crate::{agree, recovery, shuffle, sparse, split, subset, topology, window};

const DUPLICATE: Operation = Operation::synchronizing("duplicate");
const SPLIT: Operation = Operation::synchronizing("split");
const SUBSET: Operation = Operation::synchronizing("subset");

/// Makes communicators, topologies, windows and shuffles.
///
/// All but [`recover`](Communicators::recover) are collectives, and match by the order of the calls. What they make
/// has its own messages and its own order of collectives.
pub trait Communicators {
    /// A communicator of the same ranks (`MPI_Comm_dup`).
    fn duplicate(&self) -> Op<'_, impl Future<Output = Result<Comm>> + Send>;

    /// A communicator of the ranks that give the same `colour`, ordered by `key` and then by rank (`MPI_Comm_split`).
    /// A rank that gives `None` gets `None`.
    fn split(
        &self,
        colour: impl Into<Option<usize>>,
        key: i64,
    ) -> Op<'_, impl Future<Output = Result<Option<Comm>>> + Send>;

    /// A communicator of `group`, which each of its members gives; `None` on the ranks outside it (`MPI_Comm_create`).
    /// Different ranks may give disjoint groups.
    fn subset(&self, group: Group) -> Op<'_, impl Future<Output = Result<Option<Comm>>> + Send>;

    /// A communicator of the ranks that survive, in their old order. Every member that is still running must call it,
    /// and all get the same members. It works whatever has happened to this communicator, and poisons it, which ends
    /// the calls that other members are waiting in. It acknowledges the failures of the ranks that it leaves out.
    ///
    /// A rank that fails during the call may still be a member. Then the next collective fails, and the program
    /// recovers the new communicator in turn.
    ///
    /// While any rank is only unreachable, it takes a majority of this communicator to go on. The rest get
    /// [`Error::Excluded`], and the survivors never hear from them again.
    ///
    /// Cancel-safe: the agreement goes on, and a later call gets its result.
    fn recover(&self) -> Op<'_, impl Future<Output = Result<Comm>> + Send>;

    /// Arranges the ranks in a grid (`MPI_Cart_create`). The product of the `dimensions` must be the size; any that
    /// is 0 is [chosen](crate::choose_dimensions).
    fn cartesian(
        &self,
        dimensions: impl AsRef<[usize]>,
        periodic: impl AsRef<[bool]>,
    ) -> Op<'_, impl Future<Output = Result<Cartesian>> + Send>;

    /// Gives each rank the neighbours that it lists (`MPI_Dist_graph_create_adjacent`). A neighbour may be null, this
    /// rank, or listed more than once. If the ranks' lists disagree, all get an error.
    fn graph(
        &self,
        sources: impl IntoIterator<Item = impl Into<Peer>>,
        destinations: impl IntoIterator<Item = impl Into<Peer>>,
    ) -> Op<'_, impl Future<Output = Result<Graph>> + Send>;

    /// Opens each rank's `elements`, of any length, to one-sided access (`MPI_Win_create`).
    fn window<T: Element>(&self, elements: Vec<T>) -> Op<'_, impl Future<Output = Result<Window<T>>> + Send>;

    /// Starts a shuffle of chunks of `T`. `options` may be just the number of partitions.
    fn shuffle<T: Element>(
        &self,
        options: impl Into<ShuffleOptions>,
    ) -> Op<'_, impl Future<Output = Result<Shuffle<T>>> + Send>;
}

impl Communicators for Comm {
    fn duplicate(&self) -> Op<'_, impl Future<Output = Result<Comm>> + Send> {
        let begun = Scope::ordered(self).begin(Signature::new(&DUPLICATE));
        self.create_collective(start_owned!(begun, |exchange| agree::duplicate(exchange).await))
    }

    fn split(
        &self,
        colour: impl Into<Option<usize>>,
        key: i64,
    ) -> Op<'_, impl Future<Output = Result<Option<Comm>>> + Send> {
        let (begun, colour) = (Scope::ordered(self).begin(Signature::new(&SPLIT)), colour.into());
        self.create_collective(start_owned!(begun, |exchange| split::split(exchange, colour, key).await))
    }

    fn subset(&self, group: Group) -> Op<'_, impl Future<Output = Result<Option<Comm>>> + Send> {
        let signature = match group.difference(self.group()).world_ranks().next() {
            Some(rank) => Err(Error::invalid(format_args!("the communicator lacks world rank {rank} of the group"))),
            None => Ok(Signature::new(&SUBSET)),
        };
        let begun = Scope::ordered(self).begin_checked(signature);
        self.create_collective(start_owned!(begun, |exchange| subset::subset(exchange, group).await))
    }

    fn recover(&self) -> Op<'_, impl Future<Output = Result<Comm>> + Send> {
        Op::new(self, recovery::recover(self))
    }

    fn cartesian(
        &self,
        dimensions: impl AsRef<[usize]>,
        periodic: impl AsRef<[bool]>,
    ) -> Op<'_, impl Future<Output = Result<Cartesian>> + Send> {
        self.create_collective(topology::cartesian(self, dimensions.as_ref().to_vec(), periodic.as_ref().to_vec()))
    }

    fn graph(
        &self,
        sources: impl IntoIterator<Item = impl Into<Peer>>,
        destinations: impl IntoIterator<Item = impl Into<Peer>>,
    ) -> Op<'_, impl Future<Output = Result<Graph>> + Send> {
        self.create_collective(topology::graph(self, peers(sources), peers(destinations)))
    }

    fn window<T: Element>(&self, elements: Vec<T>) -> Op<'_, impl Future<Output = Result<Window<T>>> + Send> {
        self.create_collective(window::window(self, elements))
    }

    fn shuffle<T: Element>(
        &self,
        options: impl Into<ShuffleOptions>,
    ) -> Op<'_, impl Future<Output = Result<Shuffle<T>>> + Send> {
        self.create_collective(shuffle::start(self, options.into()))
    }
}

/// The collective in which each rank talks to a few others.
pub trait SparseAlltoall<'a>: Collectives<'a> {
    /// Sends each block of `outgoing` to its peer, and returns one block from each of `sources`, in their order.
    ///
    /// A peer may be null, this rank, or listed more than once. If the ranks' lists disagree, all get an error.
    fn sparse_alltoall<T: Element>(
        self,
        outgoing: impl IntoIterator<Item = (impl Into<Peer>, Vec<T>)>,
        sources: impl IntoIterator<Item = impl Into<Peer>>,
    ) -> Op<'a, impl Future<Output = Result<Vec<Vec<T>>>> + Send + 'a> {
        let (scope, outgoing) = (self.scope(), outgoing.into_iter().map(|(to, block)| (to.into(), block)).collect());
        scope.op(sparse::alltoall(scope, outgoing, peers(sources)))
    }
}

impl<'a, C: Collectives<'a>> SparseAlltoall<'a> for C {}

fn peers(list: impl IntoIterator<Item = impl Into<Peer>>) -> Vec<Peer> {
    list.into_iter().map(Into::into).collect()
}
