//! Starts a job's processes with explicit ranks, as a service manager would.

use std::path::Path;
use std::process::{Child, Command, ExitCode};

use rankwire::Token;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::hosts::{self, SecondHost};
use crate::needs::{self, NEW_PREFIX};
use crate::relay::Relay;

/// The layout's number and the size, for this binary as a launcher.
const LAUNCH: &str = "CLUSTER_LAUNCH";
/// The value of `LD_LIBRARY_PATH` for the last process alone.
const LAST_LIBRARY_PATH: &str = "CLUSTER_LAST_LIBRARY_PATH";
/// If set, the hosts are joined through a relay, whose report is printed at the end.
const RELAY: &str = "CLUSTER_RELAY";
/// If set, the transport uses a link between the hosts that drops all packets.
const FIREWALL: &str = "CLUSTER_FIREWALL";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// A process for each rank.
    Loopback,
    /// A process for each rank, with the lower half on one host and the rest on another.
    TwoHosts,
    /// Two hosts with two processes each, which share out the ranks. Smaller worlds leave processes out.
    Mixed,
}

#[derive(Clone)]
pub struct Job {
    pub layout: Layout,
    variables: Vec<(&'static str, String)>,
}

impl Job {
    pub fn on(layout: Layout) -> Job {
        Job { layout, variables: Vec::new() }
    }

    pub fn with(mut self, name: &'static str, value: &str) -> Job {
        self.variables.push((name, value.into()));
        self
    }

    /// UCX between all processes, with the transports that it chooses.
    pub fn ucx() -> Job {
        Job::on(Layout::Loopback).with_ucx()
    }

    pub fn with_ucx(self) -> Job {
        self.with("RANKWIRE_TRANSPORT", "ucx")
    }

    /// Our TCP transport between all processes.
    pub fn tcp() -> Job {
        Job::on(Layout::Loopback).with("RANKWIRE_TRANSPORT", "tcp")
    }

    pub fn without_encryption(self) -> Job {
        self.with("RANKWIRE_ENCRYPTION", "off")
    }

    pub fn ucx_on_tcp() -> Job {
        Job::ucx().with("UCX_TLS", "tcp")
    }

    pub fn shared_memory() -> Job {
        Job::ucx().with("UCX_TLS", "sm")
    }

    pub fn with_new_ucx(self) -> Job {
        self.with("LD_LIBRARY_PATH", &get_new_library_path())
    }

    pub fn with_new_ucx_in_last_process(self) -> Job {
        self.with(LAST_LIBRARY_PATH, &get_new_library_path())
    }

    pub fn with_firewall(self) -> Job {
        let device = hosts::FIREWALLED_DEVICE;
        self.with(FIREWALL, "1").with("UCX_NET_DEVICES", device).with("RANKWIRE_INTERFACE", device)
    }

    pub fn with_relay(self) -> Job {
        self.with(RELAY, "1")
    }

    /// An empty file under the library's name is found first, and cannot be loaded.
    pub fn without_ucx(self) -> Job {
        let directory = concat!(env!("CARGO_TARGET_TMPDIR"), "/no-ucx");
        std::fs::create_dir_all(directory)
            .and_then(|()| std::fs::write(format!("{directory}/libucp.so.0"), ""))
            .unwrap();
        self.with("LD_LIBRARY_PATH", directory)
    }

    /// A command that lacks only the program to start.
    pub fn command(&self, size: usize) -> Command {
        let this = std::env::current_exe().unwrap();
        let mut command = Command::new(if self.layout == Layout::Loopback { &this } else { Path::new("unshare") });
        match self.layout {
            Layout::Loopback => command.env("UCX_NET_DEVICES", "lo"),
            _ => command
                .args(["--user", "--map-root-user", "--net", "--ipc", "--mount"])
                .arg(this)
                .env_remove("UCX_NET_DEVICES"),
        };
        command.env(LAUNCH, format!("{} {size}", self.layout as u8)).env("PATH", needs::path());
        command.envs(self.variables.iter().cloned());
        command
    }
}

fn get_new_library_path() -> String {
    format!("{}/lib", std::env::var(NEW_PREFIX).unwrap_or_default())
}

/// Each process's number of ranks, and whether it is on the second host.
fn processes(layout: Layout, size: usize) -> Vec<(usize, bool)> {
    let count = match layout {
        Layout::Mixed => size.min(2).max(size.div_ceil(2) + usize::from(size == 4)).min(4),
        _ => size,
    };
    let second = |index| layout != Layout::Loopback && index >= count.div_ceil(2);
    (0..count).map(|index| (size / count + usize::from(index < size % count), second(index))).collect()
}

pub fn run_as_launcher() -> Option<ExitCode> {
    let Ok(launch) = std::env::var(LAUNCH) else {
        if std::env::var_os("RANKWIRE_ROOT").is_some() {
            // A rank that hangs goes when its launcher is stopped.
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        }
        return None;
    };
    let [layout, size] = launch.split(' ').map(|word| word.parse().unwrap()).collect::<Vec<usize>>()[..] else {
        panic!()
    };
    let layout = [Layout::Loopback, Layout::TwoHosts, Layout::Mixed][layout];
    let is_relayed = std::env::var_os(RELAY).is_some();
    let second = (layout != Layout::Loopback).then(|| SecondHost::start(is_relayed));
    let relay = is_relayed.then(|| Relay::start(hosts::RELAY_DEVICES));
    second.iter().filter(|_| std::env::var_os(FIREWALL).is_some()).for_each(SecondHost::add_firewalled_link);
    let port = rankwire_cluster::LoopbackPort::reserve().unwrap();
    let root = if second.is_some() { format!("{}:7400", hosts::FIRST) } else { port.address().to_string() };
    let (program, token, processes) =
        (std::env::args_os().nth(1)?, Token::generate().unwrap(), processes(layout, size));
    let start = |(index, &(ranks, far)): (usize, &(usize, bool))| {
        let mut command =
            second.as_ref().filter(|_| far).map_or_else(|| Command::new(&program), |it| it.command(&program));
        command.env_remove(LAUNCH).env("RANKWIRE_ROOT", &root).env("RANKWIRE_TOKEN", &token);
        if index + 1 == processes.len() {
            command.envs(std::env::var_os(LAST_LIBRARY_PATH).map(|path| ("LD_LIBRARY_PATH", path)));
        }
        let numbers =
            [("RANKWIRE_RANK", index), ("RANKWIRE_SIZE", processes.len()), ("RANKWIRE_RANKS_PER_PROCESS", ranks)];
        command.envs(numbers.map(|(name, number)| (name, number.to_string()))).spawn().unwrap()
    };
    let children: Vec<_> = processes.iter().enumerate().map(start).collect();
    // In order, so a killed process stays a zombie while lower ranks run. Its peers must notice its death anyway.
    let statuses: Vec<_> = children.into_iter().map(|mut child: Child| child.wait().unwrap()).collect();
    relay.iter().for_each(|relay| println!("{}", relay.get_report()));
    if statuses.iter().all(|status| status.success()) {
        return Some(ExitCode::SUCCESS);
    }
    eprintln!("the processes ended with {:?}", statuses.iter().map(ToString::to_string).collect::<Vec<_>>());
    Some(ExitCode::FAILURE)
}
