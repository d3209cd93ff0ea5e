//! Inserts and queries one file on the caller's thread, with no ranks.

use std::path::Path;

use rankwire_bloom::{Hits, KmerFilter, Params};

use crate::Error;
use crate::build::Count;
use crate::fastx::{Batch, BatchLayout, Pairing, Part, Source, record_name};
use crate::files::Input;

/// One record's result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecordHits {
    /// The first word of its header.
    pub name: Vec<u8>,
    /// Its length.
    pub bases: u64,
    /// Its k-mers, and how many of them are in the filter.
    pub hits: Hits,
}

impl RecordHits {
    /// Adds a part of a record. The first part brings the name.
    pub(crate) fn add(&mut self, batch: &Batch, part: &Part, hits: Hits) {
        if part.is_first {
            record_name(batch.text(part)).clone_into(&mut self.name);
            (self.bases, self.hits) = Default::default();
        }
        self.bases += part.letters as u64;
        self.hits += hits;
    }
}

fn open(path: &Path, params: Params) -> Result<(Input, Source), Error> {
    let (input, layout) = (Input::new(path)?, BatchLayout::new(params, Pairing::Single));
    let source = Source::new(std::slice::from_ref(&input), layout, 1, Default::default());
    Ok((input, source))
}

/// Inserts the k-mers of a FASTA or FASTQ file, plain or compressed, and returns their number.
///
/// A file with none is an error. After any other error the filter may hold a part of the file.
pub fn insert_file(filter: &mut KmerFilter, path: impl AsRef<Path>) -> Result<u64, Error> {
    let (input, source) = open(path.as_ref(), *filter.params())?;
    let (mut batch, count) = (Batch::default(), Count::default());
    while source.fill(&mut batch)?.is_some() {
        count.add(&batch, filter.insert_batch(&batch.letters, &batch.spans));
    }
    count.usable_kmers(&input, filter.params())
}

/// Calls `each` with the result for every record of a FASTA or FASTQ file, in order.
pub fn query_file(filter: &KmerFilter, path: impl AsRef<Path>, mut each: impl FnMut(&RecordHits)) -> Result<(), Error> {
    let (_, source) = open(path.as_ref(), *filter.params())?;
    let (mut batch, mut hits, mut record) = (Batch::default(), Vec::new(), RecordHits::default());
    while source.fill(&mut batch)?.is_some() {
        filter.query_batch(&batch.letters, &batch.spans, &mut hits);
        for (index, (part, &hits)) in batch.parts.iter().zip(&hits).enumerate() {
            record.add(&batch, part, hits);
            if index < batch.whole || batch.closes {
                each(&record);
            }
        }
    }
    Ok(())
}
