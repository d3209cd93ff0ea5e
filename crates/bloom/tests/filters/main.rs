//! The filters, through their public API.

mod accuracy;
mod files;
mod kernels;
mod keys;
mod kmers;
mod released_files;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

fn random_text(letters: &[u8], len: usize, seed: u64) -> Vec<u8> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| letters[rng.random_range(0..letters.len())]).collect()
}

fn dna(len: usize, seed: u64) -> Vec<u8> {
    random_text(b"ACGT", len, seed)
}

fn reverse_complement(sequence: &[u8]) -> Vec<u8> {
    let complement = |base: &u8| match base.to_ascii_uppercase() {
        b'A' => b'T',
        b'C' => b'G',
        b'G' => b'C',
        b'T' | b'U' => b'A',
        _ => b'N',
    };
    sequence.iter().rev().map(complement).collect()
}
