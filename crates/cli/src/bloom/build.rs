//! `rankwire bloom build`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::ensure;
use indicatif::HumanCount;
use rankwire_bloom::{Alphabet, DEFAULT_ERROR_RATE, Params};
use rankwire_workloads::{Build, BuildOptions, Size};

use super::progress::Bar;
use super::{JobArgs, describe, ran_on};

/// The share of skipped k-mers that earns a warning. The gaps of an ordinary assembly come to less.
const MANY_SKIPPED: f64 = 0.2;

#[derive(clap::Args)]
pub struct Args {
    /// FASTA or FASTQ files, plain or compressed; - is standard input
    #[arg(required = true, value_name = "REF")]
    references: Vec<PathBuf>,
    /// Where to save the filter
    #[arg(short, long, value_name = "FILTER")]
    output: PathBuf,
    #[command(flatten)]
    job: JobArgs,

    /// dna (both strands), dna-forward, protein, triplet or custom:LETTERS
    #[arg(long, default_value_t, help_heading = "Parameters")]
    alphabet: Alphabet,
    /// Symbols in a k-mer [default: 31 for DNA]
    #[arg(short, help_heading = "Parameters")]
    k: Option<usize>,
    /// Symbols in the s-mers that a k-mer is stored as [default: chosen for k]
    #[arg(short, help_heading = "Parameters")]
    s: Option<usize>,
    /// Symbols in the minimizer that picks a k-mer's block [default: chosen for k]
    #[arg(short, help_heading = "Parameters")]
    m: Option<usize>,
    /// Bits set for each s-mer: 4, 8, 12 or 16 [default: 4]
    #[arg(short = 'H', long, help_heading = "Parameters")]
    hashes: Option<usize>,

    /// The share of absent k-mers that may be reported, at most 0.01
    #[arg(short, long, value_name = "RATE", default_value_t = DEFAULT_ERROR_RATE, help_heading = "Size")]
    error_rate: f64,
    /// Make room for this many different k-mers, such as 3.1G [default: those in the references]
    #[arg(long, value_name = "COUNT", value_parser = parse_amount, help_heading = "Size")]
    kmers: Option<u64>,
    /// Make the filter this large, such as 500MB or 4GiB
    #[arg(long, value_name = "BYTES", value_parser = parse_amount, help_heading = "Size")]
    #[arg(conflicts_with_all = ["kmers", "error_rate"])]
    size: Option<u64>,
}

fn parse_amount(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text).map_err(|error| format!("{error}: write a number such as 4096, 2.5M or 4GiB"))
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { references, output, job, error_rate, .. } = args;
    ensure!(output.as_os_str() != "-" || !io::stdout().is_terminal(), "a filter is binary; give -o a file or a pipe");
    let params = Params::with_defaults(args.alphabet, args.k, args.s, args.m, args.hashes)?;
    let size = match (args.size, args.kmers) {
        (Some(bytes), _) => Size::Bytes(bytes),
        (None, Some(kmers)) => Size::ForKmers { kmers, error_rate },
        (None, None) => Size::ForInput { error_rate },
    };
    let (start, bar) = (Instant::now(), Bar::new(!job.quiet));
    let options =
        BuildOptions { references, output: Some(output), params, size, device: job.device, progress: bar.callback() };
    let built = Build::new(options).save_on(job.world()?)?;
    drop(bar);
    let Some(built) = built else { return Ok(()) };
    let skipped = built.skipped as f64 / (built.skipped + built.kmers) as f64;
    if skipped > MANY_SKIPPED {
        eprintln!(
            "rankwire: warning: {:.0}% of the k-mers were skipped, as they hold letters outside the {} alphabet; \
             is a reference masked with N, or an alignment with gaps?",
            100.0 * skipped,
            params.alphabet()
        );
    }
    if !job.quiet {
        let (kmers, seconds, device) =
            (HumanCount(built.kmers), start.elapsed().as_secs_f64(), ran_on(built.device, built.simd));
        eprintln!("Inserted {kmers} k-mers in {seconds:.2} s ({device}): {}", describe(built.bytes, built.error_rate));
    }
    Ok(())
}
