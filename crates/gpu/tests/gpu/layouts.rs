//! Runs a rank program on each way to lay out ranks, processes and GPUs.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use futures::future::BoxFuture;
use rankwire_cluster::LoopbackPort;
use rankwire_collectives::Collectives;
use rankwire_core::{Comm, Element, Result};
use rankwire_gpu::{Buffer, Device};
use rankwire_runtime::World;

use crate::{Case, Runs, child, is_shim};

/// The budget of every layout.
pub const BUDGET: usize = 4 << 20;

/// Only a fault makes a program take this long.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Layout {
    name: &'static str,
    runs: Runs,
    pub process_count: usize,
    pub ranks_per_process: usize,
    /// Whether the ranks take the GPUs in turn, or all use the first.
    uses_all_gpus: bool,
    variables: &'static [(&'static str, &'static str)],
    /// Whether no buffer should pass through the host.
    pub stays_on_device: bool,
}

const THREADS: Layout = Layout {
    name: "threads",
    runs: Runs::Everywhere,
    process_count: 1,
    ranks_per_process: 3,
    uses_all_gpus: false,
    variables: &[],
    stays_on_device: true,
};
const PROCESSES: Layout = Layout { name: "processes", process_count: 3, ranks_per_process: 1, ..THREADS };
const MIXED: Layout = Layout { name: "mixed", process_count: 2, ranks_per_process: 2, uses_all_gpus: true, ..THREADS };

/// A layout in which the stand-in is set up by `variables`.
const fn on_shim(
    name: &'static str,
    base: Layout,
    variables: &'static [(&str, &str)],
    stays_on_device: bool,
) -> Layout {
    Layout { name, runs: Runs::OnShim, uses_all_gpus: true, variables, stays_on_device, ..base }
}

static LAYOUTS: [Layout; 11] = [
    THREADS,
    PROCESSES,
    MIXED,
    Layout { name: "ucx", runs: Runs::WithUcx, variables: &[("RANKWIRE_TRANSPORT", "ucx")], ..PROCESSES },
    on_shim("threads_on_two_gpus", THREADS, &[], true),
    on_shim("threads_without_pools", THREADS, &[("SHIM_POOLS", "0")], true),
    on_shim("threads_without_peer_access", THREADS, &[("SHIM_PEER_ACCESS", "0")], false),
    on_shim("mixed_without_peer_access", MIXED, &[("SHIM_PEER_ACCESS", "0")], false),
    // More queries than one wait makes before it sleeps, and few enough that polling alone ends the work.
    on_shim("mixed_on_slow_gpus", MIXED, &[("SHIM_EVENT_QUERIES", "2000")], true),
    on_shim("processes_without_ipc_export", PROCESSES, &[("SHIM_IPC_EXPORT", "0")], false),
    on_shim("processes_without_ipc_import", PROCESSES, &[("SHIM_IPC_IMPORT", "0")], false),
];

/// What a program's rank is given.
#[derive(Clone)]
pub struct Rank {
    pub comm: Comm,
    pub device: Device,
    pub layout: &'static Layout,
}

pub type Program = fn(Rank) -> BoxFuture<'static, Result<()>>;

/// Cases for each of these async functions, on the layouts that pass the filter.
macro_rules! programs {
    ($runs:ident, $filter:expr => $($function:ident),+ $(,)?) => {
        [$(crate::layouts::list_cases(
            concat!(module_path!(), "::", stringify!($function)).trim_start_matches("gpu::"),
            |rank| Box::pin($function(rank)),
            crate::Runs::$runs,
            $filter,
        )),+].into_iter().flatten()
    };
}
pub(crate) use programs;

pub fn list_cases(name: &str, program: Program, runs: Runs, filter: fn(&Layout) -> bool) -> Vec<Case> {
    let create_case = |layout: &'static Layout| {
        let name = format!("{name}::{}", layout.name);
        let runs = if runs == Runs::Everywhere { layout.runs } else { runs };
        Case { name: name.clone(), runs, body: Box::new(move || layout.run(&name, program)) }
    };
    LAYOUTS.iter().filter(|layout| filter(layout)).map(create_case).collect()
}

impl Layout {
    /// Whether it is threads, processes or both, with nothing denied.
    pub fn is_plain(&self) -> bool {
        self.runs == Runs::Everywhere
    }

    fn run(&'static self, case: &str, program: Program) {
        if env::var_os("RANKWIRE_BUDGET").is_some_and(|budget| budget == *BUDGET.to_string()) {
            return self.run_ranks(program);
        }
        let root = LoopbackPort::reserve().unwrap();
        let spawn = |index: usize| {
            let mut command = child(case);
            command.envs(self.variables.iter().copied()).env("RANKWIRE_BUDGET", BUDGET.to_string());
            command.env("RANKWIRE_RANKS", self.ranks_per_process.to_string()).stdin(Stdio::null());
            if self.process_count > 1 {
                command
                    .env("RANKWIRE_ROOT", root.address().to_string())
                    .env("RANKWIRE_TOKEN", "a token for the GPU tests");
                command.env("RANKWIRE_RANK", index.to_string()).env("RANKWIRE_SIZE", self.process_count.to_string());
                command.env("RANKWIRE_RANKS_PER_PROCESS", self.ranks_per_process.to_string());
                command.env("UCX_NET_DEVICES", "lo");
            }
            command.spawn().unwrap()
        };
        let processes: Vec<_> = (0..self.process_count).map(spawn).collect();
        let statuses: Vec<_> = processes.into_iter().map(|mut process| process.wait().unwrap()).collect();
        let kill_count = statuses.iter().filter(|status| status.signal() == Some(9)).count();
        let success_count = statuses.iter().filter(|status| status.success()).count();
        assert!(kill_count == usize::from(case.contains("killed")), "{statuses:?}");
        assert!(kill_count + success_count == statuses.len(), "{statuses:?}");
    }

    fn run_ranks(&'static self, program: Program) {
        let body = move |comm: Comm| async move {
            let device = if self.uses_all_gpus { Device::for_comm(&comm).await? } else { Device::open(0).await? };
            let rank = Rank { comm: comm.clone(), device, layout: self };
            rankwire_core::Op::new(&comm, program(rank)).timeout(PROGRAM_TIMEOUT).await
        };
        World::from_env().unwrap().run(body).unwrap();
    }
}

/// # Safety
///
/// `F` is the type of that function of the stand-in.
pub unsafe fn get_shim_function<F: Copy>(name: &str) -> F {
    // SAFETY: the library is loaded already, and stays so.
    unsafe { *libloading::Library::new("libcuda.so").unwrap().get(name).unwrap() }
}

impl Rank {
    pub async fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer<T>> {
        let values = values.to_vec();
        Ok(self.device.run(move |stream| stream.upload(&values)).await?)
    }

    pub async fn download<T: Element>(&self, buffer: Buffer<T>) -> Result<Vec<T>> {
        Ok(self.device.run(move |stream| stream.download(&buffer)).await?)
    }

    /// A count that the stand-in keeps for this process. It is `None` on a real GPU.
    pub fn read_counter(&self, name: &str) -> Option<usize> {
        // SAFETY: each of the stand-in's counters has this type.
        is_shim(self.device).then(|| unsafe { get_shim_function::<extern "C" fn() -> usize>(name)() })
    }

    /// Runs `work` on all ranks, and checks that it copies nothing to or from the host unless the layout must.
    pub async fn assert_stays_on_device<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.comm.barrier().await?;
        let before = self.read_counter("shim_get_host_copy_bytes");
        self.comm.barrier().await?;
        let value = work.await?;
        self.comm.barrier().await?;
        let after = self.read_counter("shim_get_host_copy_bytes");
        assert!(before == after || !self.layout.stays_on_device, "host copies went from {before:?} to {after:?} bytes");
        self.comm.barrier().await.map(|()| value)
    }
}

pub fn kill_this_process() {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
}
