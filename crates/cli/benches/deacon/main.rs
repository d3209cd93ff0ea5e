//! Times `rankwire bloom` beside Deacon, and counts the mistakes of both.

mod simulate;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use simulate::{READ_SETS, census};

#[derive(Parser)]
struct Args {
    /// What to measure [default: everything]
    cases: Vec<Case>,
    /// Where inputs are made, and kept for the next run. It needs 4 GB, and should be in memory
    #[arg(long, default_value = "/dev/shm/rankwire-bench")]
    data: PathBuf,
    /// The peer, from `RUSTFLAGS="-C target-cpu=native" cargo install deacon --locked`
    #[arg(long, default_value = "deacon")]
    deacon: PathBuf,
    /// Cores for each tool
    #[arg(long, default_value_t = 2)]
    cores: usize,
    /// The tools take turns this many times, and the best time of each counts
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    Build,
    BuildGzip,
    Deplete,
    DepleteGzip,
    DepleteShort,
    DepleteLong,
    Accuracy,
}

struct Tool {
    program: PathBuf,
    build: String,
    deplete: String,
    index: PathBuf,
    kept: PathBuf,
}

impl Tool {
    fn build(&self, reference: &Path) -> Result<f64> {
        self.run(&self.build, &[reference], &self.index)
    }

    fn deplete(&self, reads: &Path) -> Result<f64> {
        self.run(&self.deplete, &[&self.index, reads], &self.kept)
    }

    /// The seconds that the whole process takes.
    fn run(&self, words: &str, inputs: &[&Path], output: &Path) -> Result<f64> {
        // Freeing the last round's output is no part of this one.
        if output.exists() {
            fs::remove_file(output)?;
        }
        let mut command = Command::new(&self.program);
        command.args(words.split(' ')).args(inputs).arg("-o").arg(output);
        let start = Instant::now();
        run(&mut command)?;
        Ok(start.elapsed().as_secs_f64())
    }
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

impl Args {
    /// The path of an input, which is made if it is missing.
    fn input(&self, genome: &str, file: &str) -> Result<PathBuf> {
        let dir = self.data.join(genome);
        if !dir.exists() {
            fs::create_dir_all(&self.data)?;
            let partial = tempfile::tempdir_in(&self.data)?;
            simulate::write(partial.path(), genome == "repeats")?;
            fs::rename(partial.keep(), &dir)?;
        }
        if let Some(plain) = file.strip_suffix(".gz").filter(|_| !dir.join(file).exists()) {
            run(Command::new("gzip").args(["-1", "-k"]).arg(dir.join(plain)))?;
        }
        Ok(dir.join(file))
    }

    fn race(&self, tools: &[Tool; 2], file: &str, work: fn(&Tool, &Path) -> Result<f64>) -> Result<()> {
        let (input, mut best) = (self.input("random", file)?, [f64::INFINITY; 2]);
        for _ in 0..self.rounds {
            for (tool, best) in tools.iter().zip(&mut best) {
                *best = best.min(work(tool, &input)?);
            }
        }
        let [ours, theirs] = best;
        println!("{file:12} rankwire {ours:.3} s, Deacon {theirs:.3} s: {:.2} times as fast", theirs / ours);
        Ok(())
    }

    fn race_depletion(&self, tools: &[Tool; 2], file: &str) -> Result<()> {
        self.build_both(tools, "random")?;
        self.race(tools, file, Tool::deplete)
    }

    fn build_both(&self, tools: &[Tool; 2], genome: &str) -> Result<()> {
        tools.iter().try_for_each(|tool| tool.build(&self.input(genome, "ref.fa")?).map(drop))
    }

    fn count_mistakes(&self, tools: &[Tool; 2], genome: &str) -> Result<()> {
        self.build_both(tools, genome)?;
        for set in READ_SETS {
            let reads = self.input(genome, set.file)?;
            let [host, other] = census(&reads)?;
            println!("{genome} genome, {} bases: {host} host reads and {other} others", set.length);
            for (name, tool) in ["rankwire", "Deacon"].into_iter().zip(tools) {
                tool.deplete(&reads)?;
                let [missed, kept] = census(&tool.kept)?;
                println!("  {name:8} {missed:7} host reads missed, {:3} others matched", other - kept);
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    fs::create_dir_all(&args.data)?;
    let (scratch, cores) = (tempfile::tempdir_in(&args.data)?, args.cores);
    let tool = |name: &str, program: PathBuf, build: String, deplete: String| {
        let [index, kept] = ["index", "fq"].map(|extension| scratch.path().join(name).with_extension(extension));
        Tool { program, build, deplete, index, kept }
    };
    let ours = env!("CARGO_BIN_EXE_rankwire").into();
    let tools = [
        tool("ours", ours, format!("bloom build -n {cores}"), format!("bloom screen --deplete -n {cores}")),
        tool("theirs", args.deacon.clone(), format!("index build -t {cores}"), format!("filter -d -t {cores}")),
    ];
    for case in if args.cases.is_empty() { Case::value_variants() } else { &args.cases } {
        match case {
            Case::Build => args.race(&tools, "ref.fa", Tool::build)?,
            Case::BuildGzip => args.race(&tools, "ref.fa.gz", Tool::build)?,
            Case::Deplete => args.race_depletion(&tools, "reads.fq")?,
            Case::DepleteGzip => args.race_depletion(&tools, "reads.fq.gz")?,
            Case::DepleteShort => args.race_depletion(&tools, "reads50.fq")?,
            Case::DepleteLong => args.race_depletion(&tools, "reads10k.fq")?,
            Case::Accuracy => {
                ["random", "repeats"].iter().try_for_each(|genome| args.count_mistakes(&tools, genome))?
            }
        }
    }
    Ok(())
}
