//! Short collectives whose sends are all made in the call.
//!
//! No other rank then depends on this one's progress. So such a collective needs no task and no copy of its slices,
//! which together cost as much as its messages. Each sends what its algorithm would, so ranks need not agree on it.
//!
//! Each future is a closure of a few words. An `async` block takes hundreds of bytes, and moving those just after a send
//! waits until the send's cache line has arrived from the receiver's core.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::{cast_slice, cast_slice_mut, try_cast_slice_mut};
use rankwire_core::{Element, Exchange, Rank, Step};

use crate::algorithms::{binomial_tree, linear};
use crate::call::Scope;
use crate::flow;
use crate::layout::Layout;
use crate::operator::{Operator, Side, is_direct, merge};
use crate::selection::{Algorithm, Collective, get_core_width, select_algorithm};
use crate::start::{MAX_SHORT_BYTES, is_short};

pin_project_lite::pin_project! {
    /// Unlike a library's `Either`, it is always inlined, so that the direct future stays in registers.
    #[project = CallProjection]
    pub(crate) enum Call<D, G> {
        Direct { #[pin] future: D },
        General { #[pin] future: G },
    }
}

impl<D: Future, G: Future<Output = D::Output>> Future for Call<D, G> {
    type Output = D::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<D::Output> {
        match self.project() {
            CallProjection::Direct { future } => future.poll(cx),
            CallProjection::General { future } => future.poll(cx),
        }
    }
}

/// The operation that evaluates `$direct` if `$is_direct`, and otherwise `$general`.
macro_rules! direct_or {
    ($scope:ident, $begun:ident, ($($is_direct:tt)+), |$exchange:ident| $direct:expr, $general:expr) => {
        $scope.op(match $begun {
            Ok($exchange) if $($is_direct)+ => $crate::direct::Call::Direct { future: $direct },
            $begun => $crate::direct::Call::General { future: $general },
        })
    };
}

pub(crate) use direct_or;

/// The algorithm of a call on a short `slice` that matches by order.
#[inline(always)]
fn select_if_short<T>(scope: Scope<'_>, collective: Collective, slice: &[T]) -> Option<Algorithm> {
    (scope.id.is_none() && is_short(slice))
        .then(|| select_algorithm(collective, size_of_val(slice), Layout::of(scope.comm)))
}

/// Whether an allreduce is one exchange with one partner.
#[inline(always)]
pub(crate) fn suits_allreduce<T: Element, O: Operator<T>>(scope: Scope<'_>, values: &[T], _: &O) -> bool {
    scope.comm.size() == 2
        && is_direct::<T, O>()
        && select_if_short(scope, Collective::Allreduce, values) == Some(Algorithm::RecursiveDoubling)
        && get_core_width(Layout::of(scope.comm)) == 1
}

/// Returns what `finish` makes of the `values`.
#[inline(always)]
pub(crate) fn allreduce<T: Element, O: Operator<T>, V: AsMut<[T]> + Default, R>(
    mut exchange: Exchange<'_>,
    mut values: V,
    op: O,
    mut finish: impl FnMut(V) -> R,
) -> impl Future<Output = Step<R>> {
    let rank = exchange.comm().rank();
    let mut send_error = exchange.send(values.as_mut(), 1 - rank).err();
    poll_fn(
        #[inline(always)]
        move |cx| {
            let local = values.as_mut();
            let result = match send_error.take() {
                Some(error) => Err(error),
                None => ready!(with_scratch(local.len(), |received| {
                    ready!(exchange.poll_recv_whole::<T>(received, 1 - rank, cx))?;
                    merge(&op, cast_slice_mut(local), cast_slice(received), Side::of(1 - rank, rank));
                    Poll::Ready(Ok(()))
                })),
            };
            Poll::Ready(exchange.finish(result).map(|()| finish(std::mem::take(&mut values))))
        },
    )
}

/// Calls `use_scratch` with room for `count` elements, which make a short slice.
#[inline(always)]
fn with_scratch<T: Element, R>(count: usize, use_scratch: impl FnOnce(&mut [T]) -> R) -> R {
    thread_local! {
        static SCRATCH: Cell<Vec<u128>> = const { Cell::new(Vec::new()) };
    }
    let (mut words, mut unaligned) = (SCRATCH.try_with(Cell::take).unwrap_or_default(), Vec::new());
    words.resize(MAX_SHORT_BYTES / size_of::<u128>(), 0);
    let bytes = &mut cast_slice_mut::<u128, u8>(&mut words)[..count * size_of::<T>()];
    let result = use_scratch(match try_cast_slice_mut(bytes) {
        Ok(scratch) if scratch.len() == count => scratch,
        _ => {
            unaligned.resize(count, T::zeroed());
            &mut unaligned
        }
    });
    let _ = SCRATCH.try_with(|scratch| scratch.set(words));
    result
}

/// This rank's edges in a broadcast, if it has nothing to forward.
#[inline(always)]
pub(crate) fn find_broadcast_edges<T>(scope: Scope<'_>, buffer: &[T], root: Rank) -> Option<binomial_tree::Edges> {
    let is_tree = select_if_short(scope, Collective::Broadcast, buffer) == Some(Algorithm::BinomialTree);
    is_tree.then(|| binomial_tree::Edges::new(scope.comm, root)).filter(|edges| !edges.is_inner())
}

#[inline(always)]
pub(crate) fn broadcast<T: Element>(
    mut exchange: Exchange<'_>,
    buffer: &mut [T],
    edges: binomial_tree::Edges,
) -> impl Future<Output = Step> {
    let (parent, mut send_error) = (edges.parent, edges.send_to_children(&exchange, buffer).err());
    poll_fn(
        #[inline(always)]
        move |cx| {
            let result = match parent {
                Some(parent) => ready!(exchange.poll_recv_whole(buffer, parent, cx)),
                None => send_error.take().map_or(Ok(()), Err),
            };
            Poll::Ready(exchange.finish(result))
        },
    )
}

/// The rank that this one sends its values to in a reduction, if that is all that it does.
#[inline(always)]
pub(crate) fn find_reduce_parent<T: Element, O: Operator<T>>(
    scope: Scope<'_>,
    values: &[T],
    _: &O,
    root: Rank,
) -> Option<Rank> {
    let is_tree =
        is_direct::<T, O>() && select_if_short(scope, Collective::Reduce, values) == Some(Algorithm::BinomialTree);
    is_tree.then(|| binomial_tree::Edges::new(scope.comm, root)).filter(|edges| !edges.is_inner())?.parent
}

/// A call that is one send.
#[inline(always)]
pub(crate) fn send<T: Element>(mut exchange: Exchange<'_>, values: &[T], to: Rank) -> std::future::Ready<Step> {
    let sent = exchange.send(values, to);
    std::future::ready(exchange.finish(sent))
}

#[inline(always)]
pub(crate) fn suits_allgather<T>(scope: Scope<'_>, all: &[T]) -> bool {
    select_if_short(scope, Collective::Allgather, all) == Some(Algorithm::Linear)
}

#[inline(always)]
pub(crate) fn allgather<T: Element>(exchange: Exchange<'_>, block: &[T], all: &mut [T]) -> impl Future<Output = Step> {
    let count = block.len();
    let sent = linear::send_to_others(&exchange, block);
    flow::copy(&mut all[exchange.comm().rank() * count..][..count], block);
    receive_blocks(exchange, sent, all, move |_| count)
}

/// Whether each block of an alltoallv is one message.
#[inline(always)]
pub(crate) fn suits_alltoallv<T>(scope: Scope<'_>, blocks: &[T], slots: &[T]) -> bool {
    is_short(slots) && select_if_short(scope, Collective::Alltoallv, blocks).is_some_and(|it| it != Algorithm::Bruck)
}

#[inline(always)]
pub(crate) fn alltoallv<T: Element>(
    exchange: Exchange<'_>,
    (mut blocks, send_counts): (&[T], &[usize]),
    (slots, receive_counts): (&mut [T], &[usize]),
) -> impl Future<Output = Step> {
    let (rank, mut own_block) = (exchange.comm().rank(), &[][..]);
    let sent = send_counts.iter().enumerate().try_for_each(|(to, &count)| {
        let block = blocks.split_off(..count).expect("the counts add up to the length");
        if to == rank {
            own_block = block;
            return Ok(());
        }
        exchange.send(block, to)
    });
    let own_start = receive_counts[..rank].iter().sum();
    flow::copy(&mut slots[own_start..][..own_block.len()], own_block);
    receive_blocks(exchange, sent, slots, |from| receive_counts[from])
}

/// Ends a call by receiving every other rank's block of `slots`, unless its sends have failed.
#[inline(always)]
fn receive_blocks<T: Element>(
    mut exchange: Exchange<'_>,
    sent: Step,
    slots: &mut [T],
    get_count: impl Fn(Rank) -> usize,
) -> impl Future<Output = Step> {
    let (mut error, mut from, mut offset) = (sent.err(), 0, 0);
    poll_fn(
        #[inline(always)]
        move |cx| {
            while error.is_none() && from < exchange.comm().size() {
                let slot = &mut slots[offset..][..get_count(from)];
                if from != exchange.comm().rank() {
                    error = ready!(exchange.poll_recv_whole(slot, from, cx)).err();
                }
                (from, offset) = (from + 1, offset + slot.len());
            }
            Poll::Ready(exchange.finish(error.take().map_or(Ok(()), Err)))
        },
    )
}
