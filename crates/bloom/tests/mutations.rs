//! Filter files changed at random. This is a program of its own so that its peak memory is the reader's.
//!
//! The fuzz target `filter_files` includes this file for its public functions.

use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rankwire_bloom::{Alphabet, KmerFilter, Params};

const TEXT: &[u8] = b"GATTACAGGCTTAACCGGTATCGATCGGATTTACGCGATAGCTAGCTTAGGCATCGA";

fn bytes_of(filter: &KmerFilter) -> Vec<u8> {
    let mut bytes = Vec::new();
    filter.write_to(&mut bytes).unwrap();
    bytes
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut SmallRng) {
    // Mostly the block count and the parameters, then the alphabet's table, and then anything.
    let part = [12..21, 16..21, 32..160, 0..bytes.len()].choose(rng).unwrap().clone();
    let at = rng.random_range(part);
    match rng.random_range(0..8) {
        0 => bytes.truncate(at.max(160)),
        1 => bytes.insert(at, rng.random()),
        2 => bytes[at] = 0xff,
        3 => bytes[at] = rng.random(),
        _ => bytes[at] = rng.random_range(0..34),
    }
}

/// With a right checksum, only the header's own checks stand between the file and the kernels.
pub fn repair_checksum(bytes: &mut [u8]) {
    if let Some((body, checksum)) = bytes.split_last_chunk_mut() {
        *checksum = crc32fast::hash(body).to_le_bytes();
    }
}

/// Checks that `bytes` are refused or usable, alike from a file, from a pipe and in a merge into `filter`. They must
/// fit a pipe's buffer. Returns whether they were loaded.
pub fn check_file(bytes: &[u8], filter: KmerFilter) -> bool {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(bytes).unwrap();
    drop(writer);
    let loaded = KmerFilter::load(&file).ok();
    assert_eq!(KmerFilter::load(format!("/dev/fd/{}", reader.as_raw_fd())).ok(), loaded);
    let is_mergeable = |it: &KmerFilter| (it.params(), it.block_count()) == (filter.params(), filter.block_count());
    let expects_merge = loaded.as_ref().is_some_and(is_mergeable);
    assert_eq!(filter.merge_file(&file).is_ok(), expects_merge);

    let Some(mut loaded) = loaded else { return false };
    assert_eq!(bytes_of(&loaded), bytes);
    assert_eq!(loaded.insert(TEXT), loaded.query(TEXT).hits);
    true
}

fn peak_kibibytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_changed_file_is_refused_or_usable_and_never_takes_much_memory() {
    let alphabets = [Alphabet::Dna, Alphabet::Protein, Alphabet::Triplet, Alphabet::custom("AG,C,T,a").unwrap()];
    let mut rng = SmallRng::seed_from_u64(1);
    let mut outcomes = [0; 2];
    for alphabet in alphabets.into_iter().cycle().take(2000) {
        let mut filter = KmerFilter::new(Params::with_defaults(alphabet, None, None, None, None).unwrap(), 3).unwrap();
        filter.insert(TEXT);
        let mut bytes = bytes_of(&filter);
        (0..rng.random_range(1..4)).for_each(|_| mutate(&mut bytes, &mut rng));
        if rng.random_bool(0.8) {
            repair_checksum(&mut bytes);
        }
        outcomes[usize::from(check_file(&bytes, filter))] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?} were refused and loaded");
    assert!(peak_kibibytes() < 64 << 10);
}
