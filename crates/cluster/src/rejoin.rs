//! Lets a job that was started from a root address take back a process that has been started again.
//!
//! The survivors of a loss join at the root address once more, where the new process comes as if for a first start.
//! They then all [`connect`] anew. So every pair has its fastest route wherever the new process runs, and the old one,
//! which knows neither the new job id nor the new shared memory, reaches nobody.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::ops::Range;
use std::time::{Duration, Instant};

use rankwire_core::transport::Communicator;
use rankwire_core::{Error, Rank, Result};
use rankwire_network::Network;
use rankwire_tcp::Tcp;
use serde::{Deserialize, Serialize};

use crate::exchange::exchange;
use crate::root::ExitCheck;
use crate::{CpuResources, Ends, JobLayout, PeerError, Plan, Root, Token, connect};

/// How often a survivor checks whether it has seen the failure of the processes that are being replaced.
const FAILURE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Returns the ranks whose failure this process has dealt with, or why it takes no process back.
pub type FailureCheck<'a> = &'a (dyn Fn() -> Result<BTreeSet<Rank>> + Sync);

/// The arguments of [`Root::join`].
#[derive(Clone, Debug)]
pub struct RootSettings {
    /// This process's number.
    pub index: usize,
    /// The number of processes.
    pub process_count: usize,
    /// The host and port where process 0 listens.
    pub address: String,
    /// The job's secret.
    pub token: Token,
}

/// What a new process learns from the survivors. Each vector has an entry for every process.
#[derive(Clone, Serialize, Deserialize)]
struct History {
    ranks: Vec<Range<Rank>>,
    restart_counts: Vec<u32>,
    /// Those of the first start. All ranks need the same topology, and a survivor's cannot change.
    resources: Vec<CpuResources>,
}

/// What a survivor says when all have joined. A new process says nothing.
#[derive(Serialize, Deserialize)]
struct SurvivorState {
    total_restart_count: u64,
    lost_indices: Vec<usize>,
}

/// A process's means to connect its job again.
pub struct RootJob {
    settings: RootSettings,
    plan: Plan,
    history: History,
    /// It holds the port that the next connection may need.
    tcp_network: Option<Network<Tcp>>,
}

/// The outcome of [`RootJob::reconnect`].
pub enum Reconnection {
    /// The job has new processes.
    Connected {
        /// One for each rank of this process, in order.
        ends: Vec<Box<dyn Communicator>>,
        /// The ranks of the new processes.
        replaced_ranks: BTreeSet<Rank>,
    },
    /// The others have given up this process, which must end before it can be replaced.
    Excluded(Error),
}

impl RootJob {
    /// Starts a job, or takes the place of a lost process in one that is running.
    pub fn join(settings: RootSettings, plan: Plan, find_exit: ExitCheck<'_>) -> Result<(RootJob, Ends)> {
        let RootSettings { index, process_count, ref address, ref token } = settings;
        let mut root = Root::join_with_exit_check(index, process_count, address, token, plan.start_timeout, find_exit)?;
        let states = exchange(&mut root, Ok(None::<SurvivorState>))?;
        if let Some(excluded) = find_excluded(&states) {
            return Err(create_exclusion_error(excluded));
        }
        let mut history = None;
        if states.iter().any(Option::is_some) {
            let next = history.insert(exchange_history(&mut root, &states, None)?);
            let (rank_count, expected) = (plan.ranks, next.ranks[index].len());
            let problem = format_args!("it is {rank_count}, and was {expected} in the process that this one replaces");
            let outcome =
                if rank_count == expected { Ok(()) } else { Err(Error::config("ranks_per_process", problem)) };
            exchange(&mut root, outcome)?;
        }
        let mut ends = connect(&mut root, plan.clone())?;
        let history = match history {
            Some(history) => {
                ends.topology = JobLayout::new(&Vec::from_iter(&history.resources)).topology;
                history
            }
            None => History {
                ranks: std::mem::take(&mut ends.ranks),
                restart_counts: vec![0; process_count],
                resources: std::mem::take(&mut ends.resources),
            },
        };
        Ok((RootJob { settings, plan, history, tcp_network: ends.tcp_network.take() }, ends))
    }

    /// Whether this process has replaced another.
    pub fn is_successor(&self) -> bool {
        self.history.restart_counts[self.settings.index] > 0
    }

    /// How long the processes wait for each other.
    pub fn get_start_timeout(&self) -> Duration {
        self.plan.start_timeout
    }

    /// See [`Communicator::list_restart_counts`].
    pub fn list_restart_counts(&self) -> Vec<(Rank, u32)> {
        let restarted = self.history.ranks.iter().zip(&self.history.restart_counts).filter(|(_, count)| **count > 0);
        restarted.flat_map(|(ranks, &count)| ranks.clone().map(move |rank| (rank, count))).collect()
    }

    /// The indices of the processes whose ranks are all in `failed_ranks`.
    pub fn list_lost_processes(&self, failed_ranks: &BTreeSet<Rank>) -> Vec<usize> {
        let is_lost = |&index: &usize| self.history.ranks[index].clone().all(|rank| failed_ranks.contains(&rank));
        (0..self.settings.process_count).filter(is_lost).collect()
    }

    /// Waits, for about the start's timeout, until every lost process has been started again, and connects the job. The
    /// present connections are not disturbed, so the caller can try again after an error.
    pub fn reconnect(&mut self, list_failed_ranks: FailureCheck<'_>) -> Result<Reconnection> {
        let RootSettings { index, process_count, ref address, ref token } = self.settings;
        // The TCP transport may have the root's port. A service has all its links, and needs to accept no more.
        let take_listener = || self.tcp_network.as_ref()?.with_backend(Tcp::take_listener)?;
        let has_root_port = |port: u16| address.ends_with(&format!(":{port}")) && TcpListener::bind(address).is_err();
        let listener = (index == 0 && self.plan.port.is_some_and(has_root_port)).then(take_listener).flatten();
        let find_exit = || list_failed_ranks().err().map(|error| (index, error.to_string()));
        let timeout = self.plan.start_timeout;
        let mut root = Root::join_with_listener(index, process_count, address, token, timeout, &find_exit, listener)?;

        let total_restart_count = self.history.restart_counts.iter().copied().map(u64::from).sum();
        let create_state =
            |ranks| SurvivorState { total_restart_count, lost_indices: self.list_lost_processes(&ranks) };
        let states = exchange(&mut root, list_failed_ranks().map(create_state).map(Some))?;
        if let Some(excluded) = find_excluded(&states) {
            let error = create_exclusion_error(excluded);
            return if excluded == index { Ok(Reconnection::Excluded(error)) } else { Err(error) };
        }
        let history = exchange_history(&mut root, &states, Some(&self.history))?;
        let new_indices: Vec<_> = (0..process_count).filter(|&index| states[index].is_none()).collect();
        exchange(&mut root, self.wait_for_loss(&new_indices, list_failed_ranks))?;
        if self.plan.port.is_some() {
            drop(take_listener());
        }
        let Ends { ends, tcp_network, .. } = connect(&mut root, self.plan.clone())?;
        let replaced_ranks = new_indices.into_iter().flat_map(|index| history.ranks[index].clone()).collect();
        (self.history, self.tcp_network) = (history, tcp_network);
        Ok(Reconnection::Connected { ends, replaced_ranks })
    }

    /// Keeps a new process from displacing one that is running.
    fn wait_for_loss(&self, indices: &[usize], list_failed_ranks: FailureCheck<'_>) -> Result<()> {
        let (start, timeout) = (Instant::now(), self.plan.peer_timeout.min(self.plan.start_timeout / 2));
        loop {
            let lost_indices = self.list_lost_processes(&list_failed_ranks()?);
            let Some(index) = indices.iter().find(|index| !lost_indices.contains(index)) else { return Ok(()) };
            if start.elapsed() >= timeout {
                return Err(Error::transport(format_args!(
                    "two processes were given rank {index}, and the first is still running; each needs its own \
                     RANKWIRE_RANK"
                )));
            }
            std::thread::sleep(FAILURE_POLL_INTERVAL);
        }
    }
}

/// Returns the first survivor's history, with the new processes' restarts counted.
fn exchange_history(root: &mut Root, states: &[Option<SurvivorState>], own: Option<&History>) -> Result<History> {
    let is_sender = states.iter().position(Option::is_some) == Some(crate::Bootstrap::index(root));
    let entries = exchange(root, Ok(own.filter(|_| is_sender).cloned()))?;
    let mut history = entries.into_iter().flatten().next().ok_or_else(|| Error::transport("no survivor answered"))?;
    history.restart_counts.iter_mut().zip(states).for_each(|(count, state)| *count += u32::from(state.is_none()));
    Ok(history)
}

/// A survivor that cannot stay: the one that most others have given up, or else one that has missed a replacement.
fn find_excluded(states: &[Option<SurvivorState>]) -> Option<usize> {
    let survivors = || states.iter().enumerate().filter_map(|(index, state)| Some((index, state.as_ref()?)));
    let latest_count = survivors().map(|(_, state)| state.total_restart_count).max()?;
    let outdated = survivors().find(|(_, state)| state.total_restart_count < latest_count);
    let count_votes = |index| survivors().filter(|(_, state)| state.lost_indices.contains(&index)).count();
    let given_up = survivors().map(|(index, _)| (count_votes(index), index)).filter(|&(count, _)| count > 0).max();
    given_up.map(|(_, index)| index).or(outdated.map(|(index, _)| index))
}

fn create_exclusion_error(index: usize) -> Error {
    let message = format_args!("the service has given up process {index}, which must be started again to rejoin it");
    PeerError::create(index, message)
}

#[test]
fn the_excluded_survivor_is_the_one_that_most_have_lost_or_else_an_outdated_one() {
    let survivor =
        |total_restart_count, lost: &[usize]| Some(SurvivorState { total_restart_count, lost_indices: lost.to_vec() });
    assert_eq!(find_excluded(&[None, None]), None);
    assert_eq!(find_excluded(&[survivor(3, &[1]), None, survivor(3, &[1])]), None);
    assert_eq!(find_excluded(&[survivor(3, &[1, 2]), survivor(3, &[0]), survivor(3, &[0])]), Some(0));
    assert_eq!(find_excluded(&[survivor(3, &[2]), survivor(2, &[2]), None]), Some(1));
    assert_eq!(find_excluded(&[survivor(2, &[2]), survivor(2, &[2]), survivor(3, &[0, 1])]), Some(2));
}
