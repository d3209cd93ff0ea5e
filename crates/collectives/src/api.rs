//! The collectives as users call them.

use std::pin::Pin;

use rankwire_core::{Comm, Datatype, Element, Op, Operation, Peer, Result, Signature, Step};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::algorithms::shared_memory;
use crate::call::{Scope, keep_pace};
use crate::counts::{self, Starts};
use crate::direct::{self, direct_or};
use crate::gather::Lengths;
use crate::operator::{Max, Operator, get_operator_id};
use crate::start::{is_short, map_output, start_on_slices, start_owned};
use crate::{allgather, allreduce, alltoall, broadcast, gather, reduce, scan, values};

const BARRIER: Operation = Operation::synchronizing("barrier");
pub(crate) const BROADCAST: Operation = Operation::new("broadcast");
const BROADCAST_VEC: Operation = Operation::new("broadcast_vec");
const BROADCAST_VALUE: Operation = Operation::new("broadcast_value");
const REDUCE_VALUE: Operation = Operation::new("reduce_value");
const GATHER_VALUE: Operation = Operation::new("gather_value");
const REDUCE: Operation = Operation::new("reduce");
pub(crate) const ALLREDUCE: Operation = Operation::synchronizing("allreduce");
const ALLREDUCE_IN_PLACE: Operation = Operation::synchronizing("allreduce_in_place");
pub(crate) const REDUCE_SCATTER: Operation = Operation::synchronizing("reduce_scatter");
const REDUCE_SCATTERV: Operation = Operation::synchronizing("reduce_scatterv");
const SCAN: Operation = Operation::new("scan");
const EXCLUSIVE_SCAN: Operation = Operation::new("exclusive_scan");
const GATHER: Operation = Operation::new("gather");
const GATHERV: Operation = Operation::new("gatherv");
const GATHERV_INTO: Operation = Operation::new("gatherv_into");
const SCATTER: Operation = Operation::new("scatter");
const SCATTERV: Operation = Operation::new("scatterv");
const SCATTERV_INTO: Operation = Operation::new("scatterv_into");
pub(crate) const ALLGATHER: Operation = Operation::synchronizing("allgather");
const ALLGATHERV: Operation = Operation::synchronizing("allgatherv");
const ALLGATHERV_INTO: Operation = Operation::synchronizing("allgatherv_into");
pub(crate) const ALLTOALL: Operation = Operation::synchronizing("alltoall");
const ALLTOALLV: Operation = Operation::synchronizing("alltoallv");
const ALLTOALLV_INTO: Operation = Operation::synchronizing("alltoallv_into");

/// A communicator's collectives under one operation id. See [`Collectives::with_id`].
#[derive(Clone, Copy, Debug)]
pub struct WithId<'a>(Scope<'a>);

/// The body of a call with a root. With a null root, its result is the default one.
macro_rules! with_root {
    ($exchange:ident, $must_pace:ident, $root:ident, $body:expr) => {{
        let paced = if $must_pace { Box::pin(keep_pace($exchange)).await } else { Ok(()) };
        match (paced, $root) {
            (Ok(()), Peer::Rank($root)) => $body,
            (paced, _) => paced.map(|()| Default::default()),
        }
    }};
}

/// The operation for a call on slices that returns nothing.
macro_rules! slice_operation {
    ($scope:ident, $($arguments:tt)*) => {
        $scope.op(slice_call!($($arguments)*))
    };
}

/// The future of a [`slice_operation`].
macro_rules! slice_call {
    ($($arguments:tt)*) => {
        map_output(start_on_slices!($($arguments)*), |_| Ok(()))
    };
}

/// The last step, unless a check before it fails. A closure for `and_then` would not be inlined.
macro_rules! in_turn {
    ($last:expr) => {
        $last
    };
    ($check:expr, $($rest:expr),+) => {
        match $check {
            Ok(()) => in_turn!($($rest),+),
            Err(error) => Err(error),
        }
    };
}

/// Calls that every rank of a communicator makes together.
///
/// They match by the order of the calls, and any of them may wait for the other ranks. One whose data is owned or short
/// advances whenever its rank waits; one on a borrowed slice of over 1 KiB advances while it is polled.
///
/// Ranks that disagree on the operation, type, length or root get [`Mismatch`](rankwire_core::Error::Mismatch). That, or
/// dropping a collective without an id before it completes, poisons the communicator. With a null root, a call succeeds at
/// once and changes no argument.
///
/// The result of a reduction has the same bits on every rank, on every transport and in every run.
pub trait Collectives<'a>: Sized {
    #[doc(hidden)]
    fn scope(self) -> Scope<'a>;

    /// The same collectives, matched by `id` (a [`Tag`](rankwire_core::Tag)'s operation id) and not by the order of
    /// the calls. An id is free again as soon as its collective has returned on this rank. A call that is cancelled fails on
    /// the other ranks too, and harms no other call.
    fn with_id(self, id: i32) -> WithId<'a> {
        WithId(Scope { id: Some(id), ..self.scope() })
    }

    /// Waits until every rank has called it (`MPI_Barrier`).
    #[inline(always)]
    fn barrier(self) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let scope = self.scope();
        let begun = scope.begin(Signature::new(&BARRIER));
        direct_or!(
            scope,
            begun,
            (direct::suits_allreduce::<u8, _>(scope, &[], &Max)),
            |exchange| direct::allreduce::<u8, _, _, _>(exchange, [], Max, drop),
            start_owned!(begun, |exchange| allreduce::barrier(exchange).await)
        )
    }

    /// Copies the root's `buffer` into every other rank's (`MPI_Bcast`).
    #[inline(always)]
    fn broadcast<T: Element>(
        self,
        buffer: &'a mut [T],
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let begun =
            scope.begin_rooted(get_signature::<T>(&BROADCAST, buffer.len()), root, size_of_val(buffer), &mut must_pace);
        direct_or!(
            scope,
            begun,
            (!must_pace && let Some(edges) = root.rank().and_then(|root| direct::find_broadcast_edges(scope, buffer, root))),
            |exchange| direct::broadcast(exchange, buffer, edges),
            slice_call!(begun, [], buffer, [], |exchange| {
                with_root!(exchange, must_pace, root, broadcast::slice(exchange, buffer, root).await)
            })
        )
    }

    /// Makes every rank's vector equal to the root's, whose length only the root need know.
    fn broadcast_vec<T: Element>(
        self,
        values: &'a mut Vec<T>,
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let begun = scope.begin_rooted(get_signature::<T>(&BROADCAST_VEC, 0), root, 0, &mut must_pace);
        let is_receiver = root != Peer::Null && !is_root(scope, root);
        if !is_receiver && !is_short(values) {
            return scope.op(erase_type(async move {
                let mut exchange = begun?;
                let borrowed = &exchange;
                let result = with_root!(borrowed, must_pace, root, broadcast::vec(borrowed, values, root).await);
                exchange.finish(result)
            }));
        }
        let mut vector = if is_receiver && begun.is_ok() { std::mem::take(values) } else { values.clone() };
        let started = start_owned!(begun, |exchange| {
            with_root!(exchange, must_pace, root, broadcast::vec(exchange, &mut vector, root).await.map(|()| vector))
        });
        scope.op(erase_type(map_output(started, move |received| {
            if is_receiver {
                *values = received;
            }
            Ok(())
        })))
    }

    /// Replaces every other rank's serde value by the root's. If they have none to start with, use an `Option`.
    fn broadcast_value<V: Serialize + DeserializeOwned + Send>(
        self,
        value: &'a mut V,
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let signature = Signature::new(&BROADCAST_VALUE).with_datatype(Datatype::of_value::<V>());
        let begun = scope.begin_rooted(signature, root, 0, &mut must_pace);
        let encoded = if is_root(scope, root) { encode_value(value) } else { Ok(Vec::new()) };
        let started = start_owned!(begun, |exchange| {
            with_root!(
                exchange,
                must_pace,
                root,
                match encoded {
                    Ok(mut bytes) => broadcast::vec(exchange, &mut bytes, root).await.map(|()| bytes),
                    Err(error) => Err(error),
                }
            )
        });
        scope.op(map_output(started, move |bytes| {
            if let Some(rank) = root.rank().filter(|_| !is_root(scope, root)) {
                *value = rankwire_core::decode_value(&bytes, rank, None)?;
            }
            Ok(())
        }))
    }

    /// Merges every rank's serde `value`, and returns the result on the root and `None` elsewhere.
    ///
    /// `merge` must be associative, and need not be commutative: its first argument comes from the lower ranks.
    fn reduce_value<V: Serialize + DeserializeOwned + Send + 'static>(
        self,
        value: V,
        merge: impl FnMut(V, V) -> V + Send + 'static,
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<Option<V>>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let signature = Signature::new(&REDUCE_VALUE).with_datatype(Datatype::of_value::<V>());
        let begun = scope.begin_rooted(signature, root, 0, &mut must_pace);
        scope.op(start_owned!(begun, |exchange| {
            with_root!(exchange, must_pace, root, values::reduce(exchange, value, merge, root).await)
        }))
    }

    /// Returns every rank's serde `value` on the root, in rank order, and an empty vector elsewhere.
    fn gather_value<V: Serialize + DeserializeOwned + Send + 'static>(
        self,
        value: V,
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<Vec<V>>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let signature = Signature::new(&GATHER_VALUE).with_datatype(Datatype::of_value::<V>());
        let begun = scope.begin_rooted(signature, root, 0, &mut must_pace);
        scope.op(start_owned!(begun, |exchange| {
            with_root!(exchange, must_pace, root, values::gather(exchange, value, root).await)
        }))
    }

    /// Combines the ranks' values element by element, into the root's (`MPI_Reduce`). The others' stay as they are.
    #[inline(always)]
    fn reduce<T: Element, O: Operator<T>>(
        self,
        values: &'a mut [T],
        op: O,
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let begun = scope.begin_rooted(
            get_reduction_signature(&REDUCE, values, &op),
            root,
            size_of_val(values),
            &mut must_pace,
        );
        let parent = root.rank().filter(|_| begun.is_ok() && !must_pace);
        let parent = parent.and_then(|root| direct::find_reduce_parent(scope, values, &op, root));
        direct_or!(
            scope,
            begun,
            (parent.is_some()),
            |exchange| direct::send(exchange, values, parent.unwrap_or_default()),
            slice_call!(begun, [], values, [], |exchange| {
                with_root!(exchange, must_pace, root, reduce::reduce(exchange, values, &op, root).await)
            })
        )
    }

    /// Combines the ranks' vectors element by element, and gives every rank the result (`MPI_Allreduce`).
    /// The result reuses the vector.
    #[inline(always)]
    fn allreduce<T: Element, O: Operator<T>>(
        self,
        mut values: Vec<T>,
        op: O,
    ) -> Op<'a, impl Future<Output = Result<Vec<T>>> + Send + 'a> {
        let scope = self.scope();
        let lends = allreduce::uses_shared_memory(scope.comm, size_of_val(&*values));
        let begun = scope.begin(get_reduction_signature(&ALLREDUCE, &values, &op));
        direct_or!(
            scope,
            begun,
            (!lends && direct::suits_allreduce(scope, &values, &op)),
            |exchange| direct::allreduce(exchange, values, op, |values| values),
            start_owned!(begun, |exchange| match lends {
                true => Box::pin(shared_memory::allreduce(exchange, values, &op)).await,
                false => allreduce::in_place(exchange, &mut values, &op).await.map(|()| values),
            })
        )
    }

    /// [`allreduce`](Collectives::allreduce) of a borrowed slice, which every rank must then use. Between threads
    /// it is slower for long slices, since they have to be copied.
    #[inline(always)]
    fn allreduce_in_place<T: Element, O: Operator<T>>(
        self,
        values: &'a mut [T],
        op: O,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let scope = self.scope();
        let begun = scope.begin(get_reduction_signature(&ALLREDUCE_IN_PLACE, values, &op));
        direct_or!(
            scope,
            begun,
            (direct::suits_allreduce(scope, values, &op)),
            |exchange| direct::allreduce(exchange, values, op, drop),
            slice_call!(begun, [], values, [], |exchange| allreduce::in_place(exchange, values, &op).await)
        )
    }

    /// Combines the ranks' values, and gives each rank one equal block of the result (`MPI_Reduce_scatter_block`).
    /// Returns this rank's block, in its place in `values`. The rest of `values` is left unspecified.
    #[inline(always)]
    fn reduce_scatter<T: Element, O: Operator<T>>(
        self,
        values: &'a mut [T],
        op: O,
    ) -> Op<'a, impl Future<Output = Result<&'a mut [T]>> + Send + 'a> {
        let scope = self.scope();
        let (count, rank) = (values.len() / scope.comm.size(), scope.comm.rank());
        let begun = in_turn!(
            counts::check_equal(scope, "reduce_scatter", values.len(), count),
            scope.begin(get_reduction_signature(&REDUCE_SCATTER, values, &op))
        );
        let call = start_on_slices!(begun, [], values, [], |exchange| {
            allreduce::reduce_scatter(exchange, values, &|rank| rank * count, &op).await
        });
        scope.op(map_output(call, move |values| Ok(&mut values[rank * count..][..count])))
    }

    /// [`reduce_scatter`](Collectives::reduce_scatter) with a block of `counts[r]` elements for rank `r`
    /// (`MPI_Reduce_scatter`). Every rank gives the same `counts`.
    fn reduce_scatterv<T: Element, O: Operator<T>>(
        self,
        values: &'a mut [T],
        counts: &[usize],
        op: O,
    ) -> Op<'a, impl Future<Output = Result<&'a mut [T]>> + Send + 'a> {
        let (scope, starts) = (self.scope(), Starts::new(counts));
        let signature =
            get_reduction_signature(&REDUCE_SCATTERV, values, &op).with_list("counts", counts.iter().copied());
        let begun = in_turn!(counts::check(scope, "reduce_scatterv", counts, values.len()), scope.begin(signature));
        let block = if begun.is_ok() { starts.block(scope.comm.rank()) } else { 0..0 };
        let call = start_on_slices!(begun, [], values, [], |exchange| {
            allreduce::reduce_scatter(exchange, values, &|rank| starts.at(rank), &op).await
        });
        scope.op(map_output(call, move |values| Ok(&mut values[block.clone()])))
    }

    /// Replaces each rank's values by the combination of those of the ranks up to and including it (`MPI_Scan`).
    #[inline(always)]
    fn scan<T: Element, O: Operator<T>>(
        self,
        values: &'a mut [T],
        op: O,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, _first, mut must_pace) = (self.scope(), Peer::Rank(0), false);
        let begun = scope.begin_rooted(
            get_reduction_signature(&SCAN, values, &op),
            _first,
            size_of_val(values),
            &mut must_pace,
        );
        slice_operation!(scope, begun, [], values, [], |exchange| {
            with_root!(exchange, must_pace, _first, scan::scan(exchange, values, &op, false).await)
        })
    }

    /// Replaces each rank's values by the combination of those of the ranks before it (`MPI_Exscan`). Rank 0 has none
    /// before it, and gets `identity` in every element: 0 for a sum.
    #[inline(always)]
    fn exclusive_scan<T: Element, O: Operator<T>>(
        self,
        values: &'a mut [T],
        op: O,
        identity: T,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, first, mut must_pace) = (self.scope(), Peer::Rank(0), false);
        let signature = get_reduction_signature(&EXCLUSIVE_SCAN, values, &op);
        let begun = scope.begin_rooted(signature, first, size_of_val(values), &mut must_pace);
        slice_operation!(scope, begun, [], values, [], |exchange| {
            with_root!(exchange, must_pace, first, {
                let result = scan::scan(exchange, values, &op, true).await;
                if exchange.comm().rank() == first {
                    values.fill(identity);
                }
                result
            })
        })
    }

    /// Copies each rank's block into the root's `all`, in rank order (`MPI_Gather`). The others' `all` is not used.
    #[inline(always)]
    fn gather<T: Element>(
        self,
        mine: &'a [T],
        all: &'a mut [T],
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let all = if is_root(scope, root) { all } else { &mut [] };
        let (signature, bytes) = (get_signature::<T>(&GATHER, mine.len()), size_of_val(mine) * scope.comm.size());
        let begun = in_turn!(
            at_root(scope, root, || counts::check_equal(scope, "gather", all.len(), mine.len())),
            scope.begin_rooted(signature, root, bytes, &mut must_pace)
        );
        slice_operation!(scope, begun, [mine], all, [], |exchange| {
            with_root!(exchange, must_pace, root, gather::gather(exchange, mine, all, root).await)
        })
    }

    /// Moves each rank's vector, of any length, to the root (`MPI_Gatherv`), and leaves `mine` empty. Returns the
    /// vectors in rank order on the root, and none elsewhere. Between threads nothing is copied.
    fn gatherv<T: Element>(
        self,
        mine: &'a mut Vec<T>,
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<Vec<Vec<T>>>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let begun = scope.begin_rooted(get_signature::<T>(&GATHERV, 0), root, 0, &mut must_pace);
        let mine = if begun.is_ok() && root != Peer::Null { std::mem::take(mine) } else { Vec::new() };
        scope.op(start_owned!(begun, |exchange| {
            with_root!(exchange, must_pace, root, gather::gather_owned(exchange, mine, root).await)
        }))
    }

    /// [`gather`](Collectives::gather) with a block of `counts[r]` elements from rank `r` (`MPI_Gatherv`). Only the
    /// root uses `all` and `counts`.
    #[inline(always)]
    fn gatherv_into<T: Element>(
        self,
        mine: &'a [T],
        all: &'a mut [T],
        counts: &'a [usize],
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let (all, counts) = if is_root(scope, root) { (all, counts) } else { Default::default() };
        let begun = in_turn!(
            at_root(scope, root, || counts::check_own(scope, "gatherv_into", counts, all.len(), mine.len())),
            scope.begin_rooted(get_signature::<T>(&GATHERV_INTO, 0), root, 0, &mut must_pace)
        );
        slice_operation!(scope, begun, [mine], all, [counts], |exchange| {
            with_root!(exchange, must_pace, root, {
                gather::gather_directly(exchange, mine, all, counts.iter().copied(), root, Lengths::Private).await
            })
        })
    }

    /// Copies one block of the root's `all` to each rank, in rank order (`MPI_Scatter`). The others' `all` is not used.
    #[inline(always)]
    fn scatter<T: Element>(
        self,
        all: &'a [T],
        mine: &'a mut [T],
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let all = if is_root(scope, root) { all } else { &[] };
        let (signature, bytes) = (get_signature::<T>(&SCATTER, mine.len()), size_of_val(mine) * scope.comm.size());
        let begun = in_turn!(
            at_root(scope, root, || counts::check_equal(scope, "scatter", all.len(), mine.len())),
            scope.begin_rooted(signature, root, bytes, &mut must_pace)
        );
        slice_operation!(scope, begun, [all], mine, [], |exchange| {
            with_root!(exchange, must_pace, root, gather::scatter(exchange, all, mine, root).await)
        })
    }

    /// Moves the root's `all[r]`, of any length, to rank `r`, and leaves it empty (`MPI_Scatterv`). Returns this
    /// rank's. The others' `all` is not used. Between threads nothing is copied.
    fn scatterv<T: Element>(
        self,
        all: &'a mut [Vec<T>],
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<Vec<T>>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let begun = in_turn!(
            at_root(scope, root, || counts::check_equal(scope, "scatterv", all.len(), 1)),
            scope.begin_rooted(get_signature::<T>(&SCATTERV, 0), root, 0, &mut must_pace)
        );
        let all = if begun.is_ok() && is_root(scope, root) { all } else { &mut [] };
        let mut all: Vec<_> = all.iter_mut().map(std::mem::take).collect();
        scope.op(start_owned!(begun, |exchange| {
            with_root!(exchange, must_pace, root, gather::scatter_owned(exchange, &mut all, root).await)
        }))
    }

    /// [`scatter`](Collectives::scatter) with a block of `counts[r]` elements for rank `r` (`MPI_Scatterv`). Only the
    /// root uses `all` and `counts`.
    #[inline(always)]
    fn scatterv_into<T: Element>(
        self,
        all: &'a [T],
        counts: &'a [usize],
        mine: &'a mut [T],
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, root, mut must_pace) = (self.scope(), root.into(), false);
        let (all, counts) = if is_root(scope, root) { (all, counts) } else { Default::default() };
        let begun = in_turn!(
            at_root(scope, root, || counts::check_own(scope, "scatterv_into", counts, all.len(), mine.len())),
            scope.begin_rooted(get_signature::<T>(&SCATTERV_INTO, 0), root, 0, &mut must_pace)
        );
        slice_operation!(scope, begun, [all], mine, [counts], |exchange| {
            with_root!(exchange, must_pace, root, {
                gather::scatter_directly(exchange, all, counts.iter().copied(), mine, root, Lengths::Private).await
            })
        })
    }

    /// Copies each rank's block into every rank's `all`, in rank order (`MPI_Allgather`).
    #[inline(always)]
    fn allgather<T: Element>(
        self,
        mine: &'a [T],
        all: &'a mut [T],
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, count) = (self.scope(), mine.len());
        let begun = in_turn!(
            counts::check_equal(scope, "allgather", all.len(), count),
            scope.begin(get_signature::<T>(&ALLGATHER, count))
        );
        direct_or!(
            scope,
            begun,
            (direct::suits_allgather(scope, all)),
            |exchange| direct::allgather(exchange, mine, all),
            slice_call!(begun, [mine], all, [], |exchange| {
                allgather::slices(exchange, mine, all, |rank| rank * count).await
            })
        )
    }

    /// Returns every rank's vector, of any length, in rank order (`MPI_Allgatherv`).
    fn allgatherv<T: Element>(self, mine: Vec<T>) -> Op<'a, impl Future<Output = Result<Vec<Vec<T>>>> + Send + 'a> {
        let scope = self.scope();
        let begun = scope.begin(get_signature::<T>(&ALLGATHERV, 0));
        scope.op(start_owned!(begun, |exchange| allgather::owned(exchange, mine).await))
    }

    /// [`allgather`](Collectives::allgather) with a block of `counts[r]` elements from rank `r` (`MPI_Allgatherv`).
    /// Every rank gives the same `counts`.
    #[inline(always)]
    fn allgatherv_into<T: Element>(
        self,
        mine: &'a [T],
        all: &'a mut [T],
        counts: &'a [usize],
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, starts) = (self.scope(), Starts::new(counts));
        let begun = in_turn!(
            counts::check_own(scope, "allgatherv_into", counts, all.len(), mine.len()),
            scope.begin(get_signature::<T>(&ALLGATHERV_INTO, all.len()).with_list("counts", counts.iter().copied()))
        );
        slice_operation!(scope, begun, [mine], all, [], |exchange| {
            allgather::slices(exchange, mine, all, |rank| starts.at(rank)).await
        })
    }

    /// Cuts `values` into one equal block for each rank, and returns the blocks meant for this rank, in rank order
    /// (`MPI_Alltoall`). The result reuses the vector.
    #[inline(always)]
    fn alltoall<T: Element>(self, mut values: Vec<T>) -> Op<'a, impl Future<Output = Result<Vec<T>>> + Send + 'a> {
        let scope = self.scope();
        let count = values.len() / scope.comm.size();
        let lends = alltoall::uses_shared_memory(scope.comm, count * size_of::<T>());
        let begun = in_turn!(
            counts::check_equal(scope, "alltoall", values.len(), count),
            scope.begin(get_signature::<T>(&ALLTOALL, values.len()))
        );
        scope.op(start_owned!(begun, |exchange| match lends {
            true => Box::pin(shared_memory::alltoall(exchange, values)).await,
            false => alltoall::in_place(exchange, &mut values).await.map(|()| values),
        }))
    }

    /// Moves `blocks[r]`, of any length, to rank `r`, and returns the blocks meant for this rank, in rank order
    /// (`MPI_Alltoallv`). Between threads nothing is copied.
    fn alltoallv<T: Element>(
        self,
        mut blocks: Vec<Vec<T>>,
    ) -> Op<'a, impl Future<Output = Result<Vec<Vec<T>>>> + Send + 'a> {
        let scope = self.scope();
        let begun = in_turn!(
            counts::check_equal(scope, "alltoallv", blocks.len(), 1),
            scope.begin(get_signature::<T>(&ALLTOALLV, 0))
        );
        scope.op(start_owned!(begun, |exchange| match alltoall::distribute(exchange, &mut blocks) {
            Ok(()) => alltoall::collect(exchange, &mut blocks).await.map(|()| blocks),
            Err(error) => Err(error),
        }))
    }

    /// Copies the next `send_counts[r]` elements of `blocks` to rank `r`, and fills the next `receive_counts[r]` of
    /// `slots` from it (`MPI_Alltoallv`).
    #[inline(always)]
    fn alltoallv_into<T: Element>(
        self,
        blocks: &'a [T],
        send_counts: &'a [usize],
        slots: &'a mut [T],
        receive_counts: &'a [usize],
    ) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let (scope, call) = (self.scope(), "alltoallv_into");
        let begun = in_turn!(
            counts::check(scope, call, send_counts, blocks.len()),
            counts::check_own(scope, call, receive_counts, slots.len(), send_counts[scope.comm.rank()]),
            scope.begin(get_signature::<T>(&ALLTOALLV_INTO, 0))
        );
        direct_or!(
            scope,
            begun,
            (direct::suits_alltoallv(scope, blocks, slots)),
            |exchange| direct::alltoallv(exchange, (blocks, send_counts), (slots, receive_counts)),
            slice_call!(begun, [blocks], slots, [send_counts, receive_counts], |exchange| {
                alltoall::between(exchange, (blocks, send_counts), (slots, receive_counts)).await
            })
        )
    }
}

#[inline(always)]
pub(crate) fn get_signature<T: Element>(operation: &'static Operation, len: usize) -> Signature {
    Signature::new(operation).with_datatype(T::DATATYPE).with_len(len)
}

#[inline(always)]
fn get_reduction_signature<T: Element>(
    operation: &'static Operation,
    values: &[T],
    op: &impl Operator<T>,
) -> Signature {
    get_signature::<T>(operation, values.len()).with_operator(get_operator_id(op))
}

#[inline(always)]
fn is_root(scope: Scope<'_>, root: Peer) -> bool {
    root == Peer::Rank(scope.comm.rank())
}

/// Checks the arguments that only the root uses.
#[inline]
fn at_root(scope: Scope<'_>, root: Peer, check: impl FnOnce() -> Step) -> Step {
    if is_root(scope, root) { check() } else { Ok(()) }
}

fn erase_type<'a>(call: impl Future<Output = Step> + Send + 'a) -> Pin<Box<dyn Future<Output = Step> + Send + 'a>> {
    Box::pin(call)
}

fn encode_value<V: Serialize>(value: &V) -> Step<Vec<u8>> {
    let mut bytes = Vec::new();
    rankwire_core::encode_value(value, &mut bytes)?;
    Ok(bytes)
}

impl<'a> Collectives<'a> for &'a Comm {
    #[inline(always)]
    fn scope(self) -> Scope<'a> {
        Scope::ordered(self)
    }
}

impl<'a> Collectives<'a> for WithId<'a> {
    #[inline(always)]
    fn scope(self) -> Scope<'a> {
        self.0
    }
}
