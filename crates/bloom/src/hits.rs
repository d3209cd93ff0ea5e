//! What a query returns, and when that makes a read a match.

use std::iter::Sum;
use std::ops::{Add, AddAssign};

use crate::Params;

/// The result for one record. Add the results of a record's pieces, or of a pair's mates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hits {
    /// The k-mers found in the filter.
    pub hits: u64,
    /// The k-mers looked up: those made of the alphabet's letters only.
    pub kmers: u64,
}

impl Add for Hits {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { hits: self.hits + other.hits, kmers: self.kmers + other.kmers }
    }
}

impl AddAssign for Hits {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Hits {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

/// One bit for each k-mer position of a sequence. A skipped k-mer's bit is clear.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KmerHits {
    pub(crate) words: Vec<u64>,
    pub(crate) len: usize,
    pub(crate) kmers: u64,
}

impl KmerHits {
    pub(crate) fn new(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(64)], len, kmers: 0 }
    }

    /// The number of k-mer positions.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the sequence is shorter than one k-mer.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether each position's k-mer was found, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = bool> + '_ {
        (0..self.len).map(|position| self.words[position / 64] >> (position % 64) & 1 == 1)
    }

    /// The bits: position `i` is bit `i % 64` of word `i / 64`.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// The counts for the whole sequence.
    pub fn total(&self) -> Hits {
        Hits { hits: self.words.iter().map(|word| u64::from(word.count_ones())).sum(), kmers: self.kmers }
    }
}

/// How many hits make a read, or a pair, a match. A read with no hit never matches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatchRule(Rule);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Fixed { hits: u64, fraction: f64 },
    Default { window: u64 },
}

impl MatchRule {
    /// The default rule. False positives come in runs of up to `w` k-mers that share a block, so it asks for more
    /// than one run of a short read, rising to more than two runs plus 1% of a long read's `n` k-mers:
    /// `w + 1 + min(n / 40, w + n / 100)`. A read with fewer k-mers than that must hit with all of them.
    pub fn for_params(params: &Params) -> Self {
        Self(Rule::Default { window: params.window() as u64 })
    }

    /// At least `hits` k-mers must be found, and at least `fraction` (from 0 to 1) of those looked up.
    pub fn at_least(hits: u64, fraction: f64) -> Self {
        Self(Rule::Fixed { hits, fraction })
    }

    /// The hits needed among `kmers` k-mers.
    #[inline]
    pub fn required(&self, kmers: u64) -> u64 {
        let hits = match self.0 {
            // The factor undoes rounding, as in 0.07 * 100 = 7.000000000000001.
            Rule::Fixed { hits, fraction } => hits.max((fraction * kmers as f64 * (1.0 - 1e-15)).ceil() as u64),
            Rule::Default { window } => (window + 1 + (kmers / 40).min(window + kmers / 100)).min(kmers),
        };
        hits.max(1)
    }

    /// Whether a read with this result matches.
    #[inline]
    pub fn matches(&self, result: Hits) -> bool {
        result.hits >= self.required(result.kmers)
    }
}
