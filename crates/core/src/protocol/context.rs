//! What the handles of one communicator share.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use crate::transport::Class;
use crate::{Group, Rank, stable_hash};

/// The id of the world communicator, which is never dropped.
pub(crate) const WORLD_ID: u64 = 0;
/// Set in the id of every other communicator, and in that of no [epoch](super::epochs).
const DERIVED_BIT: u64 = 1 << 63;

pub(crate) fn derive_id(parent_id: u64, name: u64) -> u64 {
    stable_hash(&[parent_id, name]) | DERIVED_BIT
}

/// Whether `id` is the world's, in any epoch.
#[inline]
pub(super) fn is_world_id(id: u64) -> bool {
    id & DERIVED_BIT == 0
}

/// The epoch of a recovery, and its state.
type Recovery = (u64, Arc<dyn Any + Send + Sync>);

/// What a communicator belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Program,
    /// A service made it.
    Request,
    /// A handler derived it from one that a service made.
    DerivedFromRequest,
}

/// The atomic fields are used by one caller at a time.
#[repr(align(128))]
pub(crate) struct Context {
    /// The same on every member, and different for every communicator.
    pub id: u64,
    /// The id of its collectives and its poison. It is `id`, except for the world after a restart.
    pub epoch_id: AtomicU64,
    /// The communicator whose poison it shares: for most, `id`.
    pub parent_id: u64,
    pub group: Group,
    pub rank: Rank,
    /// The class of its point-to-point messages.
    pub class: Class,
    /// Where the protocol keeps its order of collectives, once one has been called.
    pub order_index: AtomicUsize,
    /// The total cost of the one-way collectives since the last that waited for its neighbours.
    pub unpaced_cost: AtomicUsize,
    /// How many of the endpoint's failures no longer end wildcard receives.
    pub acknowledged_count: AtomicUsize,
    /// Every other member below this rank has ended or dropped the communicator.
    pub first_sender: AtomicUsize,
    pub scope: Scope,
    /// How many requests this rank has ended on it, wrapping.
    pub request_count: AtomicU32,
    /// It has had a send or a collective with an id, which the digest of its collectives does not cover.
    pub has_unverified_use: AtomicBool,
    pub recovery: Mutex<Option<Recovery>>,
    pub layout: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Context {
    pub fn world(rank: Rank, size: usize, epoch_id: u64) -> Context {
        Context { epoch_id: epoch_id.into(), ..Context::new(WORLD_ID, Group::world(size), rank, Class::USER) }
    }

    #[inline(always)]
    pub fn get_epoch_id(&self) -> u64 {
        self.epoch_id.load(Relaxed)
    }

    pub fn new(id: u64, group: Group, rank: Rank, class: Class) -> Context {
        Context {
            id,
            epoch_id: id.into(),
            parent_id: id,
            group,
            rank,
            class,
            order_index: usize::MAX.into(),
            unpaced_cost: 0.into(),
            acknowledged_count: 0.into(),
            first_sender: 0.into(),
            scope: Scope::Program,
            request_count: 0.into(),
            has_unverified_use: false.into(),
            recovery: Mutex::new(None),
            layout: OnceLock::new(),
        }
    }
}
