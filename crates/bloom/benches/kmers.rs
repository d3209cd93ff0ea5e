//! Times the k-mer filter on one thread: `cargo bench -p rankwire-bloom --bench kmers [-- CASE...]`.

use std::ops::Range;
use std::time::Instant;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_bloom::{Alphabet, DEFAULT_ERROR_RATE, KmerFilter, MatchRule, Params, Result, SimdLevel};

/// Enough that the blocks touched do not fit in a cache.
const SYMBOLS: usize = 24_000_000;
const READ: usize = 150;

/// The seconds that the fastest of five calls takes.
fn best(mut work: impl FnMut()) -> f64 {
    let once = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..5).map(once).fold(f64::MAX, f64::min)
}

fn time(name: &str, params: Params, capacity: u64, level: SimdLevel) -> Result<()> {
    let letters: Vec<u8> = (b'A'..=b'Z').filter(|&letter| params.alphabet().code(letter).is_some()).collect();
    let mut rng = SmallRng::seed_from_u64(1);
    let text: Vec<u8> =
        (0..SYMBOLS).map(|_| letters[rng.random_range(0..params.alphabet().symbols().min(letters.len()))]).collect();
    let reads: Vec<Range<usize>> = (0..SYMBOLS / READ).map(|read| read * READ..(read + 1) * READ).collect();
    let mut filter = KmerFilter::with_capacity(params, capacity, DEFAULT_ERROR_RATE)?;
    filter.set_simd_level(level)?;

    let insert = best(|| _ = filter.insert(&text));
    let shared = filter.into_concurrent();
    let atomic = best(|| _ = shared.insert(&text));
    let filter = shared.finish();
    let query = best(|| assert!(filter.query(&text).hits > 0));
    let mut hits = Vec::new();
    let batch = best(|| reads.chunks(4096).for_each(|reads| filter.query_batch(&text, reads, &mut hits)));
    // Half of the reads are reversed, so that they no longer match.
    let mut mixed = text.clone();
    reads.iter().filter(|_| rng.random()).for_each(|read| mixed[read.clone()].reverse());
    let rule = MatchRule::for_params(&params);
    let screen = best(|| reads.chunks(4096).for_each(|reads| filter.screen_batch(&mixed, reads, 1, &rule, &mut hits)));
    print!("{name:<9} {level:<8} {:>5}", filter.size_bytes() >> 20);
    for seconds in [insert, atomic, query, batch, screen] {
        print!(" {:>7.2}", seconds * 1e9 / SYMBOLS as f64);
    }
    println!();

    if name == "default" {
        let directory = tempfile::tempdir().expect("a temporary directory can be made");
        let path = directory.path().join("filter");
        let save = best(|| filter.save(&path).expect("the filter saves"));
        let load = best(|| drop(KmerFilter::load(&path).expect("the filter loads")));
        println!("          save {:.0} ms, load {:.0} ms", save * 1e3, load * 1e3);
    }
    Ok(())
}

fn main() -> Result<()> {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let (level, large) = (SimdLevel::detect(), 100_000_000);
    let usual = |alphabet| Params::with_defaults(alphabet, None, None, None, None);
    let cases = [
        ("default", Params::default(), large, level),
        ("small", Params::default(), 30_000, level),
        ("m16", Params::new(Alphabet::Dna, 31, 28, 16, 4)?, large, level),
        ("h16", Params::new(Alphabet::Dna, 31, 31, 19, 16)?, large / 10, level),
        ("protein", usual(Alphabet::Protein)?, large, level),
        ("triplet", usual(Alphabet::Triplet)?, large, level),
        ("avx2", Params::default(), large, SimdLevel::Avx2.min(level)),
        ("portable", Params::default(), large, SimdLevel::Portable),
    ];
    println!("ns a letter          MiB  insert  atomic   query   reads  screen");
    for (name, params, capacity, level) in cases {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            time(name, params, capacity, level)?;
        }
    }
    Ok(())
}
