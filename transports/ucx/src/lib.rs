//! The rankwire transport between machines, over UCX, which is loaded on first use.
//!
//! Each process has one UCX worker, with an endpoint to every remote process. This crate only moves bytes, as active
//! messages: it is a back end of [`rankwire_network`].
//!
//! Make a [`Worker`], give its [address](Worker::get_address) to the other processes, make a [`Ucx`] of theirs, and pass
//! that to [`rankwire_network::Network::start`].

#![deny(unsafe_code)]

mod address;
mod backend;
#[allow(unsafe_code)]
mod config;
mod exit_monitor;
#[allow(unsafe_code)]
mod interpose;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod log;
#[allow(unsafe_code)]
mod reassembler;
#[allow(unsafe_code)]
mod send_queue;
#[allow(unsafe_code)]
mod worker;

pub use backend::{Remote, Ucx};
pub use config::Devices;
pub use library::version;
pub use worker::{JobSize, Worker};

/// One rank's end of the UCX transport.
pub type Port = rankwire_network::Port<Ucx>;
