//! Filter files as wholes: describing, merging, and refusing those of no use.

mod output;
mod statistics;

use std::path::{Path, PathBuf};

use rankwire_bloom::{FilterFile, KmerFilter, Params};
use serde::Serialize;

pub(crate) use self::output::{FilterOutput, FilterWriter};
pub(crate) use self::statistics::FilterStatistics;
#[cfg(feature = "cuda")]
pub(crate) use self::statistics::generate_random_text;
use crate::Error;
use crate::files::{Content, Output, check_distinct, check_output_name, is_standard};
use crate::sync::count_cores;

/// The highest error rate that a filter may be sized for.
pub(crate) const MAX_ERROR_RATE: f64 = 0.01;

/// The values on which two filters must agree to be merged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Shape {
    /// The alphabet's name.
    pub alphabet: String,
    /// Symbols in a k-mer.
    pub k: usize,
    /// Symbols in an s-mer.
    pub s: usize,
    /// Symbols in a minimizer.
    pub m: usize,
    /// Bits set for each s-mer.
    pub hashes: usize,
    /// The filter's size in blocks of 32 bytes.
    pub blocks: u32,
}

impl Shape {
    pub(crate) fn new(params: &Params, blocks: u32) -> Self {
        let alphabet = params.alphabet().to_string();
        Self { alphabet, k: params.k(), s: params.s(), m: params.m(), hashes: params.hashes(), blocks }
    }
}

/// What `rankwire bloom info` prints.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FilterInfo {
    /// The parameters and the block count.
    #[serde(flatten)]
    pub shape: Shape,
    /// The size in memory.
    pub bytes: usize,
    /// The share of bits that are set.
    pub fill: f64,
    /// The estimated chance that an absent k-mer is reported.
    pub error_rate: f64,
}

impl FilterInfo {
    /// Describes a filter. This reads all of it.
    pub fn of(filter: &KmerFilter) -> Self {
        let (fill, error_rate) = (filter.load_factor(), filter.estimated_error_rate());
        Self { shape: Shape::new(filter.params(), filter.block_count()), bytes: filter.size_bytes(), fill, error_rate }
    }

    /// Checks and describes a filter file. `-` is standard input.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        load(path.as_ref()).map(|filter| Self::of(&filter))
    }
}

/// Writes the union of filter files to `output`, and returns it.
///
/// The filters must have one [`Shape`], so build them with the same [`Size`](crate::Size).
pub fn merge(filters: &[PathBuf], output: impl AsRef<Path>) -> Result<KmerFilter, Error> {
    let output = output.as_ref();
    let [first, others @ ..] = filters else { return Err(Error::Options("there is no filter to merge".to_owned())) };
    check_distinct(filters.iter().map(PathBuf::as_path), [output])?;
    let thread_count = count_cores();
    let file = create(output, thread_count)?;
    let mut union = load(first)?;
    for other in others {
        union = union.merge_file(readable(other)).map_err(|cause| match cause {
            rankwire_bloom::Error::Mismatch { .. } => {
                Error::Unmergeable { first: first.display().to_string(), other: other.display().to_string(), cause }
            }
            _ => cause.into(),
        })?;
    }
    FilterStatistics::of(&union).check_useful("the merged filter")?;
    FilterOutput::new(file, union.params(), union.block_count()).save(&union, thread_count)?;
    Ok(union)
}

pub(crate) fn open(path: &Path) -> Result<FilterFile, Error> {
    Ok(FilterFile::open(readable(path))?)
}

fn load(path: &Path) -> Result<KmerFilter, Error> {
    Ok(open(path)?.read_filter()?)
}

fn readable(path: &Path) -> &Path {
    if is_standard(path) { Path::new("/dev/stdin") } else { path }
}

/// Opens a filter's file before the work starts, so that a bad path fails at once.
pub(crate) fn create(path: &Path, thread_count: usize) -> Result<Output, Error> {
    // This also keeps `-o *.fa` from replacing the first reference.
    check_output_name(path, &[Content::Filter])?;
    Output::create(path, thread_count)
}
