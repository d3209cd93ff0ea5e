//! The rankwire transport between machines, over TCP. It needs no library.
//!
//! Each process listens on one port, and connects to another when it first needs to. This crate only moves bytes: it is
//! a back end of [`rankwire_network`].
//!
//! [Bind a listener](bind_listener), give its [`PeerAddress`] to the other processes, make a [`Tcp`] of theirs, and
//! pass that to [`rankwire_network::Network::start`].

#![forbid(unsafe_code)]

mod address;
mod backend;
mod listener;
mod socket;

pub use address::{HostAddresses, PeerAddress};
pub use backend::Tcp;
pub use listener::bind_listener;

/// One rank's end of the TCP transport.
pub type Port = rankwire_network::Port<Tcp>;
