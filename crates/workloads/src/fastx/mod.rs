//! FASTA and FASTQ, read in batches of bounded size.
//!
//! The parser is our own because needletail, seq_io, paraseq and noodles all take a FASTQ record to be four lines, and
//! so cannot read wrapped FASTQ. They also hold a whole record in memory, except for noodles' FASTA reader, which
//! drops the text that we must write back; this one can stop in mid-line, and says where each record's text lies.

mod batch;
mod mates;
mod parallel;
mod parser;
mod prediction;
mod quality;
mod record_index;
mod source;
mod stream;
#[cfg(test)]
mod tests;

pub(crate) use batch::{Batch, BatchLayout, Part};
pub(crate) use mates::{Pairing, detect_interleaving};
#[cfg(feature = "fuzzing")]
pub use parallel::comparison::assert_readers_agree;
pub(crate) use parser::{excerpt, record_name};
pub(crate) use source::Source;
