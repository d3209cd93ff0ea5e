//! A job's whole input, as one sequence of batches.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::batch::{Batch, BatchLayout, BatchReader};
use super::parallel::{Filled, ParallelReader};
use crate::Error;
use crate::files::{Input, Meter};
use crate::sync::lock;

type BatchCheck = Box<dyn Fn(&Batch) -> Result<(), Error> + Send + Sync>;

/// Batches from a list of inputs, each opened after the one before has ended. Threads may call it at once.
pub(crate) struct Source {
    layout: BatchLayout,
    thread_count: usize,
    meter: Arc<Meter>,
    first_batch_check: Option<BatchCheck>,
    is_stopped: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// The files that are read together, and their index in the list.
    waiting: std::iter::Enumerate<std::vec::IntoIter<Vec<Input>>>,
    current: Option<(usize, Reader)>,
    /// The batches returned so far, except those of a current [`Reader::Parallel`].
    batch_count: u64,
}

enum Reader {
    Sequential(Box<BatchReader>),
    Parallel(Arc<ParallelReader>),
}

impl Source {
    /// Reads one input after another if `layout` has single reads, and otherwise all of them together as mates.
    /// `thread_count` threads will call [`Source::fill`].
    pub(crate) fn new(inputs: &[Input], layout: BatchLayout, thread_count: usize, meter: Arc<Meter>) -> Self {
        let groups: Vec<_> = inputs.chunks(layout.pairing.mates()).map(<[Input]>::to_vec).collect();
        let state = Mutex::new(State { waiting: groups.into_iter().enumerate(), current: None, batch_count: 0 });
        Self { layout, thread_count, meter, first_batch_check: None, is_stopped: AtomicBool::new(false), state }
    }

    /// Makes [`Source::fill`] return the error of `check`, if it has one for the first batch, instead of that batch.
    pub(crate) fn with_first_batch_check(
        self,
        check: impl Fn(&Batch) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        Self { first_batch_check: Some(Box::new(check)), ..self }
    }

    /// Refills `batch` and returns its index. Returns `None` once the input has ended or the source has been stopped.
    ///
    /// An error stops the source, so only one caller reports it.
    pub(crate) fn fill(&self, batch: &mut Batch) -> Result<Option<u64>, Error> {
        let index = self.read_batch(batch)?;
        if let (Some(0), Some(check)) = (index, &self.first_batch_check) {
            check(batch).inspect_err(|_| self.stop())?;
        }
        Ok(index)
    }

    fn read_batch(&self, batch: &mut Batch) -> Result<Option<u64>, Error> {
        let mut state = lock(&self.state);
        while !self.is_stopped.load(Ordering::Relaxed) {
            let first_index = state.batch_count;
            match &mut state.current {
                Some((origin, Reader::Sequential(reader))) => {
                    if reader.fill(batch).inspect_err(|_| self.stop())? {
                        batch.origin = *origin;
                        state.batch_count += 1;
                        return Ok(Some(first_index));
                    }
                    state.current = None;
                }
                Some((origin, Reader::Parallel(reader))) => {
                    let (origin, reader) = (*origin, Arc::clone(reader));
                    drop(state);
                    let batch_count = match reader.fill(batch)? {
                        Filled::Batch(index) => {
                            batch.origin = origin;
                            return Ok(Some(first_index + index));
                        }
                        Filled::End(batch_count) => batch_count,
                        Filled::Aborted => return Ok(None),
                    };
                    state = lock(&self.state);
                    if state.current.take_if(|(current, _)| *current == origin).is_some() {
                        state.batch_count += batch_count;
                    }
                }
                None => {
                    let Some((origin, inputs)) = state.waiting.next() else { break };
                    state.current = Some((origin, self.open_reader(&inputs).inspect_err(|_| self.stop())?));
                }
            }
        }
        Ok(None)
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.layout.size
    }

    /// Makes later calls of [`Source::fill`] return `None`.
    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    fn open_reader(&self, inputs: &[Input]) -> Result<Reader, Error> {
        if self.thread_count > 1
            && inputs[0].len() > Some(self.layout.size as u64)
            && let Some(files) = inputs.iter().map(Input::open_plain).collect()
        {
            let reader = ParallelReader::new(files, self.layout, self.thread_count, Arc::clone(&self.meter));
            return Ok(Reader::Parallel(Arc::new(reader)));
        }
        let open = |input: &Input| Ok((input.name().to_owned(), input.open(&self.meter)?));
        let sources = inputs.iter().map(open).collect::<Result<_, Error>>()?;
        Ok(Reader::Sequential(Box::new(BatchReader::new(sources, self.layout))))
    }
}
