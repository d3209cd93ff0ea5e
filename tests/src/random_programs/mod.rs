//! Seeded random programs that are deadlock-free by MPI's rules: they are correct even if no send is buffered.
//!
//! [`Program::generate`] makes one, and [`Program::run`] runs a rank's part on any communicator and compares the
//! results with those of a sequential model.

mod executor;
mod generator;
mod model;
mod program;

pub use program::Program;
