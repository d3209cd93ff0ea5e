//! Plain values that every layer uses.

pub(crate) mod buffer;
pub(crate) mod element;
pub(crate) mod error;
pub(crate) mod external;
pub(crate) mod group;
pub(crate) mod peer;
pub(crate) mod signature;
pub(crate) mod snapshot;
#[allow(unsafe_code)]
pub(crate) mod split_vec;
pub(crate) mod statistics;
pub(crate) mod tag;
