//! The one step of a job that touches the filter. Another device plugs in here.

use std::ops::Range;
use std::sync::Arc;

use rankwire_bloom::{ConcurrentFilter, Hits, KmerFilter, MatchRule, Params};

use crate::Error;

/// A batch, as an engine sees it.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub(crate) letters: &'a [u8],
    /// The records, which lie end to end from the first letter.
    pub(crate) spans: &'a [Range<usize>],
    /// Whether a record's counts may be partial, so long as the job's rule makes the same of them.
    pub(crate) verdicts_suffice: bool,
}

/// Applies a filter to batches. All the ranks of a process share one, and call it at the same time.
pub(crate) trait Engine: Send + Sync + 'static {
    /// Replaces the contents of `hits` with the result.
    fn apply(&self, work: Work<'_>, hits: &mut Vec<Hits>) -> impl Future<Output = Result<(), Error>> + Send;

    /// How many batches each rank should hand over without waiting.
    fn batches_in_flight(&self) -> usize {
        1
    }
}

/// Inserts batches. Its result is a single count of the k-mers in the batch.
pub(crate) struct Inserter(ConcurrentFilter);

impl Inserter {
    pub(crate) fn new(params: Params, blocks: u32) -> Result<Self, Error> {
        Ok(Self(KmerFilter::new(params, blocks)?.into_concurrent()))
    }

    pub(crate) fn finish(self) -> KmerFilter {
        self.0.finish()
    }
}

impl Engine for Inserter {
    async fn apply(&self, work: Work<'_>, hits: &mut Vec<Hits>) -> Result<(), Error> {
        hits.clear();
        hits.push(Hits { hits: 0, kmers: self.0.insert_batch(work.letters, work.spans) });
        Ok(())
    }
}

/// Counts each record's hits.
pub(crate) struct Counter {
    filter: Arc<KmerFilter>,
    rule: MatchRule,
}

impl Counter {
    pub(crate) fn new(filter: Arc<KmerFilter>, rule: MatchRule) -> Self {
        Self { filter, rule }
    }
}

impl Engine for Counter {
    async fn apply(&self, work: Work<'_>, hits: &mut Vec<Hits>) -> Result<(), Error> {
        if work.verdicts_suffice {
            self.filter.screen_batch(work.letters, work.spans, 1, &self.rule, hits);
        } else {
            self.filter.query_batch(work.letters, work.spans, hits);
        }
        Ok(())
    }
}
