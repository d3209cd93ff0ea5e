//! The default parameters, size and rule on simulated genomes of 100 M bases.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_bloom::{DEFAULT_ERROR_RATE, Hits, KmerFilter, MatchRule, Params};

use crate::{random_text, reverse_complement};

const BASES: usize = 100_000_000;

/// Replaces each base with another at the given rate.
fn mutate(bases: &mut [u8], rate: f64, rng: &mut SmallRng) {
    for base in bases {
        if rng.random_bool(rate) {
            *base = b"ACTG"[(usize::from(*base >> 1) + rng.random_range(1..4)) % 4];
        }
    }
}

/// Covers about a fifth of the genome with 50 families of 300-base repeats, each copy 10% diverged.
fn add_repeats(genome: &mut [u8], letters: &[u8], rng: &mut SmallRng) {
    let families = random_text(letters, 50 * 300, rng.random());
    for _ in 0..genome.len() / 1500 {
        let copy = &mut genome[rng.random_range(0..BASES - 300)..][..300];
        copy.copy_from_slice(&families[300 * rng.random_range(0..50)..][..300]);
        mutate(copy, 0.1, rng);
    }
}

fn count(filter: &KmerFilter, reads: &[u8], length: usize) -> Vec<Hits> {
    let records: Vec<_> = (0..reads.len() / length).map(|read| read * length..(read + 1) * length).collect();
    let mut hits = Vec::new();
    filter.query_batch(reads, &records, &mut hits);
    hits
}

#[test]
#[ignore = "long: two genomes of 100 M bases"]
fn the_defaults_match_host_reads_and_no_others() {
    let (params, mut rng) = (Params::default(), SmallRng::seed_from_u64(1));
    let rule = MatchRule::for_params(&params);
    let matched = |hits: &[Hits]| hits.iter().filter(|&&hits| rule.matches(hits)).count();
    let at_rich = [[b'A'; 13].as_slice(), &[b'C'; 7], &[b'G'; 7], &[b'T'; 13]].concat();
    for (name, letters) in [("random", b"ACGT".as_slice()), ("repeats", &at_rich)] {
        let mut genome = random_text(letters, BASES, rng.random());
        if name == "repeats" {
            add_repeats(&mut genome, letters, &mut rng);
        }
        let mut filter = KmerFilter::with_capacity(params, BASES as u64, DEFAULT_ERROR_RATE).unwrap();
        filter.insert(&genome);
        let unrelated = random_text(letters, 3 * BASES, rng.random());

        for (length, errors, most_missed) in [
            (50, 0.01, 0.31),
            (100, 0.01, 0.04),
            (150, 0.01, 0.0026),
            (250, 0.01, 1e-4),
            (1000, 0.05, 1e-3),
            (10_000, 0.05, 0.0),
        ] {
            let mut host = Vec::new();
            for read in 0..BASES / 2 / length {
                let bases = &genome[rng.random_range(0..BASES - length)..][..length];
                host.extend(if read % 2 == 0 { bases.to_vec() } else { reverse_complement(bases) });
            }
            mutate(&mut host, errors, &mut rng);
            let (host, others) = (count(&filter, &host, length), count(&filter, &unrelated, length));
            let (missed, wrong) = (1.0 - matched(&host) as f64 / host.len() as f64, matched(&others));
            let total: Hits = others.iter().copied().sum();
            println!(
                "{name}, {length} bases: {:.3}% of host reads missed, {wrong} of {} others matched, {:.4}% of their k-mers",
                100.0 * missed,
                others.len(),
                100.0 * total.hits as f64 / total.kmers as f64
            );
            assert!(missed <= most_missed && wrong <= others.len() / 100_000);
        }
    }
}
