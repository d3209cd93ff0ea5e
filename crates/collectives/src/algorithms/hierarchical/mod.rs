//! Collectives that follow the [`Hierarchy`]: within each process, then within each host, and between hosts through
//! one leader each. The leaders run a flat algorithm among themselves.

mod leaders;
mod movement;
mod partial_results;
mod reduction;

#[cfg(doc)]
use crate::layout::Hierarchy;
pub(crate) use movement::{allgather, alltoall, broadcast};
pub(crate) use reduction::{allreduce, reduce};
