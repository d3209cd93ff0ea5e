//! What can go wrong in a job.

use std::io;

/// Why a job failed. A failed job has replaced no file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options contradict each other, or one is out of range.
    #[error("{0}")]
    Options(String),
    /// An input could not be opened, read or decompressed.
    #[error("cannot read {file}: {cause}")]
    Read {
        /// The input.
        file: String,
        /// What the system or the decoder said.
        cause: io::Error,
    },
    /// An output could not be created or written.
    #[error("cannot write {file}: {cause}")]
    Write {
        /// The output.
        file: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A piped reference or a very long read could not be set aside.
    #[error("cannot keep input in a temporary file in {directory}: {cause}; set TMPDIR to a directory with room")]
    Temporary {
        /// The directory for temporary files.
        directory: String,
        /// What the system said.
        cause: io::Error,
    },
    /// An output would overwrite an input.
    #[error("the output {output} is also the input {input}; write to another file")]
    OutputIsInput {
        /// The output.
        output: String,
        /// The input, perhaps by another name.
        input: String,
    },
    /// An input is not valid FASTA or FASTQ.
    #[error("{file}, record {record}{}, line {line}: {problem}", .name.as_ref().map(|name| format!(" (`{name}`)")).unwrap_or_default())]
    Malformed {
        /// The input.
        file: String,
        /// The record's number, from 1.
        record: u64,
        /// The record's name, if its header was read.
        name: Option<String>,
        /// The line's number, from 1.
        line: u64,
        /// What is wrong there.
        problem: String,
    },
    /// A read has no mate, or the wrong one.
    #[error("{file}, record {record} (`{name}`) {problem}")]
    Unpaired {
        /// The input.
        file: String,
        /// The record's number, from 1.
        record: u64,
        /// The record's name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A reference would add nothing to the filter.
    #[error("{file} has no usable k-mer: {reason}")]
    NoKmers {
        /// The reference.
        file: String,
        /// Why not, and what to do.
        reason: String,
    },
    /// A filter would match nothing, or reads that it should not.
    #[error("{filter} {reason}")]
    Useless {
        /// The filter.
        filter: String,
        /// How it is of no use, and what to do.
        reason: String,
    },
    /// Two filter files do not fit together.
    #[error("cannot merge {first} and {other}: {cause}")]
    Unmergeable {
        /// The first filter.
        first: String,
        /// The first one that differs from it.
        other: String,
        /// How it differs.
        cause: rankwire_bloom::Error,
    },
    /// A filter could not be made or loaded.
    #[error(transparent)]
    Filter(#[from] rankwire_bloom::Error),
    /// No GPU could be used, or a task on it failed.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Gpu(#[from] rankwire_gpu::Error),
    /// The ranks could not start or talk, or one of them died.
    #[error(transparent)]
    Ranks(#[from] rankwire_core::Error),
    /// The job failed on another rank.
    #[error("rank {rank} failed: {cause}")]
    Stopped {
        /// That rank.
        rank: usize,
        /// Its error.
        cause: String,
    },
}

impl Error {
    pub(crate) fn is_gpu_error(&self) -> bool {
        cfg_select! {
            feature = "cuda" => matches!(self, Self::Gpu(_)),
            _ => false,
        }
    }

    pub(crate) fn temporary(cause: io::Error) -> Self {
        Self::Temporary { directory: std::env::temp_dir().display().to_string(), cause }
    }
}

/// Lets a rank's body pass on a job's error with `?`.
impl From<Error> for rankwire_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Ranks(error) => error,
            error => Self::other(error),
        }
    }
}
