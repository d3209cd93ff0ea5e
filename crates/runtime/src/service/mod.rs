//! Worlds that outlive a call: the host program keeps a handle and calls into the ranks.
//!
//! A request goes from the `handle` into a rank's `queue`, or through a `gateway` to another process. The rank's `inbox`
//! takes it out and records it in the `call_table`, and the handler answers through its `call`.

mod actor;
mod builder;
mod call;
mod call_table;
mod constructor;
mod frame;
mod gateway;
mod group_call;
mod handle;
mod inbox;
mod inline_task;
mod lifecycle;
mod link;
mod penalty;
mod permits;
mod queue;
mod quiescence;
mod rank_state;
mod rank_supervisor;
mod remote_responder;
mod replacement;
mod reply_spinner;
mod request;
mod restart;
mod router;
mod telemetry;
mod tower;

pub use actor::Actor;
pub use builder::ServiceBuilder;
pub use call::Call;
pub use frame::{Distributed, Encoding, Local};
pub use handle::Service;
pub use inbox::Inbox;
pub use lifecycle::ServiceEvent;
pub use restart::RestartStrategy;
pub use tower::TowerService;

/// For critical sections of a few instructions, which run no code of the program's.
type SpinLock<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;
