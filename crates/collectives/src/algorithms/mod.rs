//! One file for each algorithm, which serves every collective that can use it. [`selection`](crate::selection) chooses
//! among them.

pub(crate) mod binomial_tree;
pub(crate) mod bruck;
pub(crate) mod chain;
pub(crate) mod hierarchical;
pub(crate) mod linear;
mod local_reduction;
pub(crate) mod pairwise;
pub(crate) mod pipeline;
pub(crate) mod recursive_doubling;
pub(crate) mod recursive_halving;
pub(crate) mod ring;
pub(crate) mod shared_memory;
pub(crate) mod star;
mod team;

pub(crate) use team::{Offsets, Team};
