//! The rank's side of starting under a launcher.

use rankwire_core::transport::Barrier;
use rankwire_core::{Error, Rank, Result};

use crate::link::{Address, Link};
use crate::port::{self, Placement, Port};
use crate::protocol::{Answer, Cores, LAUNCHER_VARIABLE, parse_ticket};
use crate::segment::Segment;

/// What the launcher says that this process is.
pub enum Joined {
    /// One of its ranks.
    Rank(Box<Port>, Cores),
    /// A process that one of its ranks started, which is no part of the job.
    Child,
}

/// Joins the job of the [`Host`](crate::Host) that started this process. Returns `None` if none did.
///
/// A rank may join again once its port is closed: every rank's second port is in a second world, and so on.
pub fn join() -> Result<Option<Joined>> {
    let Some(ticket) = std::env::var_os(LAUNCHER_VARIABLE).filter(|ticket| !ticket.is_empty()) else { return Ok(None) };
    let (address, rank) = ticket
        .to_str()
        .and_then(parse_ticket)
        .ok_or_else(|| Error::config(LAUNCHER_VARIABLE, "only `rankwire run` sets it; unset it to run alone"))?;
    join_as(&address, rank).map(Some)
}

pub(crate) fn join_as(address: &Address, rank: Rank) -> Result<Joined> {
    let unreachable = |error| {
        Error::transport(format_args!(
            "rank {rank} cannot reach its launcher: {error}. It must run as the same user and in the same network \
             namespace; to run outside the job, unset {LAUNCHER_VARIABLE}"
        ))
    };
    let link = Link::call(address, rank).map_err(unreachable)?;
    match link.receive(None).map_err(unreachable)? {
        (Answer::Refused(reason), _) => Err(Error::transport(reason)),
        (Answer::NotARank, _) => Ok(Joined::Child),
        (Answer::Welcome { size, cores }, Some(file)) if rank < size && size <= crate::MAX_RANKS => {
            // Now, since these take many milliseconds once a process has threads.
            if cores.own > 0 {
                Barrier::Threads.enable();
                Barrier::Processes.enable();
            }
            let segment = Segment::map(&file, (0..size).collect())?;
            let placement =
                Placement { size, ranks: (0..size).collect(), ours: rank..rank + 1, crowded: cores.own == 0 };
            // Without the launcher nobody would report a death, so its own counts as everyone's.
            let others = (0..size).filter(|&local_rank| local_rank != rank).collect();
            let mut ports = port::open(segment, placement, vec![(link, others)])?;
            Ok(Joined::Rank(Box::new(ports.remove(0)), cores))
        }
        _ => Err(Error::transport(format_args!("rank {rank} got no shared memory: it may have too many open files"))),
    }
}
