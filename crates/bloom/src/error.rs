//! What can go wrong.

use std::io;
use std::path::PathBuf;

use crate::SimdLevel;

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a filter could not be made, combined, saved or loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A parameter is out of range. The text names it and gives the range.
    #[error("{0}")]
    Invalid(String),
    /// Two filters differ in a parameter, so their bits mean different things.
    #[error("the filters differ in {parameter} ({ours} and {theirs}): build both with the same parameters and size")]
    Mismatch {
        /// The first parameter that differs.
        parameter: &'static str,
        /// Its value in the filter merged into.
        ours: String,
        /// Its value in the other filter.
        theirs: String,
    },
    /// The system refused the filter's memory.
    #[error("no memory for a filter of {bytes} bytes: allow a higher error rate, or use a machine with more memory")]
    OutOfMemory {
        /// The size asked for.
        bytes: u64,
    },
    /// A SIMD level was forced that this CPU lacks.
    #[error("this CPU lacks {0}: its best SIMD level is {best}", best = SimdLevel::detect())]
    Unsupported(SimdLevel),
    /// Reading or writing a filter file failed.
    #[error("cannot {action} the filter {}: {cause}", path.display())]
    Io {
        /// `read` or `write`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file does not start as a filter file does.
    #[error("{} is not a rankwire filter: make one with `rankwire bloom build`", path.display())]
    NotAFilter {
        /// The file.
        path: PathBuf,
    },
    /// The file is in a later format.
    #[error("the filter {} has the newer format version {version}: upgrade rankwire or build it again", path.display())]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its format version.
        version: u32,
    },
    /// The file is truncated or altered.
    #[error("the filter {} is damaged ({reason}): copy or build it again", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// Which check failed.
        reason: String,
    },
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// Refuses two filters whose values of `parameter` differ.
pub(crate) fn same<T: PartialEq + ToString>(parameter: &'static str, ours: T, theirs: T) -> Result<()> {
    if ours == theirs {
        return Ok(());
    }
    Err(Error::Mismatch { parameter, ours: ours.to_string(), theirs: theirs.to_string() })
}

/// Passes on a level that this CPU has.
pub(crate) fn supported(level: SimdLevel) -> Result<SimdLevel> {
    if level.is_available() { Ok(level) } else { Err(Error::Unsupported(level)) }
}
