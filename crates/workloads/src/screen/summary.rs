//! What a screening reports.

use std::ops::AddAssign;

use serde::Serialize;

use crate::files::Output;
use crate::{Device, Error, Shape};

/// Counts over the whole input. Each read of a pair is a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// Records read.
    pub records_in: u64,
    /// Records kept.
    pub records_out: u64,
    /// Letters read.
    pub bases_in: u64,
    /// Letters kept.
    pub bases_out: u64,
    /// K-mers looked up: those that hold only the alphabet's letters.
    pub kmers: u64,
    /// K-mers found.
    pub kmer_hits: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.records_in += other.records_in;
        self.records_out += other.records_out;
        self.bases_in += other.bases_in;
        self.bases_out += other.bases_out;
        self.kmers += other.kmers;
        self.kmer_hits += other.kmer_hits;
    }
}

/// The settings that decided a screening's result.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ScreenParameters {
    /// The filter's.
    #[serde(flatten)]
    pub filter: Shape,
    /// Whether the reads that do not match were kept.
    pub deplete: bool,
    /// Whether reads were kept in pairs.
    pub paired: bool,
    /// The absolute threshold, if one was given.
    pub min_hits: Option<u64>,
    /// The relative threshold, if one was given.
    pub min_fraction: Option<f64>,
}

/// A finished screening. It serializes as the JSON of `--summary`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ScreenSummary {
    /// The counts.
    #[serde(flatten)]
    pub totals: Totals,
    /// The settings.
    pub parameters: ScreenParameters,
    /// The ranks that took part, in all processes.
    pub ranks: usize,
    /// What rank 0's queries ran on: never [`Device::Auto`].
    pub device: Device,
    /// The SIMD level of rank 0's CPU.
    pub simd: String,
    /// The time taken, loading the filter included.
    pub seconds: f64,
}

impl ScreenSummary {
    pub(super) fn write(&self, output: &mut Output) -> Result<(), Error> {
        let json = serde_json::to_string_pretty(self).map_err(|cause| output.error(cause.into()))?;
        output.write_text((json + "\n").as_bytes())
    }
}
