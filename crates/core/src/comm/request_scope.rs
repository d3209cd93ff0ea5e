//! The communicators of a service's requests.
//!
//! To a handler, each request has a communicator of its own. Making one costs more than a short request, so a service
//! uses it again if every rank has reported that it is reusable, with the same digest.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::Comm;
use crate::protocol::{Context, Scope, derive_id};
use crate::transport::Class;
use crate::{Cause, CollectiveCheck, Endpoint, Error, Rank, RequestSource, Signature, Step};

/// Sets the names of a service's communicators apart from those that a program derives.
const SERVICE_PARENT_ID: u64 = u64::MAX - 1;

/// What one rank did with a request's communicator.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CommUsage {
    /// A hash of its collectives, unless one failed or more may follow.
    pub digest: Option<u64>,
    /// It has left nothing that a later request could see.
    pub is_reusable: bool,
}

#[doc(hidden)]
impl Endpoint {
    /// A communicator of all ranks for a service's requests, made without a message.
    pub fn create_request_comm(&self, name: u64) -> Comm {
        self.create_service_comm(name, Class::USER)
    }

    /// The same for a service's own protocols. Its messages are exempt from the budget.
    pub fn create_control_comm(&self, name: u64) -> Comm {
        self.create_service_comm(name, Class::INTERNAL)
    }

    fn create_service_comm(&self, name: u64, class: Class) -> Comm {
        let world = &self.0.world;
        let context = Context::new(derive_id(SERVICE_PARENT_ID, name), world.group.clone(), world.rank, class);
        Comm::register(self.clone(), Context { scope: Scope::Request, ..context })
    }

    /// Tells a restarted rank which failure caused its restart.
    pub fn set_restart_cause(&self, rank: Rank, cause: Cause) {
        self.0.lock().protocol.set_last_failure(rank, cause);
    }

    /// A number that is the same on ranks which have acknowledged the same restarts.
    #[inline]
    pub fn get_epoch_id(&self) -> u64 {
        self.0.world.get_epoch_id()
    }
}

impl Comm {
    /// Returns the signature that a collective on this communicator goes by, unless the rank's service refuses it.
    /// If it belongs to a request, also returns the id of that request's communicator.
    #[inline(always)]
    pub(super) fn check_with_service(&self, signature: Signature) -> Step<(Signature, Option<u64>)> {
        match self.endpoint.0.request_source.get() {
            Some(source) if self.context.scope == Scope::Program => self.apply_check(&**source, signature),
            _ => Ok((signature, None)),
        }
    }

    #[inline(never)]
    fn apply_check(&self, source: &dyn RequestSource, mut signature: Signature) -> Step<(Signature, Option<u64>)> {
        let is_exempt = self.size() == 1 || self.context.class == Class::INTERNAL;
        match if is_exempt { CollectiveCheck::Allow } else { source.check_collective() } {
            CollectiveCheck::Allow => Ok((signature, None)),
            CollectiveCheck::BindToRequest { id, comm_name } => {
                signature.add_request_id(id);
                Ok((signature, Some(derive_id(SERVICE_PARENT_ID, comm_name))))
            }
            CollectiveCheck::Expired => Err(self.lock().protocol.get_expiry_poison().to_error().into()),
            CollectiveCheck::Poison(reason) => {
                self.abandon(reason);
                Err(Error::Poisoned { rank: self.world_rank() as Rank, reason: reason.into() }.into())
            }
        }
    }
}

#[doc(hidden)]
impl Comm {
    /// Ends this rank's part in a request. A peer that still waits for it on this communicator gets an error.
    pub fn end_request(&self) -> CommUsage {
        if self.guard.as_ref().is_some_and(|guard| Arc::strong_count(guard) > 1) {
            return CommUsage::default();
        }
        let protocol = &mut self.lock().protocol;
        let digest = protocol.end_request_calls(&self.context);
        self.context.request_count.store(self.context.request_count.load(Relaxed).wrapping_add(1), Relaxed);
        let is_reusable =
            digest.is_some() && !self.context.has_unverified_use.load(Relaxed) && protocol.is_quiet(self.context.id);
        CommUsage { digest, is_reusable }
    }

    /// Poisons the communicator on this rank alone, because a rank was restarted after its request had begun.
    pub fn expire(&self) {
        let protocol = &mut self.lock().protocol;
        protocol.record_poison(self.context.id, protocol.get_expiry_poison());
    }
}
