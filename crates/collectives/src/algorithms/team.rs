//! The ranks that run an algorithm: all of a communicator's, or the leaders of its hosts.

use rankwire_core::{Exchange, Rank};

/// Where each block of a slice starts, and where the last one ends.
pub(crate) type Offsets<'a> = &'a (dyn Fn(usize) -> usize + Sync);

#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    pub exchange: &'a Exchange<'a>,
    /// This rank's index in the team.
    pub index: usize,
    pub size: usize,
    /// The rank of the member at an index.
    pub ranks: &'a (dyn Fn(usize) -> Rank + Sync),
}

impl<'a> Team<'a> {
    pub fn of_all(exchange: &'a Exchange<'a>) -> Team<'a> {
        Team { exchange, index: exchange.comm().rank(), size: exchange.comm().size(), ranks: &|index| index }
    }

    pub fn get_rank(&self, index: usize) -> Rank {
        (self.ranks)(index)
    }
}
