//! Starts, places and supervises rankwire's rank actors.

#![deny(unsafe_code)]

mod adapters;
mod clock;
mod cluster;
mod config;
mod deployment;
#[doc(hidden)]
pub mod journal;
mod launch;
mod membership;
mod monitor;
mod mpi;
mod observer;
mod pool;
mod rank;
#[allow(unsafe_code)]
mod reactor;
mod runtime_thread;
mod service;
mod supervisor;
#[cfg_attr(not(feature = "trace"), path = "no_timeline.rs")]
mod timeline;
mod world;

pub use adapters::Adapters;
pub use config::{Config, Placement, Transport};
pub use membership::Connection;
pub use monitor::Monitor;
#[cfg(feature = "mpi")]
pub use mpi::MpiComm;
pub use mpi::mpi_version;
pub use rankwire_cluster::Token;
pub use service::{
    Actor, Call, Distributed, Encoding, Inbox, Local, RestartStrategy, Service, ServiceBuilder, ServiceEvent,
    TowerService,
};
pub use world::World;
