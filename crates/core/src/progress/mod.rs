//! Runs a rank's protocol: the lock, the transport, wakers, timers, polling, sleeping and started operations.

mod driver;
mod endpoint;
mod engine;
mod poll_owner;
mod shared;
mod task_table;
mod tasks;
mod timer;
mod wakers;
mod yielding;

pub use endpoint::Endpoint;
pub(crate) use engine::Engine;
pub(crate) use poll_owner::{Marker, is_polled_by_driver};
pub(crate) use shared::{Locked, Shared};
pub(crate) use task_table::Task;
pub(crate) use tasks::TaskHandle;
pub(crate) use yielding::{block_on, request_yield};
