//! One-sided access to other ranks' memory, between fences.

mod accumulate;
mod direct_access;
mod fence;
mod plan;
mod relay;
mod undo;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};

use rankwire_core::{Comm, Element, Error, Exchange, Op, Operation, Peer, Rank, Result, Signature, Step};

use self::plan::{Plan, Plans, Verb};
use crate::Operator;
use crate::agree;
use crate::call::Scope;
use crate::start::start_owned;

const WINDOW: Operation = Operation::synchronizing("window");
const FENCE: Operation = Operation::synchronizing("fence");

/// A vector on each rank that the others can read and write. It dereferences to this rank's elements.
///
/// Remote access happens in an [`Epoch`].
pub struct Window<T> {
    comm: Comm,
    elements: Vec<T>,
    /// Each rank's length, or just one if all are the same.
    lengths: Vec<usize>,
}

/// The accesses that one rank makes to a [`Window`] before the next fence. Nothing happens until then.
///
/// At the fence, gets see the windows as they were before it. Then puts are applied, then accumulates, each in the
/// order of the origins' ranks and then of the calls. So overlapping accesses have the same result in every run.
#[must_use = "accesses take effect only at the epoch's fence"]
pub struct Epoch<'a, T: Element> {
    comm: &'a Comm,
    lengths: &'a [usize],
    elements: &'a mut Vec<T>,
    accumulator: Option<Box<dyn accumulate::Accumulator<T>>>,
    plans: Plans<'a, T>,
}

pub(crate) fn window<T: Element>(comm: &Comm, elements: Vec<T>) -> impl Future<Output = Step<Window<T>>> + Send {
    let begun = Scope::ordered(comm).begin(Signature::new(&WINDOW).with_datatype(T::DATATYPE));
    start_owned!(begun, |exchange| create_window(exchange, elements).await)
}

async fn create_window<T: Element>(exchange: &Exchange<'_>, elements: Vec<T>) -> Step<Window<T>> {
    let mut lengths = agree::collect(exchange, vec![elements.len()]).await?;
    lengths.iter_mut().filter(|all| all.iter().all(|&len| len == all[0])).for_each(|all| all.truncate(1));
    let lengths = agree::spread(exchange, lengths, |lengths, _| lengths.clone()).await?;
    let comm = exchange.comm().derive(exchange.comm().group().clone(), exchange.name(), true)?;
    Ok(Window { comm, elements, lengths })
}

impl<T: Element> Window<T> {
    /// Begins an epoch of puts and gets.
    pub fn epoch(&mut self) -> Epoch<'_, T> {
        let Window { comm, elements, lengths } = self;
        Epoch { comm, lengths, elements, accumulator: None, plans: BTreeMap::new() }
    }

    /// Begins an epoch in which accumulates use `op`. Every rank must give the same operator.
    pub fn epoch_with(&mut self, op: impl Operator<T>) -> Epoch<'_, T> {
        Epoch { accumulator: Some(Box::new(op)), ..self.epoch() }
    }

    /// The number of elements in `rank`'s part.
    pub fn len_at(&self, rank: Rank) -> Result<usize> {
        len_at(&self.comm, &self.lengths, rank)
    }

    /// Gives this rank's elements back. The other ranks need not do so at the same time.
    pub fn into_vec(self) -> Vec<T> {
        self.elements
    }
}

#[inline]
fn len_at(comm: &Comm, lengths: &[usize], rank: Rank) -> Result<usize> {
    comm.group().world_rank(rank).map(|_| *lengths.get(rank).unwrap_or(&lengths[0]))
}

impl<'a, T: Element> Epoch<'a, T> {
    /// Writes `data`, a slice or a vector, to `target`'s elements from `offset` on (`MPI_Put`).
    pub fn put(&mut self, data: impl Into<Cow<'a, [T]>>, target: impl Into<Peer>, offset: usize) -> Result<()> {
        self.write(Verb::Put, data.into(), target.into(), offset)
    }

    /// Fills `buffer` from `target`'s elements from `offset` on (`MPI_Get`).
    pub fn get(&mut self, buffer: &'a mut [T], target: impl Into<Peer>, offset: usize) -> Result<()> {
        if let Some(plan) = self.plan(target.into(), offset, buffer.len())? {
            plan.read(offset, buffer);
        }
        Ok(())
    }

    /// Combines `data` into `target`'s elements from `offset` on, with the operator of
    /// [`epoch_with`](Window::epoch_with) (`MPI_Accumulate`). 16-bit floats are rounded once, at the end of the fence.
    pub fn accumulate(&mut self, data: impl Into<Cow<'a, [T]>>, target: impl Into<Peer>, offset: usize) -> Result<()> {
        if self.accumulator.is_none() {
            return Err(Error::invalid("accumulate needs an operator: begin the epoch with epoch_with"));
        }
        self.write(Verb::Accumulate, data.into(), target.into(), offset)
    }

    /// This rank's elements, as they are before the fence.
    pub fn local(&self) -> &[T] {
        self.elements
    }

    /// Ends the epoch on every rank of the window (`MPI_Win_fence`). When it returns, this rank's elements and the
    /// buffers of its gets are up to date. After an error or a cancellation, each element has its old value or
    /// its new one.
    pub fn fence(self) -> Op<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let signature = self.accumulator.iter().fold(Signature::new(&FENCE), |it, op| it.with_operator(op.get_id()));
        let begun = Scope::ordered(self.comm).begin(signature);
        self.comm.create_collective(async move {
            let mut exchange = begun?;
            let result = fence::fence(&exchange, self).await;
            exchange.finish(result)
        })
    }

    fn write(&mut self, verb: Verb, data: Cow<'a, [T]>, target: Peer, offset: usize) -> Result<()> {
        if let Some(plan) = self.plan(target, offset, data.len())? {
            plan.write(verb, offset, data);
        }
        Ok(())
    }

    /// Checks an access. Returns `None` if it has no effect.
    fn plan(&mut self, target: Peer, offset: usize, count: usize) -> Result<Option<&mut Plan<'a, T>>> {
        let Peer::Rank(rank) = target else { return Ok(None) };
        let len = len_at(self.comm, self.lengths, rank)?;
        if offset.checked_add(count).is_none_or(|end| end > len) {
            return Err(Error::invalid(format_args!(
                "{count} elements at offset {offset} do not fit rank {rank}'s window of {len}"
            )));
        }
        Ok((count > 0).then(|| self.plans.entry(rank).or_default()))
    }
}

impl<T> Deref for Window<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.elements
    }
}

impl<T> DerefMut for Window<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.elements
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("comm", &self.comm).field("len", &self.len()).finish_non_exhaustive()
    }
}

impl<T: Element> fmt::Debug for Epoch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").field("targets", &self.plans.keys()).finish_non_exhaustive()
    }
}
