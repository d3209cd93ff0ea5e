//! What came of a simulation.

use std::time::Duration;

use rankwire_core::life::{Ending, conclude};
use rankwire_core::{Error, Rank, Snapshot};

/// One run of a [`Simulation`](crate::Simulation).
#[derive(Debug)]
#[must_use = "a run that failed says so only in its report"]
pub struct Report<T> {
    /// The seed that replays it.
    pub seed: u64,
    /// How much virtual time it took.
    pub elapsed: Duration,
    /// How many frames went between ranks: messages, their further chunks, and flow control.
    pub messages: u64,
    /// The bytes in their payloads.
    pub bytes: u64,
    /// How many of the `messages` went between two hosts of the [topology](crate::Simulation::topology).
    pub inter_host_messages: u64,
    /// The bytes in their payloads.
    pub inter_host_bytes: u64,
    /// A hash of which rank ran when. If it differs between two runs of one seed, the program is not deterministic.
    pub schedule: u64,
    pub(crate) stopped: Option<Problem>,
    pub(crate) endings: Vec<(Rank, Ending<T>)>,
}

impl<T> Report<T> {
    /// What `World::run` would return: the results in rank order, or the first cause of a failure that no survivor
    /// acknowledged.
    pub fn results(self) -> Result<Vec<T>, Failure> {
        let results = self.stopped.map_or_else(|| conclude(self.endings).map_err(Problem::Error), Err);
        results.map_err(|problem| Failure { seed: self.seed, problem })
    }

    /// How each rank ended, in rank order, whether or not its failure was acknowledged. The run fails only by not ending.
    pub fn outcomes(mut self) -> Result<Vec<Result<T, Error>>, Failure> {
        self.stopped.map_or(Ok(()), |problem| Err(Failure { seed: self.seed, problem }))?;
        self.endings.sort_by_key(|(rank, _)| *rank);
        let outcomes = self.endings.into_iter().map(|(rank, ending)| match ending {
            Ending::Returned(result, _) => Ok(result),
            Ending::Failed(cause, error, _) => Err(error.unwrap_or(Error::RankFailed { rank, cause })),
        });
        Ok(outcomes.collect())
    }
}

/// A run that went wrong, and how to replay it.
#[derive(Clone, thiserror::Error)]
#[error("seed {seed}: {problem}")]
pub struct Failure {
    /// The seed to give to [`Simulation::run`](crate::Simulation::run).
    pub seed: u64,
    /// What went wrong.
    pub problem: Problem,
}

/// As it displays, so that `unwrap` in a test stays readable with thousands of ranks.
impl std::fmt::Debug for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        Error::other(failure)
    }
}

/// The ways in which a run goes wrong.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// A rank failed, or the simulation's settings make no sense.
    #[error(transparent)]
    Error(Error),
    /// Ranks are waiting, and no message or timer is left to wake them.
    #[error("deadlock\n{0}")]
    Deadlock(Snapshot),
    /// Ranks were still running at the [step limit](crate::Simulation::step_limit).
    #[error("the ranks were still running at the step limit\n{0}")]
    Endless(Snapshot),
}
