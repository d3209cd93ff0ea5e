//! Deciding whether reads match from as few of their k-mers as will do.

use std::ops::Range;

use crate::{Hits, KmerFilter, MatchRule};

/// The reads taken through their rounds together, few enough that their text stays in cache between rounds.
const READS: usize = 2048;

impl KmerFilter {
    /// As [`query_batch`](Self::query_batch), but faster, for callers that need only [`MatchRule::matches`].
    ///
    /// Each `mates` records in a row are one read: 1 for single reads, 2 for pairs. A read's lookups stop once the rest
    /// of it cannot change `rule`'s answer, and the positions left count as k-mers that missed. So the counts are
    /// partial, but `rule` gives the same answer for the sum of a read's counts as it would for the full ones.
    ///
    /// # Panics
    ///
    /// If `mates` is 0 or does not divide the number of records.
    pub fn screen_batch(
        &self,
        text: &[u8],
        records: &[Range<usize>],
        mates: usize,
        rule: &MatchRule,
        hits: &mut Vec<Hits>,
    ) {
        assert!(
            mates > 0 && records.len().is_multiple_of(mates),
            "{} records are not sets of {mates} mates",
            records.len()
        );
        let params = self.params();
        hits.clear();
        hits.extend(
            records.iter().map(|record| Hits { hits: 0, kmers: params.positions(text[record.clone()].len()) as u64 }),
        );

        let (width, overlap) = (params.alphabet().width(), params.overlap());
        let (mut open, mut pieces, mut owners, mut found) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (records, hits) in records.chunks(READS * mates).zip(hits.chunks_mut(READS * mates)) {
            let positions = |record: &Range<usize>| params.positions(record.len());
            open.extend(records.chunks(mates).enumerate().map(|(read, mates)| Progress {
                first: read * mates.len(),
                done: 0,
                left: mates.iter().map(positions).sum(),
            }));
            while !open.is_empty() {
                open.retain_mut(|read| {
                    let mates = read.first..read.first + mates;
                    let step = read.next_step(hits[mates.clone()].iter().copied().sum(), rule, params.k());
                    // The mates' positions are numbered end to end.
                    let (mut from, mut to) = (read.done, read.done + step);
                    for mate in mates {
                        let (start, len) = (records[mate].start, positions(&records[mate]));
                        if from < to.min(len) {
                            pieces.push(start + from * width..start + to.min(len) * width + overlap);
                            owners.push(mate);
                        }
                        (from, to) = (from.saturating_sub(len), to.saturating_sub(len));
                    }
                    (read.done, read.left) = (read.done + step, read.left - step);
                    step > 0 && read.left > 0
                });
                self.query_batch(text, &pieces, &mut found);
                for ((piece, mate), found) in pieces.drain(..).zip(owners.drain(..)).zip(&found) {
                    hits[mate].hits += found.hits;
                    hits[mate].kmers -= positions(&piece) as u64 - found.kmers;
                }
            }
        }
    }
}

/// How far an undecided read has got.
struct Progress {
    /// Its first record.
    first: usize,
    /// The positions looked up.
    done: usize,
    left: usize,
}

impl Progress {
    /// The positions to look up next, or 0 if the read is decided. `counts.kmers` includes those left.
    ///
    /// A rule never asks for fewer hits of more k-mers, nor for more than one further hit for each further k-mer.
    /// So skipped k-mers among those left can overturn neither answer.
    #[inline]
    fn next_step(&self, counts: Hits, rule: &MatchRule, k: usize) -> usize {
        let needed = rule.required(counts.kmers).saturating_sub(counts.hits);
        if needed == 0 || needed > self.left as u64 {
            return 0;
        }
        let (needed, left) = (needed as usize, self.left);
        // Each step hashes `k` symbols more than it looks up, so it pays only if it may save several times that.
        let step = match (self.done, counts.hits) {
            (0, _) if left < 2 * k + needed => left,
            // Most matching reads show it at once.
            (0, _) => needed.max(left / 8),
            // This one looks unrelated: just enough misses to rule it out.
            (_, 0) => left + 1 - needed,
            // This one looks related: enough to get past a sequencing error.
            (done, _) => done.max(k + needed),
        };
        step.min(left)
    }
}
