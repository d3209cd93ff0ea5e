//! `rankwire run`: starts a program's ranks as processes of this machine, and looks after them.

mod cores;
mod failures;
pub mod guard;
mod input;
mod journal;
mod output;
mod ranks;
mod supervise;
mod wiring;

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, ensure};

pub use wiring::Transport;

/// Long enough for the survivors to report the error and tidy up, short enough that a stuck job frees the terminal.
const GRACE: &str = "5s";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rankwire run -n 4 -- ./heat
  rankwire run -n 8 --tag-output --keep-going -- ./solver input.dat")]
pub struct Args {
    /// The number of ranks, each a process
    #[arg(short = 'n', value_name = "N")]
    ranks: usize,
    /// The transport between the ranks
    #[arg(long, value_enum, default_value_t = Transport::Shm)]
    transport: Transport,
    /// Start each line of output with its rank
    #[arg(long)]
    tag_output: bool,
    /// When a rank fails, let the others run to their end, and succeed if they recover
    #[arg(long)]
    keep_going: bool,
    /// When a rank fails, how long the others have before they are stopped
    #[arg(long, value_name = "TIME", default_value = GRACE, value_parser = humantime::parse_duration)]
    #[arg(conflicts_with = "keep_going")]
    grace: Duration,
    /// Let every rank use every core
    #[arg(long)]
    no_bind: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!((1..=rankwire_shm::MAX_RANKS).contains(&args.ranks), "-n must be from 1 to {}", rankwire_shm::MAX_RANKS);
    // First, so that a signal or an exit during the start is not missed.
    let signals = supervise::signals()?;
    ranks::allow_open_files(args.ranks);
    let plan = cores::Plan::new(args.ranks, !args.no_bind);
    let wiring = args.transport.prepare(args.ranks, plan.cores.clone())?;
    let journal = journal::Journal::new(args.ranks).context("cannot make the job's journal")?;
    let enrol = |rank, command: &mut Command| {
        wiring.enrol(rank, command);
        journal.enrol(rank, command);
    };
    let (ranks, pipes) = match ranks::Ranks::start(&args.command, &plan, enrol) {
        Ok(started) => started,
        Err(error) => {
            eprintln!("rankwire: {error:#}");
            return Ok(ranks::status_for(&error));
        }
    };
    let output = output::Output::start(pipes, args.tag_output)?;
    supervise::supervise(ranks, &*wiring, journal, output, &signals, (!args.keep_going).then_some(args.grace))
}

/// Whether `rankwire run` started this process.
pub fn is_launched() -> bool {
    std::env::var_os(rankwire_shm::LAUNCHER_VARIABLE).is_some_and(|ticket| !ticket.is_empty())
}

/// Runs this process's own command line as a job.
pub fn run_self(ranks: usize, transport: Transport) -> anyhow::Result<ExitCode> {
    let command = [std::env::current_exe()?.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    let grace = humantime::parse_duration(GRACE)?;
    run(Args { ranks, transport, tag_output: false, keep_going: false, grace, no_bind: false, command })
}
