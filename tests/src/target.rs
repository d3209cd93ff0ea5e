//! The ways to run a case: in this process, or by starting this binary under a launcher.

use std::io::{Read, Seek};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rankwire::{Config, Result, World};
use rustix::process::{Pid, Signal, kill_process};

use crate::{Case, Need};

/// Tells a started binary which case to run as a rank.
const CASE_VARIABLE: &str = "CONFORMANCE_CASE";
/// A started binary prints this once for each of its ranks that passed.
const PASSED: &str = "conformance: a rank passed";
/// Far beyond what any case takes, so that only a hang reaches it.
const HANG: Duration = Duration::from_secs(300);

type Runner = dyn Fn(&Case, usize) -> Result<usize, String> + Send + Sync;

/// A transport, and a way to start a world on it.
pub struct Target {
    pub(crate) name: String,
    pub(crate) missing: Option<String>,
    offers: Vec<Need>,
    sizes: Box<dyn Fn(usize) -> bool + Send + Sync>,
    pub(crate) quick: fn(&Case, usize) -> bool,
    run: std::sync::Arc<Runner>,
}

impl Target {
    /// If a launcher sets it, each process runs its rank as a task of a single-threaded runtime of its own.
    pub const HOST_RUNTIME_VARIABLE: &str = "CONFORMANCE_HOST_RUNTIME";

    /// A target that runs a case at a size in its own way, and returns how many ranks passed.
    pub fn custom(name: &str, run: impl Fn(&Case, usize) -> Result<usize, String> + Send + Sync + 'static) -> Target {
        Target {
            name: name.into(),
            missing: None,
            offers: Vec::new(),
            sizes: Box::new(|_| true),
            quick: |_, _| true,
            run: std::sync::Arc::new(run),
        }
    }

    /// A target whose worlds are in this process.
    pub fn in_process(name: &str, world: impl Fn(Config) -> Result<World> + Send + Sync + 'static) -> Target {
        let run = move |case: &Case, size| world(case.config(size)).and_then(|world| world.run(case.body));
        Target::custom(name, move |case, size| {
            run(case, size).map(|passed| passed.len()).map_err(|error| error.to_string())
        })
        .offering(&[Need::OneProcess, Need::Blocking, Need::Sleep, Need::RealTime])
    }

    /// A target whose ranks are processes. `launcher(size)` is a command that lacks only the program to start.
    pub fn launched(name: &str, launcher: impl Fn(usize) -> Command + Send + Sync + 'static) -> Target {
        Target::custom(name, move |case, size| launch(launcher(size), case, size).map_err(|error| error.to_string()))
            .offering(&[Need::Blocking, Need::RealTime])
    }

    /// Adds to what it offers.
    pub fn offering(mut self, needs: &[Need]) -> Target {
        self.offers.extend(needs);
        self
    }

    /// Takes away one thing that it offers.
    pub fn without(mut self, need: Need) -> Target {
        self.offers.retain(|&offer| offer != need);
        self
    }

    /// Restricts the world sizes that it runs.
    pub fn at_sizes(self, sizes: impl Fn(usize) -> bool + Send + Sync + 'static) -> Target {
        Target { sizes: Box::new(sizes), ..self }
    }

    /// Leaves to the long tier the cases and sizes that are not `quick`.
    pub fn quick(self, quick: fn(&Case, usize) -> bool) -> Target {
        Target { quick, ..self }
    }

    /// Reports its tests as ignored if something that it needs is `missing`.
    pub fn unless(self, missing: Option<String>) -> Target {
        Target { missing, ..self }
    }

    pub(crate) fn offers(&self, case: &Case) -> bool {
        case.needs.iter().all(|need| self.offers.contains(need))
    }

    pub(crate) fn takes(&self, size: usize) -> bool {
        (self.sizes)(size)
    }

    pub(crate) fn check(&self, case: &Case, size: usize) -> Result<(), String> {
        let ((done, outcome), run, case) = (mpsc::channel(), self.run.clone(), *case);
        std::thread::spawn(move || done.send(run(&case, size)));
        let passed = outcome.recv_timeout(2 * HANG).map_err(|error| format!("the world did not end: {error}"))??;
        if passed + case.victims == size { Ok(()) } else { Err(format!("{passed} of {size} ranks passed")) }
    }
}

/// The launcher's status is no guide, since a victim makes it fail.
fn launch(mut launcher: Command, case: &Case, size: usize) -> std::io::Result<usize> {
    let mut log = tempfile::tempfile()?;
    launcher.arg(std::env::current_exe()?).env(CASE_VARIABLE, case.name);
    let mut child = launcher.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
    let start = Instant::now();
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if start.elapsed() > HANG => kill_process(Pid::from_child(&child), Signal::TERM)?,
            None => {}
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output);
    let passed = output.matches(PASSED).count();
    if passed + case.victims != size || case.victims == 0 && !status.success() {
        return Err(std::io::Error::other(format!("{status} after {:?}\n{output}", start.elapsed())));
    }
    Ok(passed)
}

pub(crate) fn run_as_rank() -> Option<ExitCode> {
    let name = std::env::var(CASE_VARIABLE).ok()?;
    let case = crate::cases().into_iter().find(|case| case.name == name).expect("the case is in this binary");
    let world = Config::from_env().and_then(|mut config| {
        config.budget = case.budget.unwrap_or(config.budget);
        World::new(config)
    });
    let body = move |comm| async move { (case.body)(comm).await.map(|()| println!("{PASSED}")) };
    let run = world.and_then(|world| match std::env::var_os(Target::HOST_RUNTIME_VARIABLE) {
        Some(_) => tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(world.run_async(body)),
        None => world.run(body),
    });
    Some(if run.inspect_err(|error| eprintln!("conformance: {error}")).is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
