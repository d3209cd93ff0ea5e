//! Bloom filter jobs that run on rankwire's ranks: the library behind `rankwire bloom`.
//!
//! [`Build`] makes a k-mer filter from references, and [`Screen`] keeps or drops the reads that match one:
//!
//! ```
//! use std::sync::Arc;
//!
//! use rankwire_runtime::World;
//! use rankwire_workloads::{Build, BuildOptions, Reads, Screen, ScreenOptions};
//!
//! # let dir = tempfile::tempdir()?;
//! # let [host, reads, clean] = ["host.fa", "reads.fa", "clean.fa.gz"].map(|name| dir.path().join(name));
//! # let genome = "GATTACAGGCTTAACCGGTATCGATCGGATTTACGCGATAGCTAGCTTAGGCATCGA";
//! # std::fs::write(&host, format!(">host\n{genome}\n"))?;
//! # std::fs::write(&reads, format!(">a\n{}\n>b\n{}\n", &genome[3..], "AACCT".repeat(10)))?;
//! let options = BuildOptions { references: vec![host], ..Default::default() };
//! let built = Build::new(options).run_on(World::threads(2))?.expect("this process has rank 0");
//!
//! let options = ScreenOptions { reads: Reads::Single(reads), output: Some(clean), deplete: true, ..Default::default() };
//! let summary = Screen::with_filter(Arc::new(built.filter), options).run_on(World::threads(2))?.unwrap();
//! assert_eq!((summary.totals.records_in, summary.totals.records_out), (2, 1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A program that already has ranks calls [`Build::run`] or [`Screen::run`] on each of them. [`insert_file`] and
//! [`query_file`] need no ranks, and nor do [`merge`] and [`FilterInfo`].
//!
//! For joins, [`union_across_ranks`] gives every rank a key filter with the keys of all.

#![deny(unsafe_code)]

mod build;
mod device;
mod engine;
mod error;
mod fastx;
mod files;
mod filters;
mod one_file;
mod screen;
mod spread;
mod sync;
mod union;

pub use build::{Build, BuildOptions, BuildSummary, Built, Size};
pub use device::Device;
pub use error::Error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use fastx::assert_readers_agree;
pub use files::Progress;
pub use filters::{FilterInfo, Shape, merge};
pub use one_file::{RecordHits, insert_file, query_file};
pub use screen::{Reads, Screen, ScreenOptions, ScreenParameters, ScreenSummary, Totals};
pub use union::union_across_ranks;
