//! Moves a shuffle's chunks, in the background.
//!
//! A *parcel* is a batch of records for one rank. It ends at a record with loose data, which follows as a message of
//! its own. The receiver answers each `step` bytes with a credit, and a sender stops two credits ahead. Data longer
//! than a step waits for its parcel's credit, so a rank takes in only one such chunk at a time.
//!
//! Receiving never waits for the program: what does not fit is spilled. That is why no order of calls can deadlock.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::sync::Mutex;
use std::task::Poll;

use futures_lite::future::{or, try_zip, yield_now};
use rankwire_core::{ANY_SOURCE, Comm, Element, Error, Rank, Result, Tag};
use rustc_hash::FxHashMap;

use super::record::Header;
use super::store::Store;
use crate::background::{Watched, lock};

const PARCEL: Tag = Tag::new(0, 0);
const LOOSE: Tag = Tag::new(0, 1);
const CREDIT: Tag = Tag::new(0, 2);
/// A sender's last records for an owner, then the number of parcels that it sent before.
const LAST: Tag = Tag::new(0, 3);

/// The longest that a batch grows: enough to pay for its message, and short enough to stay in cache.
const BATCH: usize = 60 << 10;
/// What a parcel costs besides its bytes.
const CHARGE: usize = 256;

/// How a budget is shared out. The same on every rank.
#[derive(Clone, Copy)]
pub(super) struct Shares {
    /// The bytes for each of three things: batches, the queue, and what is on its way to this rank.
    pub transit: usize,
    pub step: usize,
}

impl Shares {
    pub fn new(least_budget: usize, size: usize) -> Shares {
        let transit = (least_budget / 16).min(8 << 20);
        Shares { transit, step: (transit / 4 / size).max(4 << 10) }
    }

    #[inline]
    pub fn batch(self) -> usize {
        self.step.min(BATCH)
    }
}

pub(super) struct Parcel<T> {
    pub to: Rank,
    pub records: Vec<u8>,
    pub loose: Vec<T>,
}

impl<T> Parcel<T> {
    pub fn cost(&self) -> usize {
        CHARGE + self.records.len() + size_of_val(&*self.loose)
    }
}

pub(super) struct Outbox<T> {
    pub batches: FxHashMap<Rank, Vec<u8>>,
    pub queue: VecDeque<Parcel<T>>,
    /// The cost of the queue, and of the parcel that is being sent.
    pub queued: usize,
    pub stage: Stage,
    pub error: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(super) enum Stage {
    Inserting,
    Finishing,
    /// Everything that this rank inserted has left it.
    Sent,
    /// And everything for it has arrived.
    Complete,
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        let (batches, queue) = Default::default();
        Outbox { batches, queue, queued: 0, stage: Stage::Inserting, error: None }
    }
}

/// The traffic from one rank to another. Both keep one, so both know when a credit is due.
#[derive(Default)]
struct Ledger {
    parcels: u64,
    uncredited: usize,
}

impl Ledger {
    fn earns_credit(&mut self, cost: usize, step: usize) -> bool {
        self.uncredited += cost;
        self.uncredited >= step && std::mem::take(&mut self.uncredited) > 0
    }
}

pub(super) struct Pump<T> {
    pub comm: Comm,
    pub shares: Shares,
    pub outbox: Watched<Outbox<T>>,
    pub store: Mutex<Store<T>>,
}

/// A record whose loose data is still to come.
type Open<'r> = Option<(Header, &'r [u8])>;
type Ledgers = Mutex<FxHashMap<Rank, Ledger>>;

impl<T: Element> Pump<T> {
    pub async fn run(&self, owners: &[Rank], is_owner: bool) {
        let ledgers = Ledgers::default();
        let senders = (0..self.comm.size()).filter(|&rank| is_owner && rank != self.comm.rank());
        let ends = try_zip(self.send_all(owners), self.receive_last(senders, &ledgers));
        // A rank that owns nothing receives too, since that is how it hears of a failure.
        match or(self.receive_parcels(&ledgers), async { ends.await.map(drop) }).await {
            Ok(()) => self.outbox.update(|outbox| outbox.stage = Stage::Complete),
            Err(error) => self.fail(error),
        }
    }

    /// Ends the shuffle on every rank.
    fn fail(&self, error: Error) {
        // Every rank hears of these anyway.
        let known = matches!(error, Error::RankFailed { .. } | Error::Poisoned { .. } | Error::Closed);
        self.outbox.update(|outbox| outbox.error = Some(error.clone()));
        if !known {
            self.comm.abandon(format_args!("failed in a shuffle: {error}"));
        }
    }

    async fn send_all(&self, owners: &[Rank]) -> Result<()> {
        let (mut routes, rank) = (FxHashMap::<Rank, (Ledger, usize)>::default(), self.comm.rank());
        let mut spills = 0;
        // Whoever fills the queue or changes the stage wakes the task.
        while let Some(parcel) = poll_fn(|_| self.outbox.with(Outbox::next)).await {
            let cost = parcel.cost();
            if parcel.to == rank {
                let open = self.unpack(rank, &parcel.records)?;
                self.close(rank, open, parcel.loose, &mut spills).await?;
            } else {
                self.send(routes.entry(parcel.to).or_default(), parcel).await?;
            }
            self.outbox.update(|outbox| outbox.queued -= cost);
        }
        let mut batches = self.outbox.with(|outbox| std::mem::take(&mut outbox.batches));
        for &to in owners {
            let mut last = batches.remove(&to).unwrap_or_default();
            last.extend(routes.get(&to).map_or(0, |(ledger, _)| ledger.parcels).to_le_bytes());
            self.comm.send_vec(last, to, LAST).await?;
        }
        self.unpack(rank, &batches.remove(&rank).unwrap_or_default())?;
        // Or they would lie in the mailbox for good.
        for (&to, (_, due)) in &mut routes {
            self.await_credits(to, due, 0).await?;
        }
        self.outbox.update(|outbox| outbox.stage = Stage::Sent);
        Ok(())
    }

    /// `due` counts the credits that the receiver owes.
    async fn send(&self, (ledger, due): &mut (Ledger, usize), parcel: Parcel<T>) -> Result<()> {
        let (cost, Parcel { to, records, loose }) = (parcel.cost(), parcel);
        self.await_credits(to, due, 1).await?;
        self.comm.send_vec(records, to, PARCEL).await?;
        ledger.parcels += 1;
        *due += usize::from(ledger.earns_credit(cost, self.shares.step));
        if size_of_val(&*loose) > self.shares.step {
            self.await_credits(to, due, 0).await?;
        }
        if !loose.is_empty() {
            self.comm.send_vec(loose, to, LOOSE).await?;
        }
        Ok(())
    }

    async fn await_credits(&self, from: Rank, due: &mut usize, ahead: usize) -> Result<()> {
        while *due > ahead {
            self.comm.recv::<u8>(&mut [], from, CREDIT).await?;
            *due -= 1;
        }
        Ok(())
    }

    /// Ends only with an error.
    async fn receive_parcels(&self, ledgers: &Ledgers) -> Result<()> {
        let mut spills = 0;
        loop {
            let (records, status) = match self.comm.recv_vec::<u8>(ANY_SOURCE, PARCEL).await {
                Err(Error::NoSenders) => pending().await,
                parcel => parcel?,
            };
            let source = status.source.rank().unwrap_or_default();
            let open = self.unpack(source, &records)?;
            let cost = CHARGE + records.len() + open.and_then(|(header, _)| header.loose()).unwrap_or(0);
            let credit = lock(ledgers).entry(source).or_default().earns_credit(cost, self.shares.step);
            if credit {
                self.comm.send::<u8>(&[], source, CREDIT).await?;
            }
            let loose = if open.is_some() { self.comm.recv_vec(source, LOOSE).await?.0 } else { Vec::new() };
            self.close(source, open, loose, &mut spills).await?;
            lock(ledgers).entry(source).or_default().parcels += 1;
        }
    }

    /// Stores the record that `unpack` left open. If the count of `spills` has changed, it yields, so that the thread
    /// is not kept for many slow writes.
    async fn close(&self, source: Rank, open: Open<'_>, loose: Vec<T>, spills: &mut u64) -> Result<()> {
        if let Some((header, record)) = open {
            lock(&self.store).add(source, header, record, loose)?;
        }
        let before = std::mem::replace(spills, lock(&self.store).stats.spills);
        if before != *spills {
            yield_now().await;
        }
        Ok(())
    }

    async fn receive_last(&self, senders: impl Iterator<Item = Rank>, ledgers: &Ledgers) -> Result<()> {
        for source in senders {
            let (last, _) = self.comm.recv_vec::<u8>(source, LAST).await?;
            let (records, &parcels) = last.split_last_chunk().ok_or_else(|| self.damaged(source))?;
            let all_in = || lock(ledgers).get(&source).map_or(0, |it| it.parcels) == u64::from_le_bytes(parcels);
            // `receive_parcels` is polled just before, in the same task.
            poll_fn(|_| if all_in() { Poll::Ready(()) } else { Poll::Pending }).await;
            self.unpack(source, records)?;
        }
        Ok(())
    }

    /// Stores a parcel's records, but returns the last one instead if its data is loose.
    fn unpack<'r>(&self, source: Rank, mut records: &'r [u8]) -> Result<Open<'r>> {
        let mut store = lock(&self.store);
        while !records.is_empty() {
            let header = Header::read(&mut { records }).map_err(|_| self.damaged(source))?;
            let record = records.split_off(..header.len()).ok_or_else(|| self.damaged(source))?;
            if header.loose().is_some() {
                return Ok(Some((header, record)));
            }
            store.add(source, header, record, Vec::new())?;
        }
        Ok(None)
    }

    fn damaged(&self, source: Rank) -> Error {
        Error::transport(format_args!(
            "a shuffle's message from rank {source} to rank {} is cut short",
            self.comm.rank()
        ))
    }
}

impl<T> Outbox<T> {
    fn next(&mut self) -> Poll<Option<Parcel<T>>> {
        match self.queue.pop_front() {
            None if self.stage == Stage::Inserting => Poll::Pending,
            parcel => Poll::Ready(parcel),
        }
    }
}
