//! `rankwire bloom screen`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use indicatif::HumanCount;
use rankwire_workloads::{Reads, Screen, ScreenOptions, ScreenSummary};

use super::progress::Bar;
use super::{JobArgs, ran_on};

#[derive(clap::Args)]
pub struct Args {
    /// A filter from `rankwire bloom build`
    filter: PathBuf,
    /// FASTA or FASTQ, plain or compressed; - is standard input
    reads: PathBuf,
    /// The second read of each pair. A pair matches if either read does, and stays together
    mates: Option<PathBuf>,
    /// Where the kept reads go, in the format of READS; compressed if it ends in .gz, .bgz, .zst, .xz or .bz2; - is standard output
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    /// Where the second read of each kept pair goes [default: interleaved in OUT]
    #[arg(short = 'O', long, value_name = "MATES_OUT")]
    mates_output: Option<PathBuf>,
    /// Keep the reads that do not match
    #[arg(short, long)]
    deplete: bool,
    /// Each read in READS is followed by its mate
    #[arg(long, conflicts_with = "mates")]
    interleaved: bool,
    /// Pair reads by their order even if their names differ, or screen single reads even if they are named like pairs
    #[arg(long)]
    ignore_mate_names: bool,
    /// A read matches with this many k-mers in the filter [default: a rule that suits the filter and the read's length]
    #[arg(short = 'a', long, value_name = "COUNT")]
    min_hits: Option<u64>,
    /// A read matches with this share of its k-mers in the filter, from 0 to 1. With --min-hits, it must reach both
    #[arg(short = 'r', long, value_name = "SHARE")]
    min_fraction: Option<f64>,
    /// Write the counts, the parameters and the time as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Write a tab-separated line for each read: name, mate, length, kmers, hits, matched, kept
    #[arg(long, value_name = "FILE")]
    hits: Option<PathBuf>,
    #[command(flatten)]
    job: JobArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { mates_output, hits, summary, deplete, min_hits, min_fraction, ignore_mate_names, job, .. } = args;
    let reads = match args.mates {
        Some(mates) => Reads::Paired(args.reads, mates),
        None if args.interleaved => Reads::Interleaved(args.reads),
        None => Reads::Single(args.reads),
    };
    // A bar would be drawn across reads that go to the same terminal.
    let bar = Bar::new(!(job.quiet || args.output.as_os_str() == "-" && io::stdout().is_terminal()));
    let options = ScreenOptions {
        reads,
        output: Some(args.output),
        mates_output,
        hits,
        summary,
        deplete,
        min_hits,
        min_fraction,
        ignore_mate_names,
        stop_early: true,
        device: job.device,
        progress: bar.callback(),
    };
    let summary = Screen::new(args.filter, options).run_on(job.world()?)?;
    drop(bar);
    summary.iter().for_each(|summary| report(summary, job.quiet));
    Ok(())
}

fn report(ScreenSummary { totals, parameters, seconds, device, simd, .. }: &ScreenSummary, quiet: bool) {
    if totals.records_in > 0 && totals.kmers == 0 {
        let (k, alphabet) = (parameters.filter.k, &parameters.filter.alphabet);
        eprintln!(
            "rankwire: warning: no read has {k} symbols of the {alphabet} alphabet in a row, so none could match"
        );
    }
    if !quiet {
        let (kept, read) = (HumanCount(totals.records_out), HumanCount(totals.records_in));
        let percent = 100.0 * totals.records_out as f64 / totals.records_in.max(1) as f64;
        eprintln!("Kept {kept} of {read} reads ({percent:.2}%) in {seconds:.2} s ({})", ran_on(*device, simd));
    }
}
