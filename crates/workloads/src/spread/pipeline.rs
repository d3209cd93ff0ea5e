//! Hands out batches one at a time, and takes them back in the order of the input.
//!
//! There is no reading or writing rank. Each rank reads its own next batch, and the one that returns the oldest batch
//! writes it, or assigns it an offset if ranks write in parallel. So no core idles while there is work of any kind,
//! and a batch stays in one core's cache.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use rankwire_bloom::Hits;
use tokio::sync::Semaphore;

use crate::Error;
use crate::engine::Work;
use crate::fastx::{Batch, BatchLayout, Source};
use crate::sync::lock;

/// The most batches of a GPU's size in flight. Each holds about 3 MiB, and this many keep all of its streams busy.
const MAX_LARGE_BATCHES: usize = 48;

/// Writing beside another rank costs more CPU time, so a rank does it only once this many batches wait. That is less
/// than the spare batches of [`Pipeline::new`], so the ranks help before they run out of room.
const MAX_FLUSH_BACKLOG: usize = 8;

/// What a job does with the results of its batches.
pub(crate) trait Sink: Send + Sync + 'static {
    /// What [`Sink::prepare`] passes to [`Sink::retire`]. It is reused for later batches.
    type Prepared: Default + Send;

    /// Whether it is enough to know of each of this batch's records whether it matches.
    fn verdicts_suffice(&self, _batch: &Batch) -> bool {
        false
    }

    /// The work that may be done for several batches at once, in any order.
    fn prepare(&self, batch: &Batch, hits: &[Hits], prepared: &mut Self::Prepared) -> Result<(), Error>;

    /// The work that is done for one batch at a time, in order. Returns whether it has left any for [`Sink::flush`].
    fn retire(&self, batch: &Batch, hits: &[Hits], prepared: &mut Self::Prepared) -> Result<bool, Error>;

    /// The rest, which again may be done for several batches at once.
    fn flush(&self, _prepared: &mut Self::Prepared) -> Result<(), Error> {
        Ok(())
    }
}

/// A batch on its way through the pipeline.
#[derive(Default)]
pub(super) struct Slot<P> {
    number: u64,
    pub(super) batch: Batch,
    pub(super) hits: Vec<Hits>,
    prepared: P,
}

/// No lock here is held across an `await`, so ranks that share a thread cannot wait for each other.
pub(crate) struct Pipeline<S: Sink> {
    source: Source,
    /// One for each further batch that may be in flight, which bounds memory. Closed when the job ends early.
    room: Semaphore,
    slots: Mutex<Slots<S::Prepared>>,
    pub(crate) sink: S,
}

#[derive(Default)]
struct Slots<P> {
    /// The most recently used is last, and is the likeliest to be in cache.
    free: Vec<Slot<P>>,
    /// Batches that finished before their turn.
    early: BTreeMap<u64, Slot<P>>,
    /// Retired batches that any rank may flush.
    unflushed: VecDeque<Slot<P>>,
    /// The ranks in [`Sink::flush`]. While there is none, `unflushed` is empty.
    flusher_count: usize,
    /// Whose turn it is. It moves on only once that batch is retired.
    turn: u64,
}

impl<S: Sink> Pipeline<S> {
    /// A pipeline for `ranks` ranks.
    pub(crate) fn new(source: Source, sink: S, ranks: usize) -> Self {
        // The spare ones let the others go on while a rank has lost its core for a time slice.
        let batch_count = 2 * ranks + 12;
        let is_large = source.batch_size() > BatchLayout::DEFAULT_SIZE;
        let room = Semaphore::new(if is_large { batch_count.min(MAX_LARGE_BATCHES) } else { batch_count });
        Self { source, room, slots: Mutex::default(), sink }
    }

    /// The next batch, or `None` once the input has ended or the job has been abandoned.
    pub(super) async fn take(&self) -> Result<Option<Slot<S::Prepared>>, Error> {
        let Ok(room) = self.room.acquire().await else { return Ok(None) };
        let mut slot = lock(&self.slots).free.pop().unwrap_or_default();
        let Some(number) = self.source.fill(&mut slot.batch)? else { return Ok(None) };
        room.forget();
        slot.number = number;
        Ok(Some(slot))
    }

    /// What an engine needs of a batch.
    pub(super) fn work<'a>(&self, batch: &'a Batch) -> Work<'a> {
        Work { letters: &batch.letters, spans: &batch.spans, verdicts_suffice: self.sink.verdicts_suffice(batch) }
    }

    /// Takes back a batch with its hits, and retires every batch whose turn has come.
    pub(super) fn finish(&self, mut slot: Slot<S::Prepared>) -> Result<(), Error> {
        self.sink.prepare(&slot.batch, &slot.hits, &mut slot.prepared)?;
        let mut slots = lock(&self.slots);
        slots.early.insert(slot.number, slot);
        loop {
            if let Some(mut slot) = slots.take_turn() {
                drop(slots);
                let needs_flush = self.sink.retire(&slot.batch, &slot.hits, &mut slot.prepared)?;
                slots = lock(&self.slots);
                slots.turn += 1;
                if needs_flush { slots.unflushed.push_back(slot) } else { self.release(&mut slots, slot) }
            } else if let Some(mut slot) = slots.take_unflushed() {
                slots.flusher_count += 1;
                drop(slots);
                self.sink.flush(&mut slot.prepared)?;
                slots = lock(&self.slots);
                slots.flusher_count -= 1;
                self.release(&mut slots, slot);
            } else {
                return Ok(());
            }
        }
    }

    fn release(&self, slots: &mut Slots<S::Prepared>, slot: Slot<S::Prepared>) {
        slots.free.push(slot);
        self.room.add_permits(1);
    }

    /// Hands out no more batches.
    pub(super) fn abandon(&self) {
        self.source.stop();
        self.room.close();
    }
}

impl<P> Slots<P> {
    fn take_turn(&mut self) -> Option<Slot<P>> {
        self.early.remove(&self.turn)
    }

    fn take_unflushed(&mut self) -> Option<Slot<P>> {
        let is_needed = self.flusher_count == 0 || self.unflushed.len() > MAX_FLUSH_BACKLOG;
        self.unflushed.pop_front_if(|_| is_needed)
    }
}
