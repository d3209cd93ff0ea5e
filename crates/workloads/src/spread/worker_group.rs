//! Everything that a job's ranks say to each other.

use std::iter::once;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use futures::FutureExt;
use rankwire_bloom::Hits;
use rankwire_collectives::{Collectives, Max, Min};
use rankwire_core::{Comm, Group, Rank, Tag, stable_hash};
use rankwire_runtime::World;

use crate::Error;
use crate::engine::Work;
use crate::union::or_words;

/// The rank that opens the files and has the result.
const ROOT: Rank = 0;

/// A request is the detail wanted and the ends of a batch's spans, and then its letters. Its answer is the hits and k-mers of each span.
const ENDS: i32 = 0;
const LETTERS: i32 = 1;
const ANSWER: i32 = 2;

/// Jobs that have had their root in this process, which gives each job's communicator a name of its own.
static JOBS: AtomicU64 = AtomicU64::new(0);

/// One rank's view of the ranks that run a job. A *leader* is the lowest rank of its process.
pub(crate) struct WorkerGroup {
    /// Private to the job, so that its messages never meet the program's.
    comm: Comm,
    /// Each rank's leader.
    leaders: Vec<Rank>,
}

impl WorkerGroup {
    /// Finds out which ranks share a process: those that pass the same `leader`.
    pub(crate) async fn form(comm: &Comm, leader: &AtomicUsize) -> Result<Self, Error> {
        leader.fetch_min(comm.rank(), Ordering::SeqCst);
        // No rank has the result of this before all have passed the line above.
        let job = if comm.rank() == ROOT { JOBS.fetch_add(1, Ordering::Relaxed) } else { 0 };
        let job = comm.allreduce(vec![job], Max).await?[0];
        let comm = comm.derive(comm.group().clone(), stable_hash(&[u64::from_le_bytes(*b"bloomjob"), job]), false)?;
        let mut leaders = vec![0; comm.size()];
        leaders[comm.rank()] = leader.load(Ordering::SeqCst) as u32;
        let leaders = comm.allreduce(leaders, Max).await?.into_iter().map(|rank| rank as Rank).collect();
        Ok(Self { comm, leaders })
    }

    pub(crate) fn size(&self) -> usize {
        self.comm.size()
    }

    pub(crate) fn is_root(&self) -> bool {
        self.comm.rank() == ROOT
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.leaders[self.comm.rank()] == self.comm.rank()
    }

    /// This process's index among the job's processes on its machine.
    pub(crate) fn machine_process_index(&self) -> usize {
        let endpoint = self.comm.endpoint();
        endpoint.settings().topology.get_process_index_on_host(endpoint.world().rank())
    }

    /// The ranks in this process.
    pub(crate) fn count_local_ranks(&self) -> usize {
        let leader = self.leaders[self.comm.rank()];
        self.leaders.iter().filter(|&&other| other == leader).count()
    }

    pub(crate) fn spans_processes(&self) -> bool {
        self.leaders.iter().any(|&leader| leader != ROOT)
    }

    /// Waits for all ranks, and succeeds only if each has. A rank that failed keeps its own error.
    pub(crate) async fn agree<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        let cause = outcome.as_ref().err().map(Error::to_string);
        let verdict = self.first_failure(cause).await;
        outcome.and_then(|value| verdict.map(|()| value))
    }

    /// Waits for all ranks, and returns whether `is_true` holds on any.
    pub(crate) async fn is_true_on_any_rank(&self, is_true: bool) -> Result<bool, Error> {
        Ok(self.comm.allreduce(vec![u8::from(is_true)], Max).await?[0] != 0)
    }

    async fn first_failure(&self, cause: Option<String>) -> Result<(), Error> {
        let ours = if cause.is_some() { self.comm.rank() as u64 } else { u64::MAX };
        let rank = match self.comm.allreduce(vec![ours], Min).await?[0] {
            u64::MAX => return Ok(()),
            rank => rank as Rank,
        };
        // Every process learns the cause, since a launcher may end the others as soon as one has exited.
        let mut cause = cause.unwrap_or_default().into_bytes();
        let mut len = [cause.len() as u64];
        self.comm.broadcast(&mut len, rank).await?;
        cause.resize(len[0] as usize, 0);
        self.comm.broadcast(&mut cause, rank).await?;
        Err(Error::Stopped { rank, cause: String::from_utf8_lossy(&cause).into_owned() })
    }

    /// The root's `value`.
    pub(crate) async fn share(&self, value: u32) -> Result<u32, Error> {
        let mut value = [value];
        self.comm.broadcast(&mut value, ROOT).await?;
        Ok(value[0])
    }

    /// ORs the processes' filters. Only the leaders call this.
    pub(crate) async fn unite(&self, words: &mut [u64]) -> Result<(), Error> {
        if self.spans_processes() {
            let leaders = self.ranks(|rank, leader| rank == leader).map(|rank| self.comm.group().world_rank(rank));
            let leaders = Group::new(leaders.collect::<Result<Vec<_>, _>>()?)?;
            or_words(&self.comm.derive(leaders, 0, false)?, words).await?;
        }
        Ok(())
    }

    fn ranks(&self, wanted: fn(Rank, Rank) -> bool) -> impl Iterator<Item = Rank> + Clone {
        (0..self.size()).filter(move |&rank| wanted(rank, self.leaders[rank]))
    }

    /// Each guest, and the home rank that feeds it.
    fn guests_and_hosts(&self) -> impl Iterator<Item = (Rank, Rank)> {
        self.ranks(|_, leader| leader != ROOT).zip(self.ranks(|_, leader| leader == ROOT).cycle())
    }

    /// The guests that this rank feeds.
    pub(super) fn guests(&self) -> impl Iterator<Item = Rank> {
        self.guests_and_hosts().filter(|&(_, host)| host == self.comm.rank()).map(|(guest, _)| guest)
    }

    /// The rank that feeds this one, if this is a guest.
    pub(super) fn host(&self) -> Option<Rank> {
        self.guests_and_hosts().find(|&(guest, _)| guest == self.comm.rank()).map(|(_, host)| host)
    }

    pub(super) fn lane(&self, peer: Rank, number: usize) -> Lane<'_> {
        Lane { comm: &self.comm, peer, number: number as i32 }
    }
}

/// [`Work`] that has come from a host.
pub(super) struct Request {
    letters: Vec<u8>,
    spans: Vec<Range<usize>>,
    verdicts_suffice: bool,
}

impl Request {
    pub(super) fn work(&self) -> Work<'_> {
        Work { letters: &self.letters, spans: &self.spans, verdicts_suffice: self.verdicts_suffice }
    }
}

/// Carries one batch at a time between a host and a guest.
pub(super) struct Lane<'a> {
    comm: &'a Comm,
    peer: Rank,
    number: i32,
}

impl Lane<'_> {
    fn tag(&self, stage: i32) -> Tag {
        Tag::new(self.number, stage)
    }

    /// Has the guest apply its filter to a batch. Returns `false` if it could not.
    pub(super) async fn request(&self, work: Work<'_>, hits: &mut Vec<Hits>) -> Result<bool, Error> {
        hits.clear();
        if work.spans.is_empty() {
            return Ok(true);
        }
        let ends: Vec<_> =
            once(work.verdicts_suffice.into()).chain(work.spans.iter().map(|span| span.end as u64)).collect();
        self.comm.send(&ends, self.peer, self.tag(ENDS)).await?;
        self.comm.send(work.letters, self.peer, self.tag(LETTERS)).await?;
        let (counts, _) = self.comm.recv_vec::<u64>(self.peer, self.tag(ANSWER)).await?;
        hits.extend(counts.as_chunks().0.iter().map(|&[hits, kmers]| Hits { hits, kmers }));
        Ok(!hits.is_empty())
    }

    /// Tells the guest that no more will come.
    pub(super) async fn dismiss(&self) -> Result<(), Error> {
        Ok(self.comm.send::<u64>(&[], self.peer, self.tag(ENDS)).await?)
    }

    /// The host's next batch, or `None` once dismissed.
    pub(super) async fn next_request(&self) -> Result<Option<Request>, Error> {
        let (ends, _) = self.comm.recv_vec::<u64>(self.peer, self.tag(ENDS)).await?;
        let [verdicts_suffice, ends @ ..] = &ends[..] else { return Ok(None) };
        let (letters, _) = self.comm.recv_vec(self.peer, self.tag(LETTERS)).await?;
        let mut start = 0;
        let spans = ends.iter().map(|&end| std::mem::replace(&mut start, end as usize)..end as usize);
        Ok(Some(Request { letters, spans: spans.collect(), verdicts_suffice: *verdicts_suffice != 0 }))
    }

    /// Answers a request. No hits at all say that this guest has failed.
    pub(super) async fn answer(&self, hits: &[Hits]) -> Result<(), Error> {
        let counts: Vec<_> = hits.iter().flat_map(|hits| [hits.hits, hits.kmers]).collect();
        Ok(self.comm.send(&counts, self.peer, self.tag(ANSWER)).await?)
    }
}

/// Runs each rank's part of a job. Returns the root's result if it is here, or else an error that is not an echo.
pub(crate) fn run_to_end<T, F>(
    world: World,
    part: impl Fn(Comm) -> F + Send + Sync + 'static,
) -> Result<Option<T>, Error>
where
    T: Send + 'static,
    F: Future<Output = Result<Option<T>, Error>> + Send + 'static,
{
    let outcomes = world.run(move |comm| part(comm).map(Ok))?;
    let importance = |outcome: &Result<Option<T>, Error>| match outcome {
        Ok(None) => 0,
        Ok(Some(_)) => 1,
        Err(Error::Ranks(_)) => 2,
        Err(Error::Stopped { .. }) => 3,
        Err(_) => 4,
    };
    outcomes.into_iter().rev().max_by_key(importance).unwrap_or(Ok(None))
}
