//! Parses plain files on several threads, into exactly the batches of a single [`BatchReader`].
//!
//! The *frontier* is the checkpoint after the last batch that is known to be right. One thread at a time parses from
//! it. A thread that would have to wait for that one *speculates*: it predicts the checkpoint in a later cell of the
//! file, and parses one batch from there. The batch is committed if the frontier arrives at the predicted checkpoint.
//! Otherwise, and after any error, it is discarded and parsed again from the frontier. So a prediction affects only
//! the speed, and every error comes from a parser that knows its record and line numbers.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::batch::{Batch, BatchLayout, BatchReader, Checkpoint};
use super::prediction::Predictor;
use crate::Error;
use crate::files::{Meter, PlainFile};
use crate::sync::lock;

/// The most batches that are parsed ahead of the frontier. This many threads parse faster than memory supplies text.
const MAX_LOOKAHEAD: usize = 32;

/// The outcome of [`ParallelReader::fill`].
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Filled {
    /// The batch with this index in the input.
    Batch(u64),
    /// The input has ended, after this many batches.
    End(u64),
    /// Another call has returned an error.
    Aborted,
}

/// A reader of one plain file, or two of mates, that any number of threads call at once.
pub(super) struct ParallelReader {
    files: Vec<PlainFile>,
    layout: BatchLayout,
    lookahead: usize,
    meter: Arc<Meter>,
    state: Mutex<State>,
    /// Notified when a thread finishes parsing.
    parsed: Condvar,
}

struct State {
    frontier: Checkpoint,
    /// While this is set the frontier does not move, and `committed` is empty.
    is_parsing_frontier: bool,
    has_failed: bool,
    /// By cell. `None` while it is being parsed.
    speculations: BTreeMap<u64, Option<Speculation>>,
    next_cell: u64,
    predictor: Option<Arc<Predictor>>,
    /// The batches before the frontier that no caller has taken, in order.
    committed: VecDeque<Batch>,
    taken_count: u64,
    spare_batches: Vec<Batch>,
    metered_bytes: u64,
}

struct Speculation {
    batch: Batch,
    /// Where the batch starts and ends, if there was a prediction and it parsed without an error.
    bounds: Option<(Checkpoint, Checkpoint)>,
}

impl ParallelReader {
    pub(super) fn new(files: Vec<PlainFile>, layout: BatchLayout, thread_count: usize, meter: Arc<Meter>) -> Self {
        let state = State {
            frontier: Checkpoint::at_start(&layout, files.len()),
            is_parsing_frontier: false,
            has_failed: false,
            speculations: BTreeMap::new(),
            next_cell: 0,
            predictor: None,
            committed: VecDeque::new(),
            taken_count: 0,
            spare_batches: Vec::new(),
            metered_bytes: 0,
        };
        // With two for each thread, none waits for a thread that is up to a whole batch behind.
        let lookahead = (2 * thread_count).min(MAX_LOOKAHEAD);
        Self { files, layout, lookahead, meter, state: Mutex::new(state), parsed: Condvar::new() }
    }

    /// Replaces `batch` with the first batch that no call has returned yet.
    pub(super) fn fill(&self, batch: &mut Batch) -> Result<Filled, Error> {
        let mut state = lock(&self.state);
        state.spare_batches.push(std::mem::take(batch));
        loop {
            if let Some(next) = state.committed.pop_front() {
                (*batch, state.taken_count) = (next, state.taken_count + 1);
                return Ok(Filled::Batch(state.taken_count - 1));
            } else if state.has_failed {
                return Ok(Filled::Aborted);
            } else if state.frontier.has_ended() {
                *batch = state.spare_batches.pop().unwrap_or_default();
                return Ok(Filled::End(state.taken_count));
            }
            state = if !state.is_parsing_frontier && !state.speculations.contains_key(&self.get_frontier_cell(&state)) {
                self.parse_frontier(state)?
            } else if let Some((cell, predictor)) = self.claim_cell(&mut state) {
                self.speculate(state, cell, &predictor)
            } else {
                // The threads that are parsing never await, so they cannot depend on this one.
                self.parsed.wait(state).unwrap_or_else(PoisonError::into_inner)
            };
        }
    }

    fn get_frontier_cell(&self, state: &State) -> u64 {
        state.frontier.streams[0].offset / self.layout.cell_size(self.files.len())
    }

    fn parse_frontier<'a>(&'a self, mut state: MutexGuard<'a, State>) -> Result<MutexGuard<'a, State>, Error> {
        state.is_parsing_frontier = true;
        let (start, mut batch) = (state.frontier.clone(), state.spare_batches.pop().unwrap_or_default());
        drop(state);
        let abort = AbortOnDrop(self);
        let end = self.parse_batch(start, &mut batch)?;
        std::mem::forget(abort);
        let mut state = lock(&self.state);
        state.is_parsing_frontier = false;
        state.commit(batch, end);
        self.advance_frontier(&mut state);
        Ok(state)
    }

    /// Reserves the next cell to speculate on, if there is one within the lookahead.
    fn claim_cell(&self, state: &mut State) -> Option<(u64, Arc<Predictor>)> {
        let cell = state.next_cell.max(self.get_frontier_cell(state) + 1);
        let offset = cell * self.layout.cell_size(self.files.len());
        if state.speculations.len() >= self.lookahead || offset >= self.files[0].len() {
            return None;
        }
        // A new predictor starts at the frontier, so it skips the text that was parsed with no speculation.
        if state.speculations.is_empty() || state.predictor.as_ref().is_none_or(|it| it.is_exhausted_at(offset)) {
            state.predictor = Predictor::new(&self.files, self.layout, &state.frontier).map(Arc::new);
        }
        let predictor = state.predictor.clone()?;
        state.speculations.insert(cell, None);
        state.next_cell = cell + 1;
        Some((cell, predictor))
    }

    fn speculate<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        cell: u64,
        predictor: &Predictor,
    ) -> MutexGuard<'a, State> {
        let mut batch = state.spare_batches.pop().unwrap_or_default();
        drop(state);
        let abort = AbortOnDrop(self);
        let start = predictor.predict_checkpoint(cell);
        let bounds = start.and_then(|start| Some((start.clone(), self.parse_batch(start, &mut batch).ok()?)));
        std::mem::forget(abort);
        let mut state = lock(&self.state);
        state.speculations.insert(cell, Some(Speculation { batch, bounds }));
        self.advance_frontier(&mut state);
        state
    }

    /// Parses the batch that begins at `start`, and returns the checkpoint after it.
    fn parse_batch(&self, start: Checkpoint, batch: &mut Batch) -> Result<Checkpoint, Error> {
        let sources = self.files.iter().zip(&start.streams).map(|(file, stream)| {
            (file.name().to_owned(), Box::new(file.read_from(stream.offset)) as Box<dyn Read + Send>)
        });
        let mut reader = BatchReader::resume(sources.collect(), self.layout, start);
        reader.fill(batch)?;
        Ok(reader.into_checkpoint())
    }

    /// Commits or discards each finished speculation that the frontier has reached, and wakes the waiting threads.
    fn advance_frontier(&self, state: &mut State) {
        while !state.is_parsing_frontier {
            let reached = ..=self.get_frontier_cell(state);
            let finished = state.speculations.extract_if(reached, |_, speculation| speculation.is_some()).next();
            let Some((_, Some(Speculation { batch, bounds }))) = finished else { break };
            match bounds {
                Some((start, mut end)) if state.frontier.is_equivalent_to(&start) => {
                    end.add_history(&state.frontier);
                    state.commit(batch, end);
                }
                _ => state.spare_batches.push(batch),
            }
        }
        self.parsed.notify_all();
        // The parser adds a missing last line break, which is not a byte of the file.
        let offsets =
            state.frontier.streams.iter().zip(&self.files).map(|(stream, file)| stream.offset.min(file.len()));
        let parsed_bytes = offsets.sum();
        self.meter.add_bytes(parsed_bytes - std::mem::replace(&mut state.metered_bytes, parsed_bytes));
    }
}

impl State {
    fn commit(&mut self, batch: Batch, end: Checkpoint) {
        if end.has_ended() && batch.parts.is_empty() {
            self.spare_batches.push(batch);
        } else {
            self.committed.push_back(batch);
        }
        self.frontier = end;
    }
}

/// Releases the waiting threads if a parse ends in an error or a panic.
struct AbortOnDrop<'a>(&'a ParallelReader);

impl Drop for AbortOnDrop<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).has_failed = true;
        self.0.parsed.notify_all();
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub(super) mod comparison;
#[cfg(test)]
mod tests;
