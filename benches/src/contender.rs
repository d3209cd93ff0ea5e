//! A program to time, and rankwire as one.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::rows::Row;

pub const UCX_ON_TCP: (&str, &str) = ("UCX_TLS", "tcp");

pub trait Contender {
    fn name(&self) -> &str;

    /// The microseconds per operation of each row. All have the same number of ranks.
    fn time(&self, rows: &[Row]) -> anyhow::Result<Vec<f64>>;
}

/// Runs a command that must succeed, and returns its output.
pub fn output(command: &mut Command) -> anyhow::Result<String> {
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub fn build_rankwire() -> anyhow::Result<PathBuf> {
    build_rankwire_with(|_| ())
}

pub fn build_rankwire_with(more: impl FnOnce(&mut Command)) -> anyhow::Result<PathBuf> {
    eprintln!("building rankwire");
    let build = ["build", "--release", "--package", "rankwire-cli", "--message-format", "json"];
    let mut cargo = Command::new(env!("CARGO"));
    more(cargo.args(build).current_dir(env!("CARGO_MANIFEST_DIR")));
    let messages = output(&mut cargo)?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    messages.find_map(|message| message["executable"].as_str().map(PathBuf::from)).context("cargo built no binary")
}

/// Times `rows`, which have one number of ranks, with one run of a `command` that starts rankwire.
pub fn run_bench(mut command: Command, rows: &[Row], arguments: &[impl AsRef<OsStr>]) -> anyhow::Result<Vec<f64>> {
    command.args(["bench", "--json", "-n", &rows[0].ranks.to_string()]);
    command.args(rows.iter().map(|row| format!("--row={}:{}", row.case, row.bytes))).args(arguments);
    let parse_time = |line| {
        serde_json::from_str::<serde_json::Value>(line)?["microseconds"].as_f64().context("rankwire printed no time")
    };
    let stdout = output(&mut command)?;
    let times = stdout.lines().map(parse_time).collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(times.len() == rows.len(), "{command:?} printed {} times for {} rows", times.len(), rows.len());
    Ok(times)
}

#[derive(Clone)]
pub struct Rankwire {
    name: String,
    binary: PathBuf,
    arguments: Vec<String>,
    variables: Vec<(&'static str, &'static str)>,
}

impl Rankwire {
    pub fn new(binary: &Path, transport: &str, more: &str) -> Rankwire {
        let arguments =
            ["--transport", transport].into_iter().chain(more.split_whitespace()).map(String::from).collect();
        let name = format!("{transport} {more}").trim_end().into();
        Rankwire { name, binary: binary.into(), arguments, variables: Vec::new() }
    }

    /// The same settings on TCP, without and with TLS.
    pub fn make_network_variants(&self) -> [Rankwire; 2] {
        [("plain", "off"), ("TLS", "on")].map(|(label, encryption)| Rankwire {
            name: format!("{}, {label}", self.name),
            variables: vec![UCX_ON_TCP, ("RANKWIRE_ENCRYPTION", encryption)],
            ..self.clone()
        })
    }

    /// The same settings with another executable.
    pub fn make_baseline(&self, binary: &Path) -> Rankwire {
        Rankwire { name: format!("baseline {}", self.name), binary: binary.into(), ..self.clone() }
    }
}

impl Contender for Rankwire {
    fn name(&self) -> &str {
        &self.name
    }

    fn time(&self, rows: &[Row]) -> anyhow::Result<Vec<f64>> {
        let mut command = Command::new(&self.binary);
        command.envs(self.variables.iter().copied());
        run_bench(command, rows, &self.arguments)
    }
}
