//! The streaming shuffle.

mod options;
mod partition;
mod pump;
mod record;
mod spill;
mod store;

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::task::Wake;

use bytemuck::cast_slice;
use rankwire_core::{Comm, Element, Error, Exchange, Op, Operation, Rank, Result, Signature, Step};
use rustc_hash::FxHashSet;

use options::Layout;
pub use options::{Ownership, ShuffleOptions};
pub use partition::{Chunk, Partition};
use pump::{Outbox, Parcel, Pump, Shares, Stage};
use record::Header;
pub use store::ShuffleStats;
use store::Store;

use crate::agree;
use crate::background::{Background, Watched, lock};
use crate::call::Scope;
use crate::start::start_owned;

const SHUFFLE: Operation = Operation::synchronizing("shuffle");

/// One rank's part in a redistribution of chunks that need not fit in memory.
///
/// Each rank [inserts](Shuffle::insert) chunks for numbered partitions, says that it has [finished](Shuffle::finish),
/// and [extracts](Shuffle::extract) the partitions that it owns. Chunks arrive in the background, and spill to disk
/// beyond the budget, so an insert never waits for another rank's program.
///
/// Dropping it before this rank has finished, or before its partitions are complete, ends the shuffle with an error
/// on every rank.
pub struct Shuffle<T: Element> {
    pump: Arc<Pump<T>>,
    task: Arc<Background>,
    options: ShuffleOptions,
    owned: Vec<usize>,
    extracted: Mutex<FxHashSet<usize>>,
}

pub(crate) fn start<T: Element>(comm: &Comm, options: ShuffleOptions) -> impl Future<Output = Step<Shuffle<T>>> + Send {
    let layout = options.layout(comm.rank(), comm.size());
    let signature = layout.as_ref().map_err(Error::clone).map(|layout| {
        let values = [options.partitions, layout.hash as usize];
        Signature::new(&SHUFFLE).with_datatype(T::DATATYPE).with_list("partition count and hash of the owners", values)
    });
    start_owned!(Scope::ordered(comm).begin_checked(signature), |exchange| create_shuffle(exchange, options, layout)
        .await)
}

async fn create_shuffle<T: Element>(
    exchange: &Exchange<'_>,
    options: ShuffleOptions,
    layout: Result<Layout>,
) -> Step<Shuffle<T>> {
    let (comm, layout) = (exchange.comm(), layout?);
    let least_budget = agree::reduce(exchange, options.budget as u64, u64::min).await?;
    let channel = comm.derive(comm.group().clone(), exchange.name(), true)?;
    let shares = Shares::new(least_budget as usize, comm.size());
    let mut store = Store::new(options.budget - 3 * shares.transit, options.spill_dir.clone());
    store.rank = Some(comm.endpoint().clone());
    let pump = Arc::new(Pump { comm: channel, shares, outbox: Watched::default(), store: Mutex::new(store) });
    let (running, owners, is_owner) = (pump.clone(), layout.owners, !layout.owned.is_empty());
    let task = Background::start(comm, async move { running.run(&owners, is_owner).await });
    Ok(Shuffle { pump, task, options, owned: layout.owned, extracted: Mutex::default() })
}

impl<T: Element> Shuffle<T> {
    /// The partitions that this rank owns, in ascending order.
    pub fn owned(&self) -> &[usize] {
        &self.owned
    }

    /// The rank that owns `partition`.
    pub fn owner(&self, partition: usize) -> Result<Rank> {
        self.options.owner(partition, self.pump.comm.size())
    }

    /// What this rank has received and spilled so far. The counts are final once an `extract` has returned.
    pub fn stats(&self) -> ShuffleStats {
        lock(&self.pump.store).stats
    }

    /// Adds a chunk to a partition. `data` is a slice, or a vector, which between threads is not copied.
    ///
    /// It waits while the owners are not keeping up. Cancel-safe: the chunk is inserted only as the operation
    /// completes.
    pub fn insert<'a>(
        &'a self,
        partition: usize,
        metadata: &'a [u8],
        data: impl Into<Cow<'a, [T]>>,
    ) -> Op<'a, impl Future<Output = Result<()>> + Send> {
        let data = data.into();
        Op::new(&self.pump.comm, async move {
            let (to, header) = (self.owner(partition)?, Header::new(partition, metadata, cast_slice(&data))?);
            let (mut loose, packed) = match header.loose() {
                Some(_) => (data.into_owned(), Cow::default()),
                None => (Vec::new(), data),
            };
            // Spare capacity would be memory that the queue does not count.
            loose.shrink_to_fit();
            let write = |records: &mut Vec<u8>| header.write(metadata, cast_slice(&packed), records);
            let shares = self.pump.shares;
            let made_parcel = self.pump.outbox.until(|outbox| match (&outbox.error, outbox.stage) {
                (Some(error), _) => Some(Err(error.clone())),
                (None, Stage::Inserting) if outbox.queued > shares.transit => None,
                (None, Stage::Inserting) => Some(Ok(outbox.push(to, write, std::mem::take(&mut loose), shares))),
                (None, _) => Some(Err(Error::invalid("a chunk was inserted after this rank finished the shuffle"))),
            });
            if made_parcel.await? {
                self.task.wake_by_ref();
            }
            Ok(())
        })
    }

    /// Says that this rank will insert no more, and waits until its chunks have left. It does not wait for the others
    /// to finish. A rank that owns nothing may then drop the shuffle. Cancel-safe.
    pub fn finish(&self) -> Op<'_, impl Future<Output = Result<()>> + Send> {
        self.pump.outbox.update(|outbox| {
            if outbox.stage == Stage::Inserting {
                outbox.stage = Stage::Finishing;
            }
        });
        self.task.wake_by_ref();
        Op::new(&self.pump.comm, self.reach(Stage::Sent))
    }

    /// Waits until every rank has finished, and takes one of this rank's partitions out. Cancel-safe.
    pub fn extract(&self, partition: usize) -> Op<'_, impl Future<Output = Result<Partition<T>>> + Send> {
        let comm = &self.pump.comm;
        Op::new(comm, async move {
            let (rank, owner) = (comm.rank(), self.owner(partition)?);
            if owner != rank {
                return Err(Error::invalid(format_args!("partition {partition} belongs to rank {owner}, not {rank}")));
            }
            self.reach(Stage::Complete).await?;
            if !lock(&self.extracted).insert(partition) {
                return Err(Error::invalid(format_args!("partition {partition} has been extracted already")));
            }
            let mut store = lock(&self.pump.store);
            Ok(Partition::new(store.take(partition, comm.size()), store.spill.clone()))
        })
    }

    fn reach(&self, stage: Stage) -> impl Future<Output = Result<()>> + Send {
        self.pump.outbox.until(move |outbox| match (&outbox.error, outbox.stage) {
            (Some(error), _) => Some(Err(error.clone())),
            (None, Stage::Inserting) => Some(Err(Error::invalid("call finish on the shuffle before extract"))),
            (None, reached) => (reached >= stage).then_some(Ok(())),
        })
    }
}

impl<T> Outbox<T> {
    /// Adds a record to the batch for `to`. Returns whether that made a parcel.
    fn push(&mut self, to: Rank, write: impl FnOnce(&mut Vec<u8>), loose: Vec<T>, shares: Shares) -> bool {
        let batch = self.batches.entry(to).or_default();
        write(batch);
        if loose.is_empty() && batch.len() < shares.batch() {
            return false;
        }
        // A batch that has filled once will fill again.
        let next = Vec::with_capacity(if loose.is_empty() { shares.batch() + shares.batch() / 16 } else { 0 });
        let parcel = Parcel { to, records: std::mem::replace(batch, next), loose };
        self.queued += parcel.cost();
        self.queue.push_back(parcel);
        true
    }
}

impl<T: Element> Drop for Shuffle<T> {
    fn drop(&mut self) {
        let needed = if self.owned.is_empty() { Stage::Sent } else { Stage::Complete };
        if self.pump.outbox.with(|outbox| outbox.error.is_none() && outbox.stage < needed) {
            self.pump.comm.abandon("dropped a shuffle before its end");
        }
        self.task.cancel();
    }
}

impl<T: Element> fmt::Debug for Shuffle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shuffle").field("options", &self.options).field("stats", &self.stats()).finish_non_exhaustive()
    }
}
