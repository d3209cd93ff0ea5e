//! Runs a line in a fresh directory that has `./ring`, `./solver` and `target/release`, with `rankwire` on the path.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use libtest_mimic::{Failed, Trial};
use rankwire_cluster::LoopbackPort;

use crate::{ROOT, name, output, words};

const RING: &str = env!("CARGO_BIN_EXE_ring");
/// Far beyond what any line takes, so that only a hang reaches it.
const HANG: &str = "10m";
const LOCAL_MPI: &str = include_str!("../../local-mpi.env");
/// The files that lines read.
const FILES: [(&str, &str); 4] = [
    ("hosts", "localhost slots=8\n"),
    ("token", "the manual's own secret\n"),
    ("genome.fa", ">genome\nGATTACAGGCTTAACCGGTATCGATCGGATTTACGCGATAGCTAGCTTAGGCATCGA\n"),
    ("reads.fq", "@read\nTTACAGGCTTAACCGGTATCGATCGGATTTAC\n+\nIIIIIIIIIIIIIIIIIIIIIIIIIIIIIIII\n"),
];

/// `before` are the lines above it in its block, whose builds it may need.
pub fn trial(page: &str, before: &[String], line: &str) -> Trial {
    let is_build = |line: &&str| line.starts_with("cargo build") || line.starts_with("rankwire bloom build");
    let lines: Vec<_> = before.iter().map(String::as_str).filter(is_build).chain([line]).map(String::from).collect();
    Trial::test(name(page, &words(line)), move || run(&lines)).with_kind("run")
}

fn run(lines: &[String]) -> Result<(), Failed> {
    let (built, scratch) = (built()?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
    std::fs::create_dir(scratch.path().join("target"))?;
    symlink(built, scratch.path().join("target/release"))?;
    ["ring", "solver"].iter().try_for_each(|name| symlink(RING, scratch.path().join(name)))?;
    FILES.iter().try_for_each(|(name, text)| std::fs::write(scratch.path().join(name), text))?;
    let (path, root) = (format!("{}:{}", built.display(), std::env::var("PATH")?), LoopbackPort::reserve()?);
    for line in lines {
        let mut command = Command::new("timeout");
        command.arg(HANG).current_dir(&scratch).env("PATH", &path);
        command.envs(LOCAL_MPI.lines().filter_map(|line| line.split_once('=')));
        match line.starts_with("cargo ") {
            true => output(command.args(cargo(line)))?,
            false => output(command.args(["bash", "-eo", "pipefail", "-c", &whole_job(line, &root)]))?,
        };
    }
    Ok(())
}

/// A line that starts one process from a root address becomes a script that starts them all, on loopback.
fn whole_job(line: &str, root: &LoopbackPort) -> String {
    let setting = |name| line.split(' ').find(|word| word.starts_with(name));
    let Some(address) = setting("RANKWIRE_ROOT=") else { return line.into() };
    let [rank, size] = ["RANKWIRE_RANK=", "RANKWIRE_SIZE="].map(|name| setting(name).expect("a root needs both"));
    let line = line.replace(address, &format!("RANKWIRE_ROOT={}", root.address())).replace(rank, "RANKWIRE_RANK=$rank");
    format!(
        "{size}; for ((rank = 0; rank < RANKWIRE_SIZE; rank++)); do {line} & started+=($!); done
        for process in ${{started[*]}}; do wait $process; done"
    )
}

/// The words of a cargo command, for the workspace and the profile of this test.
fn cargo(line: &str) -> Vec<String> {
    let mut words = words(line);
    words.retain(|word| word != "--release" || !cfg!(debug_assertions));
    words[0] = env!("CARGO").into();
    words.insert(2, format!("--manifest-path={ROOT}/Cargo.toml"));
    words
}

/// The directory of this profile's programs, once `rankwire` is among them.
pub fn built() -> Result<&'static Path, Failed> {
    static BUILD: OnceLock<Result<Vec<u8>, Failed>> = OnceLock::new();
    // With an example the dependencies have the features that they have in a test, and are not built again.
    let words = cargo("cargo build --release --bin rankwire --example heat");
    BUILD.get_or_init(|| output(Command::new(&words[0]).args(&words[1..]))).clone()?;
    Ok(Path::new(RING).parent().expect("a program is in a directory"))
}
