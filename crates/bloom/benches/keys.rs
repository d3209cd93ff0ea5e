//! Times the key filter beside sbbf-rs: `cargo bench -p rankwire-bloom --bench keys [-- LEVEL]`.

use std::hint::black_box;
use std::time::Instant;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_bloom::{Key, KeyFilter, KeyHash, SimdLevel};
use xxhash_rust::xxh64::xxh64;

const BATCH: usize = 8192;
const ROUNDS: usize = 9;

/// Lowers `best` to the nanoseconds a key that `work` takes on the batches of `keys`.
fn time<K>(best: &mut f64, keys: &[K], mut work: impl FnMut(&[K])) {
    let start = Instant::now();
    keys.chunks(BATCH).for_each(|batch| work(black_box(batch)));
    *best = best.min(start.elapsed().as_secs_f64() * 1e9 / keys.len() as f64);
}

fn race<K: Key>(name: &str, level: SimdLevel, bytes: usize, keys: &[K], hash: impl Fn(&K) -> u64) {
    let mut ours = KeyFilter::new((bytes / 32) as u32).expect("the filter fits in memory");
    ours.set_simd_level(level).expect("the CPU has the level");
    let mut theirs = sbbf_rs_safe::Filter::new(8, bytes);
    let (mut our_found, mut their_found) = (Vec::new(), Vec::new());
    let [mut insert, mut query] = [[f64::MAX; 2]; 2];
    let inserted = &keys[..keys.len() / 2];
    for _ in 0..ROUNDS {
        time(&mut insert[0], inserted, |batch| ours.insert_batch(batch));
        time(&mut insert[1], inserted, |batch| batch.iter().for_each(|key| _ = theirs.insert_hash(hash(key))));
        time(&mut query[0], keys, |batch| ours.contains_batch(batch, black_box(&mut our_found)));
        time(&mut query[1], keys, |batch| {
            their_found.clear();
            black_box(&mut their_found).extend(batch.iter().map(|key| theirs.contains_hash(hash(key))));
        });
    }
    assert!(ours.as_bytes() == theirs.as_bytes() && our_found == their_found, "the filters disagree");
    for (work, [ours, theirs]) in [("insert", insert), ("query", query)] {
        println!("{:>7} KiB  {name:<7} {work:<7} {ours:>8.2} {theirs:>8.2} {:>6.2}", bytes >> 10, theirs / ours);
    }
}

fn main() {
    let named = |level: &SimdLevel| std::env::args().any(|argument| argument == level.to_string());
    let level = SimdLevel::available().find(named).unwrap_or_else(SimdLevel::detect);
    println!("{:<28} {:>8} {:>8} {:>6}", format!("ns a key, {level}"), "rankwire", "sbbf-rs", "ratio");
    let mut rng = SmallRng::seed_from_u64(1);
    for (bytes, count) in [(32 << 10, 1 << 15), (512 << 10, 1 << 19), (16 << 20, 1 << 20), (256 << 20, 1 << 21)] {
        let keys: Vec<u64> = (0..count).map(|_| rng.random()).collect();
        race("keys", level, bytes, &keys, |key| xxh64(&key.to_le_bytes(), 0));
        race("hashes", level, bytes, bytemuck::cast_slice::<u64, KeyHash>(&keys), |hash| hash.0);
    }
}
