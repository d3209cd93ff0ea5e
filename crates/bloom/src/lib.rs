//! Bloom filters for sequences and for join keys, with SIMD kernels chosen at run time.
//!
//! A [`KmerFilter`] holds the k-mers of a reference, and counts how many of a read's k-mers are among them:
//!
//! ```
//! use rankwire_bloom::{DEFAULT_ERROR_RATE, KmerFilter, MatchRule, Params};
//!
//! let genome = b"GATTACAGGCTTAACCGGTATCGATCGGATTTACGCGATAGCTAGCTTAGGCATCGA";
//! let mut filter = KmerFilter::with_capacity(Params::default(), genome.len() as u64, DEFAULT_ERROR_RATE)?;
//! filter.insert(genome);
//!
//! let hits = filter.query(&genome[5..50]);
//! assert_eq!((hits.hits, hits.kmers), (15, 15));
//! assert!(MatchRule::for_params(filter.params()).matches(hits));
//! # Ok::<(), rankwire_bloom::Error>(())
//! ```
//!
//! Sequences are bare letters, with no line breaks. Threads fill one filter through a [`ConcurrentFilter`].
//! The [`mod@reference`] module defines the hashes in plain scalar code.
//! A [`KeyFilter`] thins a table before a join.

mod alphabet;
mod block;
mod error;
mod file;
mod filter;
mod hits;
mod kernel;
mod key;
mod memory;
mod params;
pub mod reference;
mod screen;
mod sizing;

pub use alphabet::{Alphabet, Letters, Packed};
pub use block::Block;
pub use error::{Error, Result};
pub use file::{FileEnvelope, FilterFile};
pub use filter::{ConcurrentFilter, KmerFilter};
pub use hits::{Hits, KmerHits, MatchRule};
pub use key::{Key, KeyFilter, KeyHash};
pub use params::Params;
pub use rankwire_numeric::SimdLevel;
pub use sizing::{DEFAULT_ERROR_RATE, ErrorRateSample};
