//! Genomes and reads whose right answer is in the reads' names: `host` or `other`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const GENOME: usize = 100_000_000;
const REPEAT: usize = 300;

/// A file of reads to make, half of them from the host.
pub struct ReadSet {
    pub file: &'static str,
    pub reads: usize,
    pub length: usize,
    pub errors: f64,
}

pub const READ_SETS: [ReadSet; 3] = [
    ReadSet { file: "reads.fq", reads: 2_000_000, length: 150, errors: 0.01 },
    ReadSet { file: "reads50.fq", reads: 1_000_000, length: 50, errors: 0.01 },
    ReadSet { file: "reads10k.fq", reads: 20_000, length: 10_000, errors: 0.05 },
];

/// Bases are indices into `ACGT`.
struct Bases {
    random: SmallRng,
    at_share: f64,
}

impl Bases {
    fn draw(&mut self, len: usize) -> Vec<u8> {
        let mut base = || match (self.random.random_bool(self.at_share), self.random.random::<bool>()) {
            (true, t) => 3 * u8::from(t),
            (false, g) => 1 + u8::from(g),
        };
        (0..len).map(|_| base()).collect()
    }

    fn mutate(&mut self, bases: &[u8], rate: f64) -> Vec<u8> {
        let mut shift = || if self.random.random_bool(rate) { self.random.random_range(1..4) } else { 0 };
        bases.iter().map(|base| (base + shift()) % 4).collect()
    }
}

fn spell(bases: &[u8]) -> String {
    bases.iter().map(|&base| char::from(b"ACGT"[usize::from(base)])).collect()
}

/// Writes `ref.fa` and the read sets. With `repeats` the genome is 65% A or T, and a fifth of it is diverged copies.
pub fn write(dir: &Path, repeats: bool) -> io::Result<()> {
    let mut bases = Bases { random: SmallRng::seed_from_u64(1), at_share: if repeats { 0.65 } else { 0.5 } };
    let mut genome = bases.draw(GENOME);
    if repeats {
        let families: Vec<_> = (0..50).map(|_| bases.draw(REPEAT)).collect();
        for family in families.iter().cycle().take(GENOME / 5 / REPEAT) {
            let at = bases.random.random_range(..GENOME - REPEAT);
            genome[at..][..REPEAT].copy_from_slice(&bases.mutate(family, 0.1));
        }
    }
    let mut out = BufWriter::new(File::create(dir.join("ref.fa"))?);
    for (number, chromosome) in genome.chunks(GENOME.div_ceil(6)).enumerate() {
        writeln!(out, ">chr{number}")?;
        chromosome.chunks(80).try_for_each(|line| writeln!(out, "{}", spell(line)))?;
    }
    out.flush()?;

    for set in READ_SETS {
        let (mut out, scores) = (BufWriter::new(File::create(dir.join(set.file))?), "I".repeat(set.length));
        for number in 0..set.reads {
            let at = bases.random.random_range(..GENOME - set.length);
            let (name, mut read) = match number % 2 {
                0 => ("host", bases.mutate(&genome[at..][..set.length], set.errors)),
                _ => ("other", bases.draw(set.length)),
            };
            if bases.random.random() {
                read = read.iter().rev().map(|base| 3 - base).collect();
            }
            writeln!(out, "@{name}{number}\n{}\n+\n{scores}", spell(&read))?;
        }
        out.flush()?;
    }
    Ok(())
}

/// The host reads and the other reads in a FASTQ file.
pub fn census(file: &Path) -> io::Result<[usize; 2]> {
    let mut counts = [0; 2];
    for header in BufReader::new(File::open(file)?).split(b'\n').step_by(4) {
        counts[usize::from(header?.starts_with(b"@other"))] += 1;
    }
    Ok(counts)
}
