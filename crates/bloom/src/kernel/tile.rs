//! A hashed tile, and its meeting with the filter's blocks.

use super::lanes::{CHUNK, GROUP, Lanes};
use super::plan::Plan;
use crate::Block;

/// The k-mer positions in a tile. Two tiles, the scratch arrays and the prefetched blocks then fit in 32 KiB of L1.
pub(super) const POSITIONS: usize = 512;
/// The symbols in a tile: the last k-mer needs up to 31 more.
pub(super) const SPAN: usize = POSITIONS + CHUNK;
const WORDS: usize = POSITIONS / 64;

/// A value for each symbol of a tile, and padding for loads at an offset.
#[derive(Clone)]
#[repr(align(64))]
pub(super) struct Row(pub [u32; SPAN + 2 * CHUNK]);

impl Row {
    pub const ZERO: Self = Self([0; SPAN + 2 * CHUNK]);

    /// The `N` values from `start`.
    #[inline(always)]
    pub fn at<const N: usize>(&self, start: usize) -> &[u32; N] {
        self.0[start..start + N].try_into().expect("the slice has N values")
    }

    #[inline(always)]
    pub fn set<const N: usize>(&mut self, start: usize, values: [u32; N]) {
        self.0[start..start + N].copy_from_slice(&values);
    }
}

/// A bit for each k-mer position of a tile, and a word of zeros.
#[derive(Default)]
pub(super) struct Bitmap(pub [u64; WORDS + 1]);

impl Bitmap {
    /// The ones before each word.
    #[inline(always)]
    pub fn totals(&self) -> [u32; WORDS + 1] {
        let mut totals = [0; WORDS + 1];
        for word in 0..WORDS {
            totals[word + 1] = totals[word] + self.0[word].count_ones();
        }
        totals
    }

    /// The ones before `end`.
    #[inline(always)]
    pub fn rank(&self, totals: &[u32; WORDS + 1], end: usize) -> u64 {
        (totals[end / 64] + (self.0[end / 64] & !(u64::MAX << (end % 64))).count_ones()).into()
    }

    /// From 1 to 64 bits from `start`.
    pub fn field(&self, start: usize, len: usize) -> u64 {
        let pair = u128::from(self.0[start / 64 + 1]) << 64 | u128::from(self.0[start / 64]);
        (pair >> (start % 64)) as u64 & u64::MAX >> (64 - len)
    }
}

/// The part of one record that is in a tile.
pub(super) struct Segment {
    pub record: usize,
    /// Its first k-mer's position in the record.
    pub first: usize,
    /// That k-mer's position in the tile.
    pub start: usize,
    pub positions: usize,
}

/// Neighbouring k-mers that share a block, within one word of a [`Bitmap`].
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub block: u32,
    pub start: u16,
    pub kmers: u16,
}

pub(super) struct Tile {
    pub segments: Vec<Segment>,
    /// The k-mers that are not skipped. The runs cover exactly these.
    pub valid: Bitmap,
    pub runs: [Run; POSITIONS],
    pub run_count: usize,
    /// For each four hashes, every s-mer's [`Spots`](super::lanes::Spots).
    pub spots: Vec<Row>,
}

impl Tile {
    pub fn new(plan: &Plan) -> Self {
        let spots = vec![Row::ZERO; plan.params.hashes() / 4];
        Self { segments: Vec::new(), valid: Bitmap::default(), runs: [Run::default(); POSITIONS], run_count: 0, spots }
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs[..self.run_count]
    }

    /// The bits that a run sets in its block.
    #[inline(always)]
    pub fn masks(&self, lanes: impl Lanes, plan: &Plan, run: &Run) -> [u64; 4] {
        let mut masks = [0; 4];
        let end = usize::from(run.start + run.kmers) + plan.params.smers() - 1;
        if let [spots] = &self.spots[..]
            && end - usize::from(run.start) <= GROUP
        {
            lanes.add_spots(&mut masks, spots.at(usize::from(run.start) % POSITIONS), end - usize::from(run.start));
            return masks;
        }
        for spots in &self.spots {
            let mut start = usize::from(run.start);
            while start < end {
                lanes.add_spots(&mut masks, spots.at(start), GROUP.min(end - start));
                start += GROUP;
            }
        }
        masks
    }

    /// The k-mers that are in the filter.
    #[inline(always)]
    pub fn probe(&self, lanes: impl Lanes, plan: &Plan, blocks: &[Block]) -> Bitmap {
        let (extra, smers, spots) = (plan.params.smers() - 1, plan.smers, &self.spots[0]);
        // The longest run that one probe and two shifts settle.
        let short = if self.spots.len() == 1 && extra < 4 { GROUP - extra } else { 0 };
        let (mut found, mut word, mut any_long) = (Bitmap::default(), 0, short == 0);
        if short > 0 {
            for run in self.runs() {
                let (start, kmers) = (usize::from(run.start) % POSITIONS, usize::from(run.kmers));
                let present = lanes.present(&blocks[run.block as usize], spots.at(start), GROUP.min(kmers + extra));
                // Stray bits past a run's end are overwritten by the next run, or lie on skipped k-mers.
                word = word & !(u64::MAX << (start % 64)) | smers.starts::<2>(present.into()) << (start % 64);
                found.0[start / 64] = word;
                any_long |= kmers > short;
            }
        }
        if any_long {
            for run in self.runs() {
                let (start, kmers) = (usize::from(run.start) % POSITIONS, usize::from(run.kmers));
                if kmers > short {
                    let hits = self.probe_any(lanes, plan, &blocks[run.block as usize], start, kmers);
                    let own = u64::MAX >> (64 - kmers) << (start % 64);
                    found.0[start / 64] = found.0[start / 64] & !own | hits << (start % 64) & own;
                }
            }
        }
        for (found, valid) in found.0.iter_mut().zip(self.valid.0) {
            *found &= valid;
        }
        found
    }

    /// The hits of any run, with arbitrary bits above them.
    #[inline(always)]
    fn probe_any(&self, lanes: impl Lanes, plan: &Plan, block: &Block, start: usize, kmers: usize) -> u64 {
        let (mut hits, mut done) = (0, 0);
        // The s-mers of 32 k-mers fit in a word.
        while done < kmers {
            let smers = (kmers - done).min(32) + plan.params.smers() - 1;
            let (mut present, mut group) = (0, 0);
            while group < smers {
                let mut all = u32::MAX;
                for spots in &self.spots {
                    all &= lanes.present(block, spots.at(start + done + group), GROUP.min(smers - group));
                }
                present |= u64::from(all) << group;
                group += GROUP;
            }
            hits |= u64::from(plan.smers.starts::<5>(present) as u32) << done;
            done += 32;
        }
        hits
    }
}
