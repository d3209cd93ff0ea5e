//! `rankwire bloom`: k-mer filters for sequence files.

mod build;
mod progress;
mod screen;

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Subcommand;
use indicatif::HumanBytes;
use rankwire::prelude::*;
use rankwire_runtime::Config;
use rankwire_workloads::{Device, Error, FilterInfo, merge};

/// The status of a program that a closed pipe has ended: 128 + SIGPIPE.
const CLOSED_PIPE: u8 = 141;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rankwire bloom build host.fa.gz -o host.rwb
  rankwire bloom screen host.rwb reads_1.fq.gz reads_2.fq.gz --deplete -o clean_1.fq.gz -O clean_2.fq.gz
  rankwire bloom info host.rwb")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Build a filter from the k-mers of reference sequences
    Build(build::Args),
    /// Keep the reads that match a filter, or with --deplete the others
    Screen(screen::Args),
    /// Join filters that were built with the same parameters and the same --kmers or --size
    Merge {
        /// The filters to join
        #[arg(required = true, value_name = "FILTER")]
        filters: Vec<PathBuf>,
        /// Where to save their union
        #[arg(short, long, value_name = "FILTER")]
        output: PathBuf,
        /// Print nothing but errors
        #[arg(short, long)]
        quiet: bool,
    },
    /// Check a filter, and print its parameters, fill and estimated error rate
    Info {
        /// The filter
        filter: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

/// The options of the commands that run on ranks.
#[derive(clap::Args)]
struct JobArgs {
    /// Ranks to work on. The result is the same for any number [default: one for each core]
    #[arg(short = 'n', long, value_name = "N")]
    ranks: Option<NonZero<usize>>,
    /// auto, cpu or gpu. The result is the same on each
    #[arg(long, default_value_t)]
    device: Device,
    /// Print nothing but errors and warnings
    #[arg(short, long)]
    quiet: bool,
}

impl JobArgs {
    fn world(&self) -> anyhow::Result<World> {
        let mut config = Config::from_env()?;
        config.ranks = self.ranks.map(NonZero::get).or(config.ranks);
        Ok(World::new(config)?)
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let outcome = match args.command {
        Command::Build(args) => build::run(args),
        Command::Screen(args) => screen::run(args),
        Command::Merge { filters, output, quiet } => on_first_rank(move || {
            let union = merge(&filters, &output)?;
            if !quiet {
                eprintln!(
                    "Merged {} filters: {}",
                    filters.len(),
                    describe(union.size_bytes(), union.estimated_error_rate())
                );
            }
            Ok(())
        }),
        Command::Info { filter, json } => on_first_rank(move || print_info(&FilterInfo::read(&filter)?, json)),
    };
    match outcome.as_ref().map_err(|error| error.downcast_ref()) {
        // As with `| head`: the reader has all that it wants, and the user needs no message.
        Err(Some(Error::Write { cause, .. })) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(CLOSED_PIPE.into()),
        _ => outcome.map(|()| ExitCode::SUCCESS),
    }
}

/// Does `work` once, also under a launcher. The other ranks wait and share its outcome, as a script's next command
/// needs.
fn on_first_rank(work: impl Fn() -> anyhow::Result<()> + Send + Sync + 'static) -> anyhow::Result<()> {
    let mut config = Config::from_env()?;
    config.ranks = Some(1);
    let outcomes = World::new(config)?.run_blocking(move |comm| {
        let outcome = if comm.rank() == 0 { work() } else { Ok(()) };
        let mut failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        comm.broadcast_value(&mut failure, 0).wait()?;
        Ok(outcome.and(failure.map_or(Ok(()), |cause| Err(Error::Stopped { rank: 0, cause }.into()))))
    })?;
    outcomes.into_iter().collect()
}

/// What a job ran on, for its last line.
fn ran_on(device: Device, simd: impl ToString) -> String {
    if device == Device::Gpu { device.to_string() } else { format!("{device}, {}", simd.to_string()) }
}

fn describe(size_bytes: usize, error_rate: f64) -> String {
    format!("{}, estimated error rate {error_rate:.1e}", HumanBytes(size_bytes as u64))
}

fn print_info(info: &FilterInfo, json: bool) -> anyhow::Result<()> {
    let text = if json {
        serde_json::to_string(info)?
    } else {
        let shape = &info.shape;
        let rows = [
            ("alphabet", shape.alphabet.clone()),
            ("k", shape.k.to_string()),
            ("s", shape.s.to_string()),
            ("m", shape.m.to_string()),
            ("hashes", shape.hashes.to_string()),
            ("blocks", shape.blocks.to_string()),
            ("size", format!("{} bytes ({})", info.bytes, HumanBytes(info.bytes as u64))),
            ("fill", format!("{:.2}% of the bits are set", 100.0 * info.fill)),
            ("error rate", format!("{:.1e} for each absent k-mer (estimated)", info.error_rate)),
        ];
        rows.map(|(name, value)| format!("{name:12}{value}")).join("\n")
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}
