//! Random choices that are the same in every build and on every machine.

use std::ops::Range;

use rankwire_core::stable_hash;

pub(crate) struct SeededRng {
    seed: u64,
    sample_count: u64,
}

impl SeededRng {
    pub fn new(seed: u64) -> SeededRng {
        SeededRng { seed, sample_count: 0 }
    }

    /// A number in `range`, or the start of an empty one.
    pub fn sample_range(&mut self, range: Range<u64>) -> u64 {
        self.sample_count += 1;
        let sample = u128::from(stable_hash(&[self.seed, self.sample_count]));
        range.start + ((sample * u128::from(range.end.saturating_sub(range.start))) >> 64) as u64
    }

    pub fn sample_index(&mut self, len: usize) -> usize {
        self.sample_range(0..len as u64) as usize
    }

    pub fn sample_bool(&mut self) -> bool {
        self.sample_index(2) == 0
    }

    /// A number in `1..=most`, with each of the top `octaves` powers of two as likely as any other.
    pub fn sample_log_uniform(&mut self, most: u64, octaves: u64) -> u64 {
        let top = most >> self.sample_range(0..octaves);
        self.sample_range(top / 2..top) + 1
    }
}
