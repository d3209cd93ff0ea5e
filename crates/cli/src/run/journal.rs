//! Reads what the job's processes say of their ranks: why they failed, and whose failures they recovered from.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::{Instant, SystemTime};

use rankwire::{Cause, CauseKind, Rank};
use rankwire_runtime::journal::{Entry, LABEL, VARIABLE, find_first_cause};
use rankwire_shm::Failure;
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};

pub struct Journal {
    file: File,
    /// The offset of the first entry that has not been read.
    read_offset: u64,
    processes: Vec<Process>,
    /// The process of each rank that has begun to run.
    rank_processes: HashMap<Rank, usize>,
    /// For each failed rank, the latest world in which a rank acknowledged that and then returned its result.
    acknowledged: HashMap<Rank, usize>,
}

/// What is known of a process in its latest world.
#[derive(Default)]
struct Process {
    /// How many worlds it has begun.
    worlds: usize,
    ranks: Vec<Rank>,
    running: usize,
    /// In the order that they happened.
    failures: Vec<RankFailure>,
    /// Why it failed, according to a peer that failed because of it.
    observed_cause: Option<Cause>,
}

struct RankFailure {
    /// `None` if the process failed to join a world.
    rank: Option<Rank>,
    failure: Failure,
    trigger: Option<Culprit>,
}

/// What a failure is a consequence of.
#[derive(Clone, Copy)]
enum Culprit {
    Rank(Rank),
    Process(usize),
}

impl Process {
    fn add_failure(&mut self, rank: Option<Rank>, cause: Cause, at: SystemTime, trigger: Option<Culprit>) {
        let at = at.elapsed().ok().and_then(|age| Instant::now().checked_sub(age)).unwrap_or_else(Instant::now);
        self.failures.push(RankFailure { rank, failure: Failure { cause, at, cut_short: false }, trigger });
    }

    /// The failure that is not a consequence of another in this process.
    fn find_first_failure(&self) -> Option<&RankFailure> {
        self.failures.get(find_first_cause(0, |index| {
            let Culprit::Rank(rank) = self.failures.get(index)?.trigger? else { return None };
            self.failures.iter().position(|failure| failure.rank == Some(rank))
        }))
    }
}

impl Journal {
    pub fn new(size: usize) -> std::io::Result<Journal> {
        let file = memfd_create(LABEL, MemfdFlags::CLOEXEC)?.into();
        fcntl_setfl(&file, OFlags::APPEND)?;
        let processes = (0..size).map(|rank| Process { ranks: vec![rank], ..Process::default() }).collect();
        Ok(Journal { file, read_offset: 0, processes, rank_processes: HashMap::new(), acknowledged: HashMap::new() })
    }

    pub fn enrol(&self, process: usize, command: &mut Command) {
        command.env(VARIABLE, format!("{process}:/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()));
    }

    /// Tells the processes that are joining a world at `root` that `process` never will. If that fails, they time out.
    pub fn record_exit(&mut self, process: usize, root: String, how: String) {
        let _ = postcard::to_vec(&(process, Entry::Exited { root, how })).map(|bytes| self.file.write_all(&bytes));
    }

    /// Takes in what has been written since the last call.
    pub fn catch_up(&mut self) {
        let mut bytes = Vec::new();
        let _ = self.file.seek(SeekFrom::Start(self.read_offset)).and_then(|_| self.file.read_to_end(&mut bytes));
        let mut unread = &bytes[..];
        while let Ok(((number, entry), rest)) = postcard::take_from_bytes(unread) {
            unread = rest;
            self.apply_entry(number, entry);
        }
        self.read_offset += (bytes.len() - unread.len()) as u64;
    }

    fn apply_entry(&mut self, number: usize, entry: Entry) {
        let Some(process) = self.processes.get_mut(number) else { return };
        match entry {
            Entry::Began(ranks) => {
                self.rank_processes.extend(ranks.iter().map(|&rank| (rank, number)));
                *process = Process { worlds: process.worlds + 1, running: ranks.len(), ranks, ..Process::default() }
            }
            Entry::Returned { acknowledged } => {
                process.running = process.running.saturating_sub(1);
                for rank in acknowledged {
                    let world = self.acknowledged.entry(rank).or_default();
                    *world = process.worlds.max(*world);
                }
            }
            Entry::Failed { rank, cause, at, trigger } => {
                process.running = process.running.saturating_sub(1);
                process.add_failure(Some(rank), cause, at, trigger.as_ref().map(|it| Culprit::Rank(it.rank)));
                if let Some(trigger) = trigger
                    && let Some(culprit) = self.find_process(Culprit::Rank(trigger.rank))
                {
                    let observed_cause = &mut self.processes[culprit].observed_cause;
                    *observed_cause = observed_cause.take().or(trigger.cause);
                }
            }
            Entry::StartFailed { cause, at, trigger_process } => {
                process.add_failure(None, cause, at, Some(Culprit::Process(trigger_process)));
            }
            Entry::Exited { .. } => {}
        }
    }

    fn find_process(&self, culprit: Culprit) -> Option<usize> {
        let process = match culprit {
            // A rank that never began is taken to be its process's only one.
            Culprit::Rank(rank) => self.rank_processes.get(&rank).copied().unwrap_or(rank),
            Culprit::Process(process) => process,
        };
        (process < self.processes.len()).then_some(process)
    }

    /// The failure that the process has recorded, if any.
    pub fn get_failure(&self, process: usize) -> Option<&Failure> {
        self.processes[process].find_first_failure().map(|first| &first.failure)
    }

    /// Why the rank of a process that has ended failed, if it did.
    pub fn get_final_failure(&self, process: usize, how: &str) -> Option<Failure> {
        let killed = || Failure { cause: Cause::new(CauseKind::Killed, how), at: Instant::now(), cut_short: true };
        self.get_failure(process).cloned().or_else(|| (self.processes[process].running > 0).then(killed))
    }

    /// Why the process's rank failed, according to itself or else to a peer.
    pub fn get_cause(&self, process: usize) -> Option<&Cause> {
        self.get_failure(process).map(|failure| &failure.cause).or(self.processes[process].observed_cause.as_ref())
    }

    /// The process that this one failed because of.
    pub fn get_trigger(&self, process: usize) -> Option<usize> {
        self.find_process(self.processes[process].find_first_failure()?.trigger?)
    }

    /// Whether a survivor went on without each rank of the process, in its last world or a later one.
    pub fn is_recovered_from(&self, process: usize) -> bool {
        let Process { worlds, ranks, .. } = &self.processes[process];
        ranks.iter().all(|rank| self.acknowledged.get(rank).is_some_and(|world| world >= worlds))
    }
}
