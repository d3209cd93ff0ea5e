//! The `rankwire` command. Each subcommand is a module with an `Args` and a `run`.
//!
//! Data goes to standard output and everything else to standard error.

#![forbid(unsafe_code)]

mod bench;
mod bloom;
mod info;
mod run;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Message passing between ranks, and the jobs that run on it.
#[derive(Parser)]
#[command(name = "rankwire", version)]
#[command(after_help = "Examples:
  rankwire run -n 4 -- ./heat
  rankwire bloom build genome.fa -o genome.rwb
  rankwire bloom screen genome.rwb reads.fq.gz --deplete -o clean.fq.gz")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the transports, SIMD level and GPUs found, and why any is missing
    #[command(after_help = "Example:\n  rankwire info --json")]
    Info(info::Args),
    /// Start a program's ranks as processes of this machine
    Run(run::Args),
    #[command(name = run::guard::COMMAND, hide = true)]
    RunGuard,
    /// Time messages and collectives
    Bench(bench::Args),
    /// Build k-mer filters, and screen sequencing reads with them
    Bloom(Box<bloom::Args>),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(rankwire completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Info(args) => info::run(args),
        Command::Run(args) => run::run(args),
        Command::RunGuard => run::guard::run(),
        Command::Bench(args) => bench::run(args),
        Command::Bloom(args) => bloom::run(*args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rankwire", &mut script);
            std::io::stdout().write_all(&script)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn main() -> ExitCode {
    run(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("rankwire: {error:#}");
        ExitCode::FAILURE
    })
}
