//! From a k-mer count to a size, and from a filter's bits to its error rate.

use crate::block::splitmix;
use crate::error::require;
use crate::{Block, Params, Result, kernel};

/// The default share of absent k-mers that a filter wrongly reports.
pub const DEFAULT_ERROR_RATE: f64 = 5e-5;

/// A mean load of this many s-mers leaves no clear bit in a block.
const SATURATED: usize = 1024;

impl Params {
    /// The fewest blocks at which `kmers` different k-mers give `error_rate` false positives for each random k-mer.
    /// Repeats crowd some blocks, so a real genome's rate is higher.
    pub fn blocks_for(&self, kmers: u64, error_rate: f64) -> Result<u32> {
        let model = Model::new(self);
        fewest_blocks(kmers, "k-mers", error_rate, |load| model.error_rate(load))
    }
}

/// The fewest blocks at which `keys` keys give a key filter `error_rate`.
pub(crate) fn key_blocks(keys: u64, error_rate: f64) -> Result<u32> {
    fewest_blocks(keys, "keys", error_rate, |load| {
        // A block holds a Poisson number of keys, and each sets one bit in each of eight 32-bit words.
        let (mut chance, mut clear, mut rate) = ((-load).exp(), 1.0, 0.0);
        for count in 1..SATURATED {
            chance *= load / count as f64;
            clear *= 31.0 / 32.0;
            rate += chance * f64::powi(1.0 - clear, 8);
        }
        rate
    })
}

/// Searches for the fewest blocks at which `rate_at` the mean number of items in a block is within `error_rate`.
fn fewest_blocks(count: u64, items: &str, error_rate: f64, rate_at: impl Fn(f64) -> f64) -> Result<u32> {
    require!(error_rate > 0.0 && error_rate < 1.0, "the error rate is {error_rate}, but must be between 0 and 1");
    let enough = |blocks: u32| {
        let load = count as f64 / f64::from(blocks);
        load <= SATURATED as f64 / 2.0 && rate_at(load) <= error_rate
    };
    require!(
        enough(u32::MAX),
        "{count} {items} at an error rate of {error_rate:e} need a filter over 128 GiB: allow a higher error rate"
    );
    let (mut too_few, mut plenty) = (0, u32::MAX);
    while plenty - too_few > 1 {
        let middle = too_few.midpoint(plenty);
        *(if enough(middle) { &mut plenty } else { &mut too_few }) = middle;
    }
    Ok(plenty)
}

/// A block receives a Poisson number of runs, each of k-mers that share a minimizer.
struct Model {
    /// For each run length, the s-mers that it brings and how many such runs there are for each k-mer.
    runs: Vec<(usize, f64)>,
    /// The error rate of a block by the number of s-mers in it.
    rates: Vec<f64>,
}

impl Model {
    fn new(params: &Params) -> Self {
        let w = params.window();
        // With a random order, the runs of at least `n` k-mers that start at a position.
        let at_least = |n: usize| {
            let shared = |n: usize| (w + 1).saturating_sub(n) as f64 / (w + n - 1) as f64;
            shared(n) - shared(n + 1)
        };
        let runs = (1..=w).map(|n| (n + params.smers() - 1, at_least(n) - at_least(n + 1))).collect();
        let per_word = params.hashes() / 4;
        let probes = (per_word * params.smers()) as i32;
        // `set[n]` is the chance that `n` bits of a word are set.
        let mut set = [0.0; 65];
        set[0] = 1.0;
        let mut rates = Vec::with_capacity(SATURATED);
        for _ in 0..SATURATED {
            rates.push((1..=64).map(|n| set[n] * (n as f64 / 64.0).powi(probes)).sum::<f64>().powi(4));
            for _ in 0..per_word {
                for n in (1..=64).rev() {
                    set[n] = (set[n] * n as f64 + set[n - 1] * (65 - n) as f64) / 64.0;
                }
                set[0] = 0.0;
            }
        }
        Self { runs, rates }
    }

    fn error_rate(&self, kmers_per_block: f64) -> f64 {
        // Panjer's recursion gives the chance of each s-mer count.
        let mut chance = vec![(-kmers_per_block * self.runs.iter().map(|run| run.1).sum::<f64>()).exp()];
        for count in 1..SATURATED {
            let fitting = self.runs.iter().take_while(|(smers, _)| *smers <= count);
            let sum: f64 = fitting.map(|&(smers, runs)| smers as f64 * runs * chance[count - smers]).sum();
            // Flushing to zero keeps slow subnormal numbers out.
            chance.push(if sum < 1e-200 { 0.0 } else { sum * kmers_per_block / count as f64 });
        }
        let overflow = 1.0 - chance.iter().sum::<f64>();
        let rate: f64 = chance.iter().zip(&self.rates).map(|(chance, rate)| chance * rate).sum();
        rate + if overflow > 1e-9 { overflow } else { 0.0 }
    }
}

/// The blocks from which [`estimated_error_rate`](crate::KmerFilter::estimated_error_rate) is computed, for a filter
/// that is not in host memory.
///
/// They are the blocks of a fixed random sequence's k-mers. Going by k-mers counts each block as often as queries reach
/// it, which is very uneven when `m` is small.
#[derive(Clone, Debug)]
pub struct ErrorRateSample {
    params: Params,
    block_indexes: Vec<u32>,
    /// The k-mers that each of those blocks is sampled for.
    kmer_counts: Vec<u16>,
}

impl ErrorRateSample {
    const LETTERS: usize = 1 << 19;

    /// The sample of a filter with `block_count` blocks.
    pub fn new(params: &Params, block_count: u32) -> Self {
        let alphabet = params.alphabet();
        let letters: Vec<u8> =
            (0..128).map_while(|code| (0..128).find(|&byte| alphabet.code(byte) == Some(code))).collect();
        let draws: Vec<u64> = (0..Self::LETTERS as u64 / 4).map(splitmix).collect();
        let letter = |&draw: &u16| letters[(usize::from(draw) * letters.len()) >> 16];
        let text: Vec<u8> = bytemuck::cast_slice(&draws).iter().map(letter).collect();
        let mut sample = Self { params: *params, block_indexes: Vec::new(), kmer_counts: Vec::new() };
        kernel::for_each_run(params, block_count, &text, |block_index, kmer_count| {
            sample.block_indexes.push(block_index);
            sample.kmer_counts.push(kmer_count);
        });
        sample
    }

    /// The indexes of the sampled blocks, which may repeat.
    pub fn block_indexes(&self) -> &[u32] {
        &self.block_indexes
    }

    /// The mean chance that all of a k-mer's bits are set, given the block at each of the indexes, in their order.
    pub fn estimate_error_rate(&self, blocks: impl IntoIterator<Item = Block>) -> f64 {
        let probes = (self.params.hashes() / 4 * self.params.smers()) as i32;
        let by_ones: Vec<f64> = (0..=64).map(|ones| (f64::from(ones) / 64.0).powi(probes)).collect();
        let mut expected = 0.0;
        for (block, &kmer_count) in blocks.into_iter().zip(&self.kmer_counts) {
            let chance: f64 = block.0.iter().map(|word| by_ones[word.count_ones() as usize]).product();
            expected += f64::from(kmer_count) * chance;
        }
        expected / self.params.positions(Self::LETTERS) as f64
    }
}
