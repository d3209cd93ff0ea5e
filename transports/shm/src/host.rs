//! The launcher's side of a job: it makes the memory, hands it to the ranks, and reports their deaths.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rankwire_core::transport::Fate;
use rankwire_core::{Cause, Rank, Result};
use rustix::process::{Pid, getpid};

use crate::board::{self, Witness, killed};
use crate::link::{Address, Hello, Link, Listener, PROTOCOL, Stop, Watcher};
use crate::lock;
use crate::process::list_ancestors;
use crate::protocol::{Answer, Cores, LAUNCHER_VARIABLE, format_ticket};
use crate::segment::{Segment, allocate};

/// How long the launcher has to say how a process died, before its peers are told merely that it did.
const INQUEST: Duration = Duration::from_millis(100);

/// How a rank's part in its last world went wrong.
#[derive(Clone, Debug)]
pub struct Failure {
    /// What its peers were told.
    pub cause: Cause,
    /// When it failed, which may be well before its process ended.
    pub at: Instant,
    /// Its process ended while the rank was running.
    pub cut_short: bool,
}

/// Serves a job of one rank a process, from a thread of its own.
pub struct Host {
    pub(crate) address: Address,
    job: Arc<Mutex<Job>>,
    _watcher: Watcher,
}

struct Job {
    cores: Cores,
    /// Each rank's first world is number zero, and so on. Those that all have left are dropped.
    worlds: BTreeMap<usize, (OwnedFd, Arc<Segment>)>,
    members: Vec<Member>,
}

#[derive(Clone, Default)]
struct Member {
    /// How many worlds it has joined.
    joined: usize,
    /// The process that joined the last.
    pid: Option<Pid>,
    /// How the process that the launcher started ended.
    exit: Option<Fate>,
}

/// A rank's membership of one world.
#[derive(Clone, Copy)]
struct Membership {
    world: usize,
    rank: Rank,
}

impl Host {
    /// Reserves the memory for `size` ranks, and starts listening for them.
    pub fn new(size: usize, cores: Cores) -> Result<Host> {
        crate::footprint(size)?;
        let mut job = Job { cores, worlds: BTreeMap::new(), members: vec![Member::default(); size] };
        job.open_world(0)?;
        let (job, listener) = (Arc::new(Mutex::new(job)), Listener::new()?);
        let (address, served) = (listener.address, job.clone());
        let _watcher = Watcher::start("rankwire-host", move |stop| serve(&served, listener, &stop))?;
        Ok(Host { address, job, _watcher })
    }

    /// Makes the process that `command` starts the job's `rank`. If that is a wrapper, such as a shell script, the rank
    /// is the first process beneath it to call [`join`](crate::join).
    pub fn enrol(&self, rank: Rank, command: &mut Command) {
        command.env(LAUNCHER_VARIABLE, format_ticket(&self.address, rank));
    }

    /// Reports that the process started for `rank` has ended, and `how`. Its peers learn of it if they need to.
    pub fn ended(&self, rank: Rank, how: &str) -> Option<Failure> {
        let (mut job, fate) = (lock(&self.job), killed(how));
        job.worlds.values().for_each(|(_, segment)| segment.end([rank], Witness::Launcher(&fate)));
        job.members[rank].exit = Some(fate);
        let (_, segment) = job.worlds.get(&job.members[rank].joined.checked_sub(1)?)?;
        let Fate::Failed(cause) = segment.fate(rank) else { return None };
        let age = board::now().saturating_sub(segment.ended_at(rank));
        let at = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        Some(Failure { cause, at, cut_short: segment.was_cut_short(rank) })
    }
}

fn serve(job: &Mutex<Job>, listener: Listener, stop: &Stop) {
    let (size, mut listener) = (lock(job).members.len(), Some(listener));
    let (mut links, mut dying) = (Vec::<(Link, Membership)>::new(), Vec::<(Instant, Membership)>::new());
    while let Some(broken) =
        stop.wait(links.iter().map(|(link, _)| link), listener.as_ref(), dying.first().map(|(due, _)| *due))
    {
        let mut job = lock(job);
        for (_, membership) in broken.into_iter().rev().map(|index| links.swap_remove(index)) {
            job.segment(membership).inspect(|segment| segment.stamp(membership.rank));
            dying.push((Instant::now() + INQUEST, membership));
        }
        for (_, membership) in dying.extract_if(.., |(due, _)| *due <= Instant::now()) {
            job.bury(membership);
        }
        // If it cannot accept, closing the socket gives the callers an error.
        let Some(Ok(callers)) = listener.as_mut().map(|listener| listener.greet(size)) else {
            listener = None;
            continue;
        };
        for (link, hello) in callers {
            // A process that has died with no verdict yet must not keep its successor out.
            dying
                .extract_if(.., |(_, membership)| membership.rank == hello.index)
                .for_each(|(_, membership)| job.bury(membership));
            // A caller that cannot be answered has died, which is seen like any other death.
            match job.admit(&hello, link.pid) {
                Ok(membership) => {
                    let welcome = Answer::Welcome { size, cores: job.cores.clone() };
                    let _ = link.send(&welcome, job.worlds.get(&membership.world).map(|(file, _)| file));
                    links.push((link, membership));
                }
                Err(answer) => _ = link.send(&answer, None),
            }
        }
    }
}

impl Job {
    fn segment(&self, membership: Membership) -> Option<&Segment> {
        self.worlds.get(&membership.world).map(|(_, segment)| &**segment)
    }

    fn bury(&self, membership: Membership) {
        let fate = killed("its process ended");
        self.segment(membership).inspect(|segment| segment.end([membership.rank], Witness::Launcher(&fate)));
    }

    fn open_world(&mut self, number: usize) -> Result<()> {
        if !self.worlds.contains_key(&number) {
            let oldest = self.members.iter().filter(|member| member.exit.is_none()).map(|member| member.joined).min();
            self.worlds.retain(|&world, _| world + 1 >= oldest.unwrap_or(0));
            let file = allocate(self.members.len())?;
            let segment = Segment::map(&file, (0..self.members.len()).collect())?;
            for (rank, member) in self.members.iter().enumerate() {
                member.exit.iter().for_each(|fate| segment.end([rank], Witness::Launcher(fate)));
            }
            self.worlds.insert(number, (file, segment));
        }
        Ok(())
    }

    fn admit(&mut self, hello: &Hello, pid: Option<Pid>) -> Result<Membership, Answer> {
        let (rank, pid) = (hello.index, pid.ok_or(Answer::NotARank)?);
        if hello.protocol != PROTOCOL {
            return Err(Answer::Refused(format!(
                "rank {rank} speaks version {} of rankwire's protocol and its launcher version {PROTOCOL}; \
                 build both from one release",
                hello.protocol
            )));
        }
        let member = self.members.get(rank).ok_or_else(|| Answer::Refused(format!("the job has no rank {rank}")))?;
        let membership = Membership { world: member.joined, rank };
        if let Some(last) = member.pid {
            // The rank's next program is started by its wrapper. An orphan is no longer beneath the launcher.
            if pid != last
                && list_ancestors(pid.as_raw_pid()).find(|&above| above == last || above == getpid()) != Some(getpid())
            {
                return Err(Answer::NotARank);
            }
            if self
                .segment(Membership { world: membership.world - 1, rank })
                .is_some_and(|segment| !segment.has_ended(rank))
            {
                return Err(Answer::Refused(format!(
                    "rank {rank} is already in a world, in process {}: a launched rank is in one at a time. \
                     Let that one end first, or use World::threads for a world of this process alone",
                    last.as_raw_pid()
                )));
            }
        }
        if member.exit.is_some() {
            return Err(Answer::Refused(format!("the process that was started as rank {rank} has already ended")));
        }
        self.open_world(membership.world).map_err(|error| Answer::Refused(error.to_string()))?;
        self.members[rank] = Member { joined: membership.world + 1, pid: Some(pid), exit: None };
        Ok(membership)
    }
}
