//! The k-mer filter in plain scalar code, one k-mer at a time. It defines the file format: every SIMD and GPU kernel
//! must give the same bits.
//!
//! An n-mer is an integer whose lowest bits are its first symbol's code.

use crate::{Block, KmerHits, Params};

/// In [`order`], the multiplier of an m-mer's first word.
pub const ORDER_FIRST: u32 = 0x9e37_79b1;
/// In [`order`], the multiplier of an m-mer's last word.
pub const ORDER_LAST: u32 = 0xc2b2_ae3d;
/// In [`order`], the constant added.
pub const ORDER_OFFSET: u32 = 0x7f4a_7c15;
/// In [`block_index`], the multiplier that spreads the least orders, which are biased low.
pub const BLOCK_SPREAD: u32 = 0x85eb_ca6b;
/// In [`smer_hash`], what an s-mer's first word is XORed with.
pub const SMER_FIRST: u32 = 0x2d35_8dcc;
/// In [`smer_hash`], what an s-mer's last word is XORed with.
pub const SMER_LAST: u32 = 0x8bb8_4b93;

/// The lowest and the highest 32 of an n-mer's `bits` bits. They overlap unless it has 64.
fn words(nmer: u64, bits: usize) -> (u32, u32) {
    (nmer as u32, (nmer << (64 - bits) >> 32) as u32)
}

/// The reverse complement of `n` bases.
pub fn reverse_complement(nmer: u64, n: usize) -> u64 {
    (0..n).fold(0, |reverse, index| reverse << 2 | (nmer >> (2 * index) & 3 ^ 2))
}

/// An m-mer's place in the order that picks minimizers.
pub fn order(params: &Params, mmer: u64) -> u32 {
    let bits = params.m() * params.alphabet().bits();
    let strand = |mmer| {
        let (first, last) = words(mmer, bits);
        let rest = if bits > 32 { last.wrapping_mul(ORDER_LAST) } else { 0 };
        first.wrapping_mul(ORDER_FIRST).wrapping_add(rest).wrapping_add(ORDER_OFFSET)
    };
    let reverse = if params.alphabet().both_strands() { strand(reverse_complement(mmer, params.m())) } else { 0 };
    strand(mmer).max(reverse)
}

/// The block, of `blocks`, for a k-mer whose m-mers' least [`order`] is `least`.
#[inline(always)]
pub fn block_index(least: u32, blocks: u32) -> usize {
    ((u64::from(least.wrapping_mul(BLOCK_SPREAD)) * u64::from(blocks)) >> 32) as usize
}

/// An s-mer's base hash, from which [`Block::bit_position`] takes its bits.
pub fn smer_hash(params: &Params, smer: u64) -> u64 {
    let strand = |smer| {
        let (first, last) = words(smer, params.s() * params.alphabet().bits());
        u64::from(first ^ SMER_FIRST) * u64::from(last ^ SMER_LAST)
    };
    let reverse = if params.alphabet().both_strands() { strand(reverse_complement(smer, params.s())) } else { 0 };
    let sum = strand(smer).wrapping_add(reverse);
    sum ^ sum >> 40
}

/// The n-mers within a k-mer.
fn parts(params: &Params, kmer: u64, n: usize) -> impl Iterator<Item = u64> {
    let bits = params.alphabet().bits();
    (0..=params.k() - n).map(move |start| kmer >> (start * bits) & u64::MAX >> (64 - n * bits))
}

/// A k-mer's block, of `blocks`.
pub fn kmer_block(params: &Params, kmer: u64, blocks: u32) -> usize {
    block_index(parts(params, kmer, params.m()).map(|mmer| order(params, mmer)).fold(u32::MAX, u32::min), blocks)
}

/// The bits that a k-mer sets in its block.
pub fn kmer_masks(params: &Params, kmer: u64) -> [u64; 4] {
    let mut masks = [0; 4];
    for smer in parts(params, kmer, params.s()) {
        Block::add_masks(smer_hash(params, smer), params.hashes(), &mut masks);
    }
    masks
}

/// The k-mer at each position of a sequence, or `None` where it is skipped.
pub fn kmers(params: &Params, sequence: &[u8]) -> Vec<Option<u64>> {
    let codes: Vec<Option<u8>> = params.alphabet().encode(sequence).collect();
    let append = |high: u64, code: &Option<u8>| Some(high << params.alphabet().bits() | u64::from((*code)?));
    codes.windows(params.k()).map(|kmer| kmer.iter().rev().try_fold(0, append)).collect()
}

/// Inserts a sequence's k-mers into a filter's blocks, and returns how many were not skipped.
pub fn insert(params: &Params, blocks: &mut [Block], sequence: &[u8]) -> u64 {
    let mut inserted = 0;
    for kmer in kmers(params, sequence).into_iter().flatten() {
        blocks[kmer_block(params, kmer, blocks.len() as u32)].insert(&kmer_masks(params, kmer));
        inserted += 1;
    }
    inserted
}

/// Looks up a sequence's k-mers in a filter's blocks.
pub fn query(params: &Params, blocks: &[Block], sequence: &[u8]) -> KmerHits {
    let mut hits = KmerHits::new(params.positions(sequence.len()));
    for (position, kmer) in kmers(params, sequence).into_iter().enumerate() {
        let Some(kmer) = kmer else { continue };
        let found = blocks[kmer_block(params, kmer, blocks.len() as u32)].contains(&kmer_masks(params, kmer));
        hits.words[position / 64] |= u64::from(found) << (position % 64);
        hits.kmers += 1;
    }
    hits
}
