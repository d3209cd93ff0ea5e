//! What the processes of `rankwire run` tell it about their ranks, whatever their transport.
//!
//! The launcher holds one nameless file, to which each process appends. A rank's end is written before its peers hear
//! of it. A process that cannot reach the file writes nothing, and is judged by its exit status alone.

use std::fs::File;
use std::io::Write;
use std::time::SystemTime;

use rankwire_cluster::PeerError;
pub use rankwire_core::life::find_first_cause;
use rankwire_core::life::{Ending, Trigger};
use rankwire_core::{Cause, CauseKind, Comm, Rank};
use serde::{Deserialize, Serialize};

/// Holds the process's number and the file's path under `/proc`, with a colon between them.
pub const VARIABLE: &str = "RANKWIRE_JOURNAL";
/// The label of the file. Its number changes with the form of [`Entry`], so other versions leave it alone.
pub const LABEL: &str = "rankwire-journal-2";

/// An entry of the file is a process's number and one of these, in postcard.
#[derive(Debug, Serialize, Deserialize)]
pub enum Entry {
    /// These ranks of the job's next world have begun to run.
    Began(Vec<Rank>),
    /// A rank has returned its result.
    Returned {
        /// The failed ranks that it went on without.
        acknowledged: Vec<Rank>,
    },
    /// A rank has failed.
    Failed {
        /// Its world rank.
        rank: Rank,
        /// What its peers are told.
        cause: Cause,
        /// When.
        at: SystemTime,
        /// The rank that it failed because of.
        trigger: Option<Trigger>,
    },
    /// The process could not join a world because of another process.
    StartFailed {
        /// The error.
        cause: Cause,
        /// When.
        at: SystemTime,
        /// The number of the other process.
        trigger_process: usize,
    },
    /// The process has exited, so no further world can start. The launcher writes this.
    Exited {
        /// The job's root address. A job that one of its ranks starts inherits the journal, but has another.
        root: String,
        /// A description of its exit status.
        how: String,
    },
}

/// One process's way to write to the file.
pub(crate) struct Journal {
    process: usize,
    path: String,
    file: File,
}

impl Journal {
    pub fn open() -> Option<Journal> {
        let variable = std::env::var(VARIABLE).ok()?;
        let (process, path) = variable.split_once(':')?;
        // If the launcher is gone, its process id may be another program's by now.
        std::fs::read_link(path).ok()?.to_str()?.strip_prefix("/memfd:")?.strip_prefix(LABEL)?.strip_prefix(' ')?;
        let file = File::options().append(true).open(path).ok()?;
        Some(Journal { process: process.parse().ok()?, path: path.into(), file })
    }

    pub fn began(&self, ranks: Vec<Rank>) {
        self.write(&Entry::Began(ranks));
    }

    /// `world` is the rank's communicator.
    pub fn ended<T>(&self, world: &Comm, ending: &Ending<T>) {
        self.write(&match ending {
            Ending::Returned(_, acknowledged) => Entry::Returned { acknowledged: acknowledged.clone() },
            Ending::Failed(cause, _, trigger) => Entry::Failed {
                rank: world.rank(),
                cause: cause.clone(),
                at: SystemTime::now(),
                trigger: trigger.clone(),
            },
        });
    }

    pub fn record_start_failure(&self, error: &PeerError) {
        let cause = Cause::new(CauseKind::Errored, error);
        self.write(&Entry::StartFailed { cause, at: SystemTime::now(), trigger_process: error.process });
    }

    /// The first process to have exited in the job at `job_root`, and how it did.
    pub fn find_exit(&self, job_root: &str) -> Option<(usize, String)> {
        let mut bytes = &std::fs::read(&self.path).ok()?[..];
        loop {
            match postcard::take_from_bytes(bytes).ok()? {
                ((process, Entry::Exited { root, how }), _) if root == job_root => return Some((process, how)),
                (_, rest) => bytes = rest,
            }
        }
    }

    /// One write for each entry, so that those of different processes do not mix.
    fn write(&self, entry: &Entry) {
        let _ = postcard::to_vec(&(self.process, entry)).map(|bytes| (&self.file).write_all(&bytes));
    }
}
