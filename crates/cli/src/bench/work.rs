//! The work that each microbenchmark does. `benches/peer.c` does the same with MPI.

use std::mem::take;

use rankwire::prelude::*;
use rankwire::{Op, Rank, Result, Source};

use super::cases::{Case, FILL, Payload, Row, Value, WINDOW};
use super::collectives::Buffers;
use super::model::Model;
use super::timing::{Workload, complete};

const DATA: Tag = Tag::new(0, 1);
const DONE: Tag = Tag::new(0, 2);

/// One rank's buffers for one row.
pub(super) struct Work<'a, T> {
    comm: &'a Comm,
    row: Row,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// The vectors that this rank holds, of those that go back and forth.
    vectors: Vec<Vec<u8>>,
    text: String,
    collective: Buffers<T>,
    model: Model,
}

/// Starts operations, all before any is waited for, as `MPI_Waitall` allows.
async fn all<'a, T, E, F: Future<Output = Result<T, E>>>(
    blocking: bool,
    operations: impl Iterator<Item = Op<'a, F>>,
    mut keep: impl FnMut(T),
) -> Result<(), E> {
    for operation in operations.collect::<Vec<_>>() {
        keep(complete!(blocking, operation)?);
    }
    Ok(())
}

impl<T: Value> Workload for Work<'_, T> {
    async fn repeat(&mut self, repetitions: usize) -> Result<()> {
        let comm = self.comm;
        match self.row.case {
            Case::Latency | Case::Rate | Case::Bandwidth if comm.rank() > 1 => {}
            Case::Latency => self.latency(repetitions).await?,
            Case::Rate | Case::Bandwidth => self.windows(repetitions).await?,
            Case::Backlog => self.backlog(repetitions).await?,
            Case::Put | Case::Get | Case::Accumulate | Case::Neighbours | Case::Shuffle | Case::Split => {
                self.model.repeat(comm, self.row, repetitions).await?
            }
            _ => self.collective.repeat(comm, self.row, repetitions).await?,
        }
        Ok(())
    }
}

impl<'a, T: Value> Work<'a, T> {
    pub fn new(comm: &'a Comm, row: Row) -> Self {
        let (bytes, messages) = match row.case {
            Case::Latency => (row.bytes, 1),
            Case::Rate | Case::Bandwidth => (row.bytes, WINDOW),
            Case::Backlog => (8, 1),
            _ => (0, 0),
        };
        let owned = if row.payload == Payload::Owned { messages } else { 0 };
        Work {
            comm,
            row,
            outgoing: vec![FILL; bytes * messages],
            incoming: vec![FILL; bytes * messages],
            vectors: vec![vec![FILL; bytes]; if comm.rank() == 0 { owned } else { 0 }],
            text: "<".repeat(if row.payload == Payload::Value { bytes } else { 0 }),
            collective: Buffers::new(comm, row),
            model: Model::default(),
        }
    }

    fn pattern(&self, from: Rank) -> (Source, Option<Tag>) {
        if self.row.wildcard { (ANY_SOURCE, ANY_TAG) } else { (from.into(), Some(DATA)) }
    }

    async fn latency(&mut self, repetitions: usize) -> Result<()> {
        let (comm, blocking, peer) = (self.comm, self.row.blocking, 1 - self.comm.rank());
        let ((from, tag), mut vector) = (self.pattern(peer), self.vectors.pop().unwrap_or_default());
        for turn in 0..2 * repetitions {
            match (turn % 2 == comm.rank(), self.row.payload) {
                (true, Payload::Slice) => complete!(blocking, comm.send(&self.outgoing, peer, DATA))?,
                (true, Payload::Owned) => complete!(blocking, comm.send_vec(take(&mut vector), peer, DATA))?,
                (true, Payload::Value) => complete!(blocking, comm.send_value(&self.text, peer, DATA))?,
                (false, Payload::Slice) => _ = complete!(blocking, comm.recv(&mut self.incoming, from, tag))?,
                (false, Payload::Owned) => vector = complete!(blocking, comm.recv_vec(from, tag))?.0,
                (false, Payload::Value) => _ = complete!(blocking, comm.recv_value::<String>(from, tag))?,
            }
        }
        self.vectors.push(vector);
        Ok(())
    }

    /// Owned vectors go one way in one repetition and come back in the next, so that none has to be made afresh.
    async fn windows(&mut self, repetitions: usize) -> Result<()> {
        let (comm, Row { bytes, blocking, payload, .. }, peer) = (self.comm, self.row, 1 - self.comm.rank());
        let (from, tag) = self.pattern(peer);
        for _ in 0..repetitions {
            let sends = if payload == Payload::Owned { !self.vectors.is_empty() } else { comm.rank() == 0 };
            let window = 0..WINDOW;
            match (sends, payload) {
                (true, Payload::Slice) => {
                    all(blocking, window.map(|at| comm.send(&self.outgoing[at * bytes..][..bytes], peer, DATA)), drop)
                        .await?;
                }
                (true, Payload::Owned) => {
                    all(blocking, self.vectors.drain(..).map(|vector| comm.send_vec(vector, peer, DATA)), drop).await?;
                }
                (true, Payload::Value) => {
                    all(blocking, window.map(|_| comm.send_value(&self.text, peer, DATA)), drop).await?
                }
                (false, Payload::Slice) => {
                    let mut rest = &mut self.incoming[..];
                    let buffers = window.map(|_| rest.split_off_mut(..bytes).unwrap_or_default());
                    all(blocking, buffers.map(|buffer| comm.recv(buffer, from, tag)), drop).await?;
                }
                (false, Payload::Owned) => {
                    all(blocking, window.map(|_| comm.recv_vec(from, tag)), |(vector, _)| self.vectors.push(vector))
                        .await?;
                }
                (false, Payload::Value) => {
                    all(blocking, window.map(|_| comm.recv_value::<String>(from, tag)), drop).await?
                }
            }
            match sends {
                true => _ = complete!(blocking, comm.recv::<u8>(&mut [], peer, DONE))?,
                false => complete!(blocking, comm.send::<u8>(&[], peer, DONE))?,
            }
        }
        Ok(())
    }

    async fn backlog(&mut self, repetitions: usize) -> Result<()> {
        let (comm, blocking, (from, _)) = (self.comm, self.row.blocking, self.pattern(0));
        let tags = (0..self.row.bytes as i32).map(|value| Tag::new(value >> Tag::STAGE_BITS, value & Tag::STAGE_MASK));
        for _ in 0..repetitions {
            match comm.rank() {
                0 => all(blocking, tags.clone().map(|tag| comm.send(&self.outgoing, 1, tag)), drop).await?,
                1 => {
                    for tag in tags.clone().rev() {
                        complete!(blocking, comm.recv(&mut self.incoming, from, tag))?;
                    }
                }
                _ => {}
            }
            complete!(blocking, comm.barrier())?;
        }
        Ok(())
    }
}
