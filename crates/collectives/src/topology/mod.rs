//! Communicators whose ranks have neighbours.

mod cartesian;
mod dimensions;
mod graph;

pub use cartesian::Cartesian;
pub(crate) use cartesian::cartesian;
pub use dimensions::choose_dimensions;
pub use graph::Graph;
pub(crate) use graph::graph;
