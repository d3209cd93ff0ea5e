//! The fast path for ranks of one process: a target lends the ranges of bulk accesses to their origins, which work on
//! them in place. It declines, with an empty message, if written ranges overlap, since their order then matters.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytemuck::{cast_slice, cast_slice_mut};
use rankwire_core::{Buffer, Element, Exchange, Lease, Rank, SplitVec, Step};

use super::accumulate::Accumulator;
use super::plan::{Accesses, Plans, Verb};
use crate::background::lock;
use crate::flow::await_token;

/// A range of a window that its origin may write until the target takes it back. It travels as an empty buffer.
#[derive(Clone)]
struct WritableRange(Arc<Mutex<Option<Buffer>>>);

impl Lease for WritableRange {
    fn bytes(&self) -> &[u8] {
        &[]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut []
    }
}

/// Holds a window whose ranges are being written. Dropping it takes them back, waiting for any write in progress.
struct SplitWindow<'a, T: Element> {
    home: &'a mut Vec<T>,
    whole: SplitVec<T>,
    ranges: Vec<WritableRange>,
}

impl<T: Element> Drop for SplitWindow<'_, T> {
    fn drop(&mut self) {
        self.ranges.iter().for_each(|range| *lock(&range.0) = None);
        let whole = std::mem::replace(&mut self.whole, SplitVec::new(Vec::new()));
        *self.home = whole.into_vec().expect("every range has been taken back");
    }
}

/// Holds a window whose ranges are being read. If the fence fails meanwhile, the window gets a copy.
struct Shared<'a, T: Element> {
    home: &'a mut Vec<T>,
    elements: Arc<Vec<T>>,
}

impl<T: Element> Drop for Shared<'_, T> {
    fn drop(&mut self) {
        *self.home = Arc::unwrap_or_clone(std::mem::take(&mut self.elements));
    }
}

struct View<T>(Arc<Vec<T>>, Range<usize>);

impl<T: Element> Lease for View<T> {
    fn bytes(&self) -> &[u8] {
        cast_slice(&self.0[self.1.clone()])
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(&mut Arc::make_mut(&mut self.0)[self.1.clone()])
    }
}

/// Whether this rank has a part in any loan for `verb`.
pub(super) fn is_due<T: Element>(
    exchange: &Exchange<'_>,
    verb: Verb,
    accesses: &Accesses<'_>,
    plans: &Plans<'_, T>,
) -> bool {
    exchange.comm().endpoint().settings().one_process
        && (origins(verb, accesses).next().is_some() || plans.values().any(|plan| plan.bulk_count(verb) > 0))
}

/// Lends and borrows for `verb`. What this rank does on loans leaves its plans. Returns whether it has lent.
pub(super) async fn settle<T: Element>(
    exchange: &Exchange<'_>,
    verb: Verb,
    elements: &mut Vec<T>,
    accesses: &Accesses<'_>,
    plans: &mut Plans<'_, T>,
    accumulator: Option<&dyn Accumulator<T>>,
) -> Step<bool> {
    if verb == Verb::Get {
        let shared = Shared { elements: Arc::new(std::mem::take(elements)), home: elements };
        for (origin, access) in accesses.iter().filter(|(_, access)| access.verb == verb && access.is_bulk) {
            exchange
                .send_buffer::<T>(Buffer::from_lease(View(shared.elements.clone(), access.range.clone())), *origin)?;
        }
        borrow(exchange, verb, plans, None).await?;
        return await_returns(exchange, verb, accesses).await.map(|()| true);
    }
    let mut order: Vec<usize> = (0..accesses.len()).filter(|&index| accesses[index].1.verb == verb).collect();
    order.sort_unstable_by_key(|&index| accesses[index].1.range.start);
    if order.windows(2).any(|pair| accesses[pair[0]].1.range.end > accesses[pair[1]].1.range.start) {
        origins(verb, accesses).try_for_each(|origin| exchange.send_signature(origin))?;
        return borrow(exchange, verb, plans, accumulator).await.map(|()| false);
    }
    let mut window = SplitWindow { whole: SplitVec::new(std::mem::take(elements)), home: elements, ranges: Vec::new() };
    let (mut loans, mut offset) = (Vec::new(), 0);
    for index in order.into_iter().filter(|&index| accesses[index].1.is_bulk) {
        let range = &accesses[index].1.range;
        drop(window.whole.piece(range.start - offset));
        let writable = WritableRange(Arc::new(Mutex::new(Some(window.whole.piece(range.len())))));
        window.ranges.push(writable.clone());
        loans.push((index, Buffer::from_lease(writable)));
        offset = range.end;
    }
    loans.sort_unstable_by_key(|(index, _)| *index);
    loans.into_iter().try_for_each(|(index, loan)| exchange.send_buffer::<u8>(loan, accesses[index].0))?;
    borrow(exchange, verb, plans, accumulator).await?;
    await_returns(exchange, verb, accesses).await.map(|()| true)
}

async fn await_returns(exchange: &Exchange<'_>, verb: Verb, accesses: &Accesses<'_>) -> Step {
    for origin in origins(verb, accesses) {
        await_token(exchange, origin).await?;
    }
    Ok(())
}

/// The ranks that have bulk accesses of this verb.
pub(super) fn origins(verb: Verb, accesses: &Accesses<'_>) -> impl Iterator<Item = Rank> + Send {
    let mut last = None;
    let bulk = accesses.iter().filter(move |(_, access)| access.verb == verb && access.is_bulk);
    bulk.map(|(origin, _)| *origin).filter(move |&origin| last.replace(origin) != Some(origin))
}

async fn borrow<T: Element>(
    exchange: &Exchange<'_>,
    verb: Verb,
    plans: &mut Plans<'_, T>,
    accumulator: Option<&dyn Accumulator<T>>,
) -> Step {
    'targets: for (&target, plan) in plans.iter_mut().filter(|(_, plan)| plan.bulk_count(verb) > 0) {
        if verb == Verb::Get {
            for buffer in plan.gets.drain(..) {
                buffer.copy_from_slice(cast_slice(&exchange.recv_buffer::<T>(target).await?));
            }
        } else {
            let mut ranges = Vec::new();
            for _ in 0..plan.bulk_count(verb) {
                match exchange.recv_buffer::<u8>(target).await?.lease_mut::<WritableRange>() {
                    Some(range) => ranges.push(range.clone()),
                    None => continue 'targets,
                }
            }
            for ((_, data), range) in plan.bulk.extract_if(.., |(planned, _)| *planned == verb).zip(ranges) {
                // A target takes its range back early only if its fence has failed.
                match (lock(&range.0).as_mut(), accumulator) {
                    (None, _) => {}
                    (Some(range), Some(accumulator)) => accumulator.accumulate(cast_slice_mut(range), &[(0, &data)]),
                    (Some(range), None) => range.copy_from_slice(cast_slice(&data)),
                }
            }
        }
        exchange.send_signature(target)?;
    }
    Ok(())
}
