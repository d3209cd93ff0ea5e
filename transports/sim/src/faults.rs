//! The failures that a simulation injects.

use std::ops::Range;
use std::time::Duration;

use rankwire_core::Rank;

use crate::time::nanoseconds;

/// The moment of a fault.
#[derive(Clone, Debug)]
pub struct When {
    pub(crate) counts_messages: bool,
    pub(crate) range: Range<u64>,
}

impl When {
    /// At this virtual time.
    pub fn at(time: Duration) -> When {
        When::between(time..time)
    }

    /// At a virtual time in this range, which the seed picks.
    pub fn between(times: Range<Duration>) -> When {
        When { counts_messages: false, range: nanoseconds(times.start)..nanoseconds(times.end) }
    }

    /// As soon as the world has sent a number of [messages](crate::Report::messages) in this range, which the seed
    /// picks. That can be between two sends that have no `await` between them.
    pub fn after_messages(counts: Range<u64>) -> When {
        When { counts_messages: true, range: counts }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// Without a rank, the seed picks one that is still running.
    Kill(Option<Rank>),
    Partition(Vec<Rank>),
}

impl Fault {
    pub fn ranks(&self) -> &[Rank] {
        match self {
            Fault::Kill(rank) => rank.as_slice(),
            Fault::Partition(ranks) => ranks,
        }
    }
}
