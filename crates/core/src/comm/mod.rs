//! The communicator that a rank's body holds.

mod collective;
mod destination;
mod exchange;
mod export;
mod final_check;
mod import;
mod message;
mod op;
mod point_to_point;
mod probe;
mod receive;
mod recovery;
mod request_scope;
mod send;
mod step;
mod stream;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use collective::OwnedExchange;
pub use exchange::Exchange;
pub use import::Import;
pub use message::{EncodedValue, Message, decode_value, encode_value};
pub use op::{Op, Request};
pub use probe::Matched;
pub use receive::{Recv, RecvVec};
pub use request_scope::CommUsage;
pub use send::{SendError, SendSlice, SendVec};

use crate::progress::Locked;
use crate::protocol::{Context, Poison, Scope, derive_id};
use crate::transport::Class;
use crate::{Cause, Endpoint, Error, Group, Rank, Result, Sleep, Statistics};

/// A rank's handle on a group of ranks. Clones are cheap, and are the same communicator.
#[derive(Clone)]
pub struct Comm {
    endpoint: Endpoint,
    context: Arc<Context>,
    /// For a communicator that can be dropped before its rank ends.
    guard: Option<Arc<CommunicatorGuard>>,
}

/// Tells the protocol when a communicator's last handle is dropped.
struct CommunicatorGuard(Endpoint, u64);

impl Drop for CommunicatorGuard {
    fn drop(&mut self) {
        self.0.0.lock().protocol.remove_communicator(self.1);
    }
}

impl Endpoint {
    /// The communicator of all ranks.
    pub fn world(&self) -> Comm {
        Comm::new(self.clone(), self.0.world.clone())
    }
}

impl Comm {
    pub(crate) fn new(endpoint: Endpoint, context: Arc<Context>) -> Comm {
        Comm { endpoint, context, guard: None }
    }

    /// The first handle on a communicator that the protocol is told of, and of whose drop.
    fn register(endpoint: Endpoint, context: Context) -> Comm {
        let context = Arc::new(context);
        endpoint.0.lock().protocol.add_communicator(&context);
        let guard = Some(Arc::new(CommunicatorGuard(endpoint.clone(), context.id)));
        Comm { endpoint, context, guard }
    }

    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.context.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.context.group.size()
    }

    /// The members.
    #[inline]
    pub fn group(&self) -> &Group {
        &self.context.group
    }

    /// The members that are known to have failed, by their rank in this communicator, in the order that this rank
    /// heard of them.
    pub fn failures(&self) -> Vec<(Rank, Cause)> {
        self.failures_so_far().into_iter().map(|(_, rank, cause)| (rank, cause)).collect()
    }

    /// Says that the program has dealt with the [`failures`](Comm::failures) so far, and returns them.
    ///
    /// They no longer end this communicator's wildcard receives, and no longer make the run fail. A member that
    /// has been restarted stops counting as failed: its rank names the new one, and the world's collectives start afresh.
    pub fn acknowledge_failures(&self) -> Vec<(Rank, Cause)> {
        let failures = self.failures_so_far();
        failures.last().inspect(|(number, ..)| self.acknowledge_failures_before(number + 1));
        failures.into_iter().map(|(_, rank, cause)| (rank, cause)).collect()
    }

    /// The first failure that has not been acknowledged, with its number.
    #[doc(hidden)]
    pub fn next_failure(&self) -> Option<(usize, Rank, Cause)> {
        let mut engine = self.lock();
        engine.drain();
        self.failed_members(&engine, self.context.acknowledged_count.load(Relaxed)).next()
    }

    /// Acknowledges the members' failures whose numbers are below `end`.
    #[doc(hidden)]
    pub fn acknowledge_failures_before(&self, end: usize) {
        let mut engine = self.lock();
        self.context.acknowledged_count.fetch_max(end, Relaxed);
        if engine.acknowledge_failures(&self.endpoint.0.world, self.group(), end) {
            self.endpoint.0.world.first_sender.store(0, Relaxed);
            engine.drain();
            engine.serve_sleeping_operations();
        }
    }

    /// Moves on to the successors of the members that were restarted only after their failures had been acknowledged.
    #[doc(hidden)]
    pub fn revive_acknowledged(&self) {
        self.acknowledge_failures_before(self.context.acknowledged_count.load(Relaxed));
    }

    fn failures_so_far(&self) -> Vec<(usize, Rank, Cause)> {
        let mut engine = self.lock();
        engine.drain();
        self.failed_members(&engine, 0).collect()
    }

    fn failed_members(&self, engine: &Locked<'_>, first: usize) -> impl Iterator<Item = (usize, Rank, Cause)> {
        let failures = engine.protocol.membership.get_failures_since(first).iter();
        failures.filter_map(|it| Some((it.number, self.group().rank_of(it.rank)?, it.cause.clone())))
    }

    /// How many times this rank has been restarted, up to 65,535.
    pub fn restarts(&self) -> usize {
        self.endpoint.settings().incarnation.into()
    }

    /// Completes after `duration` on the world's clock, which in a simulation is virtual.
    pub fn sleep(&self, duration: std::time::Duration) -> Sleep {
        self.endpoint.settings().clock.sleep(duration)
    }

    /// This rank's counts so far.
    pub fn statistics(&self) -> Statistics {
        let protocol = &self.lock().protocol;
        let (queue_depth, peak_queue_depth) = protocol.messages.occupancy();
        Statistics { rank: self.world_rank() as Rank, queue_depth, peak_queue_depth, ..protocol.statistics }
    }

    /// Poisons the communicator on every member, which ends their waits on it with an error.
    pub fn revoke(&self) {
        self.abandon("revoked it");
    }

    /// Like [`revoke`](Comm::revoke), saying what this rank did.
    #[doc(hidden)]
    pub fn abandon(&self, reason: impl fmt::Display) {
        self.poison(self.context.get_epoch_id(), Poison::By(self.world_rank(), reason.to_string()));
    }

    /// The endpoint beneath, for crates that build on this one.
    #[doc(hidden)]
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// What the collectives have derived from the members' topology. The first call stores the result of `create`.
    #[doc(hidden)]
    #[inline]
    pub fn get_or_insert_layout<T: std::any::Any + Send + Sync>(&self, create: impl FnOnce() -> T) -> &T {
        self.context.layout.get_or_init(|| Box::new(create())).downcast_ref().expect("there is one layout type")
    }

    /// A new communicator over `group`, made without a message. Every member must give the same group and `name`, and
    /// a name must not be used twice on one communicator. The point-to-point messages of an `internal` one are
    /// exempt from the budget, and it is poisoned whenever this one is.
    #[doc(hidden)]
    pub fn derive(&self, group: Group, name: u64, internal: bool) -> Result<Comm> {
        let rank =
            group.rank_of(self.world_rank() as Rank).ok_or_else(|| Error::invalid("the group lacks this rank"))?;
        let class = if internal { Class::INTERNAL } else { Class::USER };
        let mut context = Context::new(derive_id(self.context.get_epoch_id(), name), group, rank, class);
        if internal {
            context.parent_id = self.context.get_epoch_id();
        }
        if self.context.scope != Scope::Program {
            context.scope = Scope::DerivedFromRequest;
        }
        Ok(Comm::register(self.endpoint.clone(), context))
    }

    fn poison(&self, epoch_id: u64, poison: Poison) {
        self.lock().protocol.poison(epoch_id, self.group(), poison);
    }

    fn world_rank(&self) -> u32 {
        self.group().world_rank(self.rank()).unwrap_or_default() as u32
    }

    #[inline(always)]
    fn lock(&self) -> Locked<'_> {
        self.endpoint.0.lock()
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
