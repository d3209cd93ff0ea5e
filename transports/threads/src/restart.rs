//! Connects the successor of a rank that has failed.

use std::sync::Arc;

use rankwire_core::Rank;

use crate::incarnations::Peers;
use crate::port::Port;
use crate::roster::Roster;

/// Restarts the ranks of one world.
pub struct Restarter {
    roster: Arc<Roster>,
    lanes: bool,
}

/// The next incarnation of a rank that is about to fail.
pub struct Successor(Restarter, Rank);

impl Port {
    /// The means to restart ranks of its world.
    pub fn restarter(&self) -> Restarter {
        Restarter { roster: self.roster.clone(), lanes: self.use_lanes }
    }
}

impl Restarter {
    /// Has `rank` followed by a successor when it fails. Events for that are kept from the moment of the failure.
    pub fn plan(&self, rank: Rank) -> Successor {
        self.roster.plan_restart(rank);
        Successor(Restarter { roster: self.roster.clone(), lanes: self.lanes }, rank)
    }
}

impl Successor {
    /// Its end of the transport. The old one must have been closed.
    pub fn connect(self) -> Port {
        let Successor(Restarter { roster, lanes }, rank) = self;
        let known = roster.incarnations();
        Port::new(rank, roster, lanes, Peers::new(known))
    }
}
