//! What rankwire's network transports share: batching, heartbeats, flow control, closing and TLS.
//!
//! A [`Backend`] moves byte streams between processes, and this crate makes a transport of it. Each pair of processes
//! has at most one connection, which carries the frames of all their ranks:
//!
//! ```text
//! port, progress   ranks poll the hub while they wait, and one thread does when they do not
//! hub              connects, sends, receives, and tracks which ranks have ended
//! peer             what is queued for one process, and what is known of it
//! connection       hello, then records, under TLS or plain
//! backend          TCP, UCX or MPI
//! ```
//!
//! Call [`Network::start`] in every process, and then [`Network::wait_for_connections`].

#![forbid(unsafe_code)]

mod backend;
mod burst;
mod connection;
mod hello;
mod hub;
mod inbox;
mod network;
mod notice;
mod peer;
mod pools;
mod port;
mod progress;
mod record;
mod send_buffer;
mod settings;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;

pub use backend::{Backend, ConnectionError, ConnectionId, PollScope, Receiver};
pub use network::Network;
pub use pools::Pools;
pub use port::Port;
pub use send_buffer::SendBuffer;
pub use settings::{JobId, Process, Settings};
pub use tls::{Credentials, KeyPair, Session, TlsError};

/// The Ed25519 key by which the others recognise a process.
pub type PublicKey = [u8; 32];
