//! The rankwire transport over the site's MPI. Without the `mpi` feature this crate is empty.
//!
//! Each MPI process is one rank. This crate only moves bytes, on private duplicates of the communicator: it is a back end
//! of [`rankwire_network`]. One lock covers every call, so `MPI_THREAD_SERIALIZED` is enough.
//!
//! [Join](Group::join) a group, exchange the job's settings over it, and pass an [`Mpi`] of it to
//! [`rankwire_network::Network::start`].

#![cfg(feature = "mpi")]
#![deny(unsafe_code)]

mod backend;
mod backoff;
#[allow(unsafe_code)]
mod ffi;
mod group;
mod library;
mod registry;
mod streams;

pub use backend::Mpi;
pub use ffi::{MpiComm, version};
pub use group::Group;
