//! The job's failed processes: which one is the first cause, what to report, and the job's status.

use std::collections::HashSet;
use std::time::Instant;

use rankwire::{Cause, CauseKind};
use rankwire_runtime::journal::find_first_cause;

use super::journal::Journal;
use super::output::Output;
use super::ranks::Exit;

/// The most failures that are reported one by one.
const REPORT_LIMIT: usize = 16;

pub struct FailedProcess {
    pub rank: usize,
    pub exit: Exit,
    pub cause: Option<Cause>,
    pub at: Instant,
    /// The launcher had begun to stop the job.
    pub stopped: bool,
}

impl FailedProcess {
    fn describe(&self) -> String {
        let FailedProcess { rank, exit, .. } = *self;
        match (&self.cause, exit) {
            (Some(cause), _) if cause.kind != CauseKind::Killed => format!("rank {rank} {cause} ({exit})"),
            (_, Exit::Signal(_)) => format!("rank {rank} was killed by {exit}"),
            (_, Exit::Status(0)) => format!("rank {rank} exited while it was still running ({exit})"),
            (_, Exit::Status(_)) => format!("rank {rank} failed with {exit}"),
        }
    }
}

#[derive(Default)]
pub struct Failures {
    /// In the order of their times.
    processes: Vec<FailedProcess>,
    reported: HashSet<usize>,
}

impl Failures {
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn add(&mut self, process: FailedProcess) {
        self.processes.insert(self.processes.partition_point(|other| other.at <= process.at), process);
    }

    /// Reports the first cause, and the later kills that are not the launcher's doing. While the first cause may be one
    /// of the `awaited` processes, it reports nothing.
    pub fn report(&mut self, journal: &Journal, awaited: &[usize], output: &mut Output) {
        let Some(first) = self.find_first(journal, awaited, |_| true).filter(|it| !awaited.contains(it)) else {
            return;
        };
        self.report_once(first, journal, output);
        let kills = self.processes.iter().filter(|it| !it.stopped && matches!(it.exit, Exit::Signal(_)));
        for rank in kills.map(|process| process.rank).collect::<Vec<_>>() {
            if self.reported.len() < REPORT_LIMIT {
                self.report_once(rank, journal, output);
            }
        }
    }

    /// The job's status, once all its processes have ended. With `keep_going`, failures that the survivors recovered
    /// from do not count.
    pub fn conclude(&mut self, journal: &Journal, keep_going: bool, output: &mut Output) -> u8 {
        self.report(journal, &[], output);
        let stopped: HashSet<_> = self.processes.iter().filter(|it| it.stopped).map(|it| it.rank).collect();
        let counts = |rank| !keep_going || stopped.contains(&rank) || !journal.is_recovered_from(rank);
        let Some(first) = self.find_first(journal, &[], counts) else {
            if !self.is_empty() {
                output.note(format_args!("the other ranks recovered"));
            }
            return 0;
        };
        self.report_once(first, journal, output);
        // The first cause has no status of its own if it exited with 0 or had to be stopped.
        let candidates = self.processes.iter().filter(|process| counts(process.rank));
        candidates.min_by_key(|it| (it.stopped, it.rank != first)).map_or(1, |process| process.exit.code().max(1))
    }

    fn get_unstopped(&self, rank: usize) -> Option<&FailedProcess> {
        self.processes.iter().find(|process| process.rank == rank && !process.stopped)
    }

    /// The first cause among the processes that `counts` accepts. Times alone do not give it: a death is noticed late,
    /// and a rank that fails inside a collective poisons that before it records its failure.
    fn find_first(&self, journal: &Journal, awaited: &[usize], counts: impl Fn(usize) -> bool) -> Option<usize> {
        let exited = self.processes.iter().filter(|it| counts(it.rank)).map(|it| (it.at, it.rank)).next()?;
        let running = awaited.iter().filter_map(|&rank| Some((journal.get_failure(rank)?.at, rank)));
        let (_, earliest) = running.fold(exited, Ord::min);
        let may_have_failed =
            |rank| awaited.contains(&rank) || self.get_unstopped(rank).is_some() || journal.get_cause(rank).is_some();
        Some(find_first_cause(earliest, |rank| {
            journal.get_trigger(rank).filter(|&it| counts(it) && may_have_failed(it))
        }))
    }

    fn report_once(&mut self, rank: usize, journal: &Journal, output: &mut Output) {
        let process = self.processes.iter().find(|process| process.rank == rank);
        let description = match (process, journal.get_cause(rank)) {
            (Some(FailedProcess { stopped: true, .. }) | None, Some(cause)) => Some(format!("rank {rank} {cause}")),
            _ => process.map(FailedProcess::describe),
        };
        if let Some(description) = description.filter(|_| self.reported.insert(rank)) {
            output.note(format_args!("{description}"));
        }
    }
}
