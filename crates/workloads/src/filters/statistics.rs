//! Refuses filters that would match nothing or nearly anything.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_bloom::{Block, Hits, KmerFilter, Params};

use super::{MAX_ERROR_RATE, Shape};
use crate::Error;

/// Past this error rate most long reads match whatever they hold. The gap allows for the error of the estimate.
const TOO_FULL: f64 = 2.0 * MAX_ERROR_RATE;

/// What shows whether a filter is of use. Both devices compute the same values.
pub(crate) struct FilterStatistics {
    pub(crate) params: Params,
    pub(crate) block_count: u32,
    pub(crate) is_empty: bool,
    pub(crate) error_rate: f64,
    /// The result for [`generate_random_text`]. With a small k, random text matches without any false positive.
    pub(crate) random_hits: Hits,
}

impl FilterStatistics {
    pub(crate) fn of(filter: &KmerFilter) -> Self {
        Self {
            params: *filter.params(),
            block_count: filter.block_count(),
            is_empty: filter.words().iter().all(|&word| word == 0),
            error_rate: filter.estimated_error_rate(),
            random_hits: filter.query(&generate_random_text(filter.params())),
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        Shape::new(&self.params, self.block_count)
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.block_count as usize * size_of::<Block>()
    }

    /// Refuses a useless filter, which the error calls `name`.
    pub(crate) fn check_useful(&self, name: &str) -> Result<(), Error> {
        let reason = if self.is_empty {
            "is empty, and would match nothing; build it from a reference".to_owned()
        } else if self.error_rate > TOO_FULL {
            format!(
                "is too full to be of use: it reports {:.0}% of absent k-mers; make it larger than {} bytes, \
                 or let it be sized from the references",
                100.0 * self.error_rate,
                self.size_bytes()
            )
        } else if self.random_hits.hits > self.random_hits.kmers / 2 {
            format!("holds most of all possible {}-mers, and would match any read; use a larger k", self.params.k())
        } else {
            return Ok(());
        };
        Err(Error::Useless { filter: name.to_owned(), reason })
    }
}

/// A fixed sequence of uniformly drawn letters of the alphabet.
pub(crate) fn generate_random_text(params: &Params) -> Vec<u8> {
    let alphabet = params.alphabet();
    let mut letters: Vec<u8> = (0..128).filter(|&letter| alphabet.code(letter).is_some()).collect();
    letters.sort_by_key(|&letter| alphabet.code(letter));
    letters.dedup_by_key(|letter| alphabet.code(*letter));
    let mut random = SmallRng::seed_from_u64(0x7261_6e6b_7769_7265);
    (0..4096).map(|_| letters[random.random_range(..letters.len())]).collect()
}
