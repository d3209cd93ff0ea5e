//! The vectorised inserts and queries.
//!
//! Input is cut into tiles of a few hundred k-mer positions, small enough for the L1 cache. A tile goes through passes
//! that each do one thing to every position ([`hash`]), and comes out as a list of runs, each a block and the k-mers
//! that share it. The runs' blocks are prefetched while the next tile is hashed, and only then read or written.
//!
//! The arithmetic is plain loops that the compiler vectorises for each SIMD level. The few steps that need byte
//! shuffles are in [`lanes`].

#[cfg(target_arch = "x86_64")]
mod avx2;
mod hash;
pub(crate) mod lanes;
mod plan;
mod source;
mod tile;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::hash::{Ahead, Hasher};
use self::lanes::Lanes;
use self::plan::Plan;
pub(crate) use self::source::Input;
use self::source::Source;
use self::tile::{Bitmap, Tile};
use crate::{Block, Hits, KmerHits, Params, SimdLevel};

/// Evaluates `$body`, compiled for `$level`, with `$lanes` as that level's [`Lanes`].
macro_rules! with_lanes {
    ($level:expr, |$lanes:ident| $body:expr) => {
        'done: {
            #[cfg(target_arch = "x86_64")]
            if let Some($lanes) = $crate::kernel::avx2::Avx2::at($level) {
                break 'done $level.run(
                    #[inline(always)]
                    || $body,
                );
            }
            let $lanes = $crate::kernel::lanes::Portable;
            break 'done $body;
        }
    };
}

/// The blocks that an insert writes.
pub(crate) enum Target<'a> {
    Exclusive(&'a mut [Block]),
    Shared(&'a [[AtomicU64; 4]]),
}

/// Calls `visit` with each tile of the input, once its blocks have been prefetched.
fn for_each_tile(plan: &Plan, blocks: *const [Block], input: Input<'_>, mut visit: impl FnMut(&Tile)) {
    let mut source = Source::new(&plan.params, input);
    let mut hasher = Hasher::new(plan);
    let (mut waiting, mut next) = (&mut Tile::new(plan), &mut Tile::new(plan));
    loop {
        let ahead = Ahead::new(blocks.cast(), waiting.runs());
        let more = source.fill(&mut hasher.symbols, next);
        if more {
            with_lanes!(plan.level, |lanes| hasher.hash(lanes, plan, blocks.len() as u32, next, ahead));
        } else {
            ahead.finish();
        }
        visit(waiting);
        if !more {
            return;
        }
        std::mem::swap(&mut waiting, &mut next);
    }
}

/// Inserts the input's k-mers, and returns their number.
pub(crate) fn insert(params: &Params, level: SimdLevel, mut target: Target<'_>, input: Input<'_>) -> u64 {
    let plan = &Plan::new(params, level);
    let blocks = match &target {
        Target::Exclusive(blocks) => std::ptr::from_ref::<[Block]>(blocks),
        Target::Shared(blocks) => std::ptr::slice_from_raw_parts(blocks.as_ptr().cast(), blocks.len()),
    };
    // Storing is 256 bits wide at either level, and for AVX-512 the compiler adds a needless comparison to each shift.
    let (mut inserted, level) = (0, level.min(SimdLevel::Avx2));
    for_each_tile(plan, blocks, input, |tile| {
        inserted += with_lanes!(level, |lanes| store(lanes, plan, tile, &mut target))
    });
    inserted
}

#[inline(always)]
fn store(lanes: impl Lanes, plan: &Plan, tile: &Tile, target: &mut Target<'_>) -> u64 {
    let mut inserted = 0;
    for run in tile.runs() {
        let masks = tile.masks(lanes, plan, run);
        match target {
            Target::Exclusive(blocks) => blocks[run.block as usize].insert(&masks),
            Target::Shared(blocks) => {
                for (word, mask) in blocks[run.block as usize].iter().zip(masks) {
                    word.fetch_or(mask, Relaxed);
                }
            }
        }
        inserted += u64::from(run.kmers);
    }
    inserted
}

/// Adds to each record's counts.
pub(crate) fn count(params: &Params, level: SimdLevel, blocks: &[Block], input: Input<'_>, hits: &mut [Hits]) {
    let plan = &Plan::new(params, level);
    for_each_tile(plan, blocks, input, |tile| {
        with_lanes!(plan.level, |lanes| tally(tile, &tile.probe(lanes, plan, blocks), hits));
    });
}

#[inline(always)]
fn tally(tile: &Tile, found: &Bitmap, hits: &mut [Hits]) {
    // No k-mer lies between two segments, so each one's counts are the totals at its end less those at the last end.
    let (found_before, valid_before) = (found.totals(), tile.valid.totals());
    let mut last = Hits::default();
    for segment in &tile.segments {
        let end = segment.start + segment.positions;
        let total = Hits { hits: found.rank(&found_before, end), kmers: tile.valid.rank(&valid_before, end) };
        hits[segment.record] += Hits { hits: total.hits - last.hits, kmers: total.kmers - last.kmers };
        last = total;
    }
}

/// Sets each record's bits.
pub(crate) fn mark(params: &Params, level: SimdLevel, blocks: &[Block], input: Input<'_>, hits: &mut [KmerHits]) {
    let plan = &Plan::new(params, level);
    for_each_tile(plan, blocks, input, |tile| {
        let found = with_lanes!(plan.level, |lanes| tile.probe(lanes, plan, blocks));
        for segment in &tile.segments {
            let hits = &mut hits[segment.record];
            let mut done = 0;
            while done < segment.positions {
                let (from, to) = (segment.start + done, segment.first + done);
                let len = (segment.positions - done).min(64 - to % 64);
                hits.words[to / 64] |= found.field(from, len) << (to % 64);
                hits.kmers += u64::from(tile.valid.field(from, len).count_ones());
                done += len;
            }
        }
    });
}

/// Calls `visit` with the block index of each run in a sequence, and the number of k-mers in the run.
pub(crate) fn for_each_run(params: &Params, block_count: u32, sequence: &[u8], mut visit: impl FnMut(u32, u16)) {
    // The address is only ever prefetched, which is harmless without a filter behind it.
    let blocks = std::ptr::slice_from_raw_parts(std::ptr::null(), block_count as usize);
    for_each_tile(&Plan::new(params, SimdLevel::detect()), blocks, Input::Sequence(sequence), |tile| {
        tile.runs().iter().for_each(|run| visit(run.block, run.kmers));
    });
}
