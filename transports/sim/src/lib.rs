//! A deterministic rankwire transport on a virtual clock.
//!
//! All ranks run on the calling thread. A seed fixes the order in which they run, each message's delay and the injected
//! faults, so a program can be tried under thousands of schedules and the one that failed can be replayed.
//!
//! ```
//! use rankwire_core::{Comm, Tag};
//! use rankwire_sim::Simulation;
//!
//! let listen = |comm: Comm| async move { comm.recv(&mut [0u8], 1 - comm.rank(), Tag::new(5, 0)).await };
//! let failure = Simulation::new(2).explore(0..100, listen).unwrap_err();
//! assert!(failure.to_string().contains("rank 0 waits to receive from rank 1"));
//! ```
//!
//! A body must wait only for rankwire's operations and clock. There is no tokio runtime, and no other thread to
//! complete a blocking call.

#![forbid(unsafe_code)]

mod clock;
mod faults;
mod network;
mod port;
mod report;
mod rng;
mod scheduler;
mod simulation;
mod time;

pub use faults::When;
pub use report::{Failure, Problem, Report};
pub use simulation::Simulation;
