//! What the recovery protocol, which is written with the collectives, needs of the engine.

use std::any::Any;
use std::sync::{Arc, PoisonError};

use super::Comm;
use crate::protocol::{Context, Poison, derive_id};
use crate::transport::Class;
use crate::{Group, Rank, Result};

/// The name of a lifeline among the communicators derived from one.
const LIFELINE: u64 = u64::MAX;

#[doc(hidden)]
impl Comm {
    /// The state of this communicator's one recovery in this epoch. The first call makes it, with a lifeline: an internal
    /// communicator of the same members that outlives this one's poison, and whose wildcards ignore failures.
    pub fn recovery<T: Any + Send + Sync + Default>(&self) -> (Arc<T>, Option<Comm>) {
        let (mut lifeline, epoch_id) = (None, self.context.get_epoch_id());
        let mut recovery = self.context.recovery.lock().unwrap_or_else(PoisonError::into_inner);
        let _past_recovery = recovery.take_if(|(id, _)| *id != epoch_id);
        let (_, state) = recovery.get_or_insert_with(|| {
            let context =
                Context::new(derive_id(epoch_id, LIFELINE), self.group().clone(), self.rank(), Class::INTERNAL);
            let context = Context { acknowledged_count: usize::MAX.into(), ..context };
            lifeline = Some(Comm::new(self.endpoint.clone(), Arc::new(context)));
            (epoch_id, Arc::new(T::default()))
        });
        (state.clone().downcast().expect("there is one recovery protocol"), lifeline)
    }

    /// Poisons the communicator here and on `member` only. If every rank revoked it, that would take n² messages.
    pub fn interrupt(&self, member: Rank) -> Result<()> {
        let (member, poison) = (self.group().world_rank(member)?, "began a recovery".into());
        let protocol = &mut self.lock().protocol;
        protocol.poison_on([member].into_iter(), self.context.get_epoch_id(), Poison::By(self.world_rank(), poison));
        // Whatever poisoned it first, the program is dealing with that.
        protocol.mark_mismatch_reported(self.context.get_epoch_id());
        Ok(())
    }

    /// Makes `member` and this rank unreachable to each other for good, on every communicator.
    pub fn sever(&self, member: Rank) -> Result<()> {
        let member = self.group().world_rank(member)?;
        self.lock().protocol.exclude_peer(member as u32);
        Ok(())
    }

    /// Acknowledges the failures of the members that are not among the `survivors`.
    pub fn acknowledge_all_but(&self, survivors: &Group) {
        let membership = &mut self.lock().protocol.membership;
        membership.blamed = None;
        for failure in &mut membership.failures {
            failure.is_acknowledged |=
                self.group().rank_of(failure.rank).is_some() && survivors.rank_of(failure.rank).is_none();
        }
    }
}
