//! Every case runs twice: as `shim::`, on the host through `tests/shim`, and as `gpu::`, on a real GPU. Each run is a
//! child process, since a process has one driver. The `nvrtc::` tests only compile.

mod actor;
mod collectives;
mod float16;
mod keys;
mod kmer;
mod layouts;
mod libraries;
mod messages;
mod nvrtc_selection;
#[path = "../shim/mod.rs"]
mod shim;
mod transfers;

use std::env;
use std::process::{Command, ExitCode};
use std::sync::{Arc, LazyLock};

use libtest_mimic::{Arguments, Failed, Trial};
use rankwire_gpu::{Device, Stream};
use shim::Shim;

/// Names the case that a child process is to run.
const CASE: &str = "RANKWIRE_GPU_CASE";

#[derive(Clone, Copy, PartialEq)]
enum Runs {
    Everywhere,
    OnShim,
    OnGpu,
    /// Only as a step of another test.
    OnRequest,
    /// Everywhere, if UCX is installed.
    WithUcx,
}

struct Case {
    name: String,
    runs: Runs,
    body: Box<dyn Fn()>,
}

/// Cases named after their functions.
macro_rules! cases {
    ($runs:ident: $($function:path),+ $(,)?) => {
        [$(crate::Case {
            name: format!("{}::{}", module_path!().trim_start_matches("gpu::"), stringify!($function).replace("::", "")),
            runs: crate::Runs::$runs,
            body: Box::new($function),
        }),+]
    };
}
pub(crate) use cases;

fn all_cases() -> impl Iterator<Item = Case> {
    let groups = [actor::all, collectives::all, float16::all, keys::all, kmer::all, messages::all, transfers::all];
    groups.into_iter().flat_map(|group| group()).chain(libraries::steps())
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn device() -> Device {
    block_on(Device::open(0)).unwrap()
}

/// Runs a task that has to succeed.
fn task<T: Send + 'static>(work: impl FnOnce(&mut Stream) -> rankwire_gpu::Result<T> + Send + 'static) -> T {
    block_on(device().run(work)).unwrap()
}

/// An input size: small on the shim, and on a GPU enough to occupy all of it.
fn size(on_shim: usize, on_gpu: usize) -> usize {
    if is_shim(device()) { on_shim } else { on_gpu }
}

fn is_shim(device: Device) -> bool {
    device.gpu().name == "host shim"
}

fn child(case: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(CASE, case);
    command
}

fn passes(command: &mut Command) -> Result<(), Failed> {
    let output = command.output()?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(()) } else { Err(format!("{}\n{said}", output.status).into()) }
}

type LazyShim = Arc<LazyLock<Shim>>;

fn shim_trial(name: &str, shim: &LazyShim, body: impl FnOnce(&Shim) -> Result<(), Failed> + Send + 'static) -> Trial {
    let shim = shim.clone();
    Trial::test(format!("shim::{name}"), move || body(&shim)).with_ignored_flag(!shim::can_build())
}

fn main() -> ExitCode {
    if let Ok(name) = env::var(CASE) {
        (all_cases().find(|case| case.name == name).expect("no such case").body)();
        return ExitCode::SUCCESS;
    }
    let shim: LazyShim = Arc::new(LazyLock::new(Shim::build));
    let cache = Arc::new(tempfile::tempdir().unwrap());
    let has_gpu = rankwire_gpu::gpus().is_ok();
    let has_ucx = rankwire_ucx::version().is_ok();
    let mut trials = libraries::trials(&shim);
    for Case { name, runs, .. } in all_cases() {
        let lacks_ucx = runs == Runs::WithUcx && !has_ucx;
        if matches!(runs, Runs::Everywhere | Runs::OnShim | Runs::WithUcx) {
            let mut command = child(&name);
            let trial = shim_trial(&name, &shim, move |shim| passes(shim.apply(&mut command)));
            trials.push(trial.with_ignored_flag(lacks_ucx || !shim::can_build()));
        }
        if matches!(runs, Runs::Everywhere | Runs::OnGpu | Runs::WithUcx) {
            let (mut command, cache) = (child(&name), cache.clone());
            let body = move || passes(command.env("RANKWIRE_CACHE_DIR", cache.path()));
            trials.push(Trial::test(format!("gpu::{name}"), body).with_ignored_flag(lacks_ucx || !has_gpu));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
