//! What a build without the `trace` feature has for a timeline: an error that says so.

use rankwire_core::{Error, Rank, Result};

pub(crate) enum Timeline {}

impl Timeline {
    pub fn join(_: &std::path::Path, _: Option<Rank>) -> Result<Timeline> {
        Err(Error::config("trace", "build with rankwire's `trace` feature, or unset RANKWIRE_TRACE"))
    }

    pub fn dispatch(&self) -> &tracing::Dispatch {
        match *self {}
    }

    pub fn leave(self) -> Result<()> {
        match self {}
    }
}
