//! Sets up shared memory between processes that no launcher of ours started.
//!
//! Each process links to every other of its machine, so that any of them may die or finish first. The first makes the
//! segment and hands it to the rest.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rankwire_core::transport::Barrier;
use rankwire_core::{Error, Rank, Result};
use serde::{Deserialize, Serialize};

use crate::link::{Address, Link, Listener, PROTOCOL};
use crate::port::{self, Placement, Port};
use crate::segment::{Segment, allocate};

/// One process's part in setting up shared memory, given some way to exchange a few bytes with the others.
///
/// ```
/// # use std::time::Duration;
/// use rankwire_shm::{Process, Rendezvous};
///
/// let rendezvous = Rendezvous::new()?;
/// // Every process of the job sends its card and its ranks to all the others. Here there is only one.
/// let processes = [Process { card: rendezvous.card(), ranks: vec![0, 1] }];
/// let ports = rendezvous.connect(&processes, Duration::from_secs(30))?;
/// assert!(ports.len() == 2 && ports[0].reaches(1));
/// # Ok::<(), rankwire_core::Error>(())
/// ```
pub struct Rendezvous {
    listener: Listener,
    card: PeerAddress,
}

/// One process of a job.
#[derive(Clone, Debug)]
pub struct Process {
    /// What its [`Rendezvous::card`] returned.
    pub card: Vec<u8>,
    /// The world ranks that it holds: at least one.
    pub ranks: Vec<Rank>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct PeerAddress {
    /// Processes can share memory if these are equal.
    machine: Machine,
    address: Address,
    process_id: u32,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Machine {
    protocol: u32,
    boot: String,
    /// The network namespace, which abstract sockets belong to, and the one that gives process ids their meaning.
    namespaces: [u64; 2],
    user: u32,
}

impl Rendezvous {
    /// Starts listening for the other processes.
    pub fn new() -> Result<Rendezvous> {
        let start = || {
            let namespace = |name| std::fs::metadata(format!("/proc/self/ns/{name}")).map(|file| file.ino());
            let machine = Machine {
                protocol: PROTOCOL,
                boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
                namespaces: [namespace("net")?, namespace("pid")?],
                user: rustix::process::geteuid().as_raw(),
            };
            Barrier::Processes.enable();
            let listener = Listener::new()?;
            Ok(Rendezvous {
                card: PeerAddress { machine, address: listener.address, process_id: std::process::id() },
                listener,
            })
        };
        start().map_err(|error: std::io::Error| Error::transport(format_args!("cannot offer shared memory: {error}")))
    }

    /// What the other processes need in order to find this one: about 100 bytes, which include a secret.
    pub fn card(&self) -> Vec<u8> {
        postcard::to_vec(&self.card).unwrap_or_default()
    }

    /// Whether the process with this card will share memory with this one: it has the same machine, user, and network
    /// and process namespaces.
    pub fn is_near(&self, card: &[u8]) -> bool {
        self.near(card).is_some()
    }

    fn near(&self, card: &[u8]) -> Option<PeerAddress> {
        postcard::from_bytes(card).ok().filter(|card: &PeerAddress| card.machine == self.card.machine)
    }

    /// Connects to those of `processes` that are near, which must all make this call with the same list. It holds every
    /// process of the job, this one included, and between them the ranks from zero up.
    ///
    /// Returns a port for each of this process's ranks, in the order listed. They [reach](Port::reaches) the ranks of
    /// the near processes and each other, and report the ends of those alone.
    pub fn connect(mut self, processes: &[Process], timeout: Duration) -> Result<Vec<Port>> {
        let mut world: Vec<_> = processes.iter().flat_map(|process| process.ranks.iter().copied()).collect();
        world.sort_unstable();
        if !world.iter().copied().eq(0..world.len()) || processes.iter().any(|process| process.ranks.is_empty()) {
            return Err(Error::invalid("each process must hold a rank, and each rank be in exactly one process"));
        }
        let (mut near, mut ranks, mut homes) = (Vec::new(), Vec::new(), Vec::new());
        for (card, process) in processes.iter().filter_map(|process| Some((self.near(&process.card)?, process))) {
            let first = ranks.len();
            ranks.extend(&process.ranks);
            homes.resize(ranks.len(), first);
            near.push((card, first..ranks.len()));
        }
        let own = near.iter().position(|(card, _)| *card == self.card);
        let own = own.ok_or_else(|| Error::invalid("this process's card is not among those of the job"))?;
        let lost = |index: usize, error: std::io::Error| {
            let rank = ranks[near[index].1.start];
            Error::transport(format_args!("cannot share memory with the process of rank {rank}: {error}"))
        };

        let deadline = Instant::now().checked_add(timeout);
        let mut file = if own == 0 { Some(allocate(ranks.len())?) } else { None };
        // All are called even if one has died, since the others wait for this process for as long as it runs.
        let calls: Vec<_> = near[..own].iter().map(|(card, _)| Link::call(&card.address, own)).collect();
        let mut links: Vec<Option<Link>> = near.iter().map(|_| None).collect();
        for (index, call) in calls.into_iter().enumerate() {
            links[index] = Some(call.map_err(|error| lost(index, error))?);
        }
        while let Some(missing) = (own + 1..near.len()).find(|&index| links[index].is_none()) {
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Err(lost(missing, std::io::ErrorKind::TimedOut.into()));
            }
            let process_id = near[missing].0.process_id;
            self.listener.wait_for_caller(process_id, deadline).map_err(|error| lost(missing, error))?;
            for (link, hello) in self.listener.greet(near.len()).map_err(|error| lost(missing, error))? {
                if let Some(free @ None) = links.get_mut(hello.index).filter(|_| hello.index > own) {
                    file.iter()
                        .try_for_each(|file| link.send(&0u8, Some(file)))
                        .map_err(|error| lost(hello.index, error))?;
                    *free = Some(link);
                }
            }
        }
        if let Some(first) = &links[0] {
            file = first.receive::<u8>(deadline).map_err(|error| lost(0, error))?.1;
        }
        let file = file.ok_or_else(|| lost(0, std::io::Error::other("this process has too many open files")))?;

        let links = links
            .into_iter()
            .zip(&near)
            .filter_map(|(link, (_, local_ranks))| Some((link?, local_ranks.clone().collect())));
        let crowded = std::thread::available_parallelism().is_ok_and(|cores| cores.get() < near[own].1.len());
        let placement = Placement { size: world.len(), ours: near[own].1.clone(), ranks, crowded };
        port::open(Segment::map(&file, homes.into())?, placement, links.collect())
    }
}
