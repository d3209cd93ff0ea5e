//! A process that kills the job if the launcher dies, which a launcher hit by SIGKILL cannot do for itself.
//!
//! The kernel kills the launcher's own children. The guard is for the processes that those have started.

use std::io::{BufRead, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

/// The name of the hidden subcommand.
pub const COMMAND: &str = "run-guard";

pub struct Guard(Child);

impl Guard {
    pub fn start() -> std::io::Result<Guard> {
        spawn(0, Stdio::piped()).map(Guard)
    }

    pub fn add(&mut self, group: Pid) -> std::io::Result<()> {
        self.0.stdin.iter_mut().try_for_each(|pipe| pipe.write_all(format!("{}\n", group.as_raw_pid()).as_bytes()))
    }

    /// Ends the guard without its killing anything.
    pub fn dismiss(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts a process in `group` that ends at once. Until it is reaped, the group's id cannot be given to another.
pub fn hold(group: Pid) -> std::io::Result<Child> {
    spawn(group.as_raw_pid(), Stdio::null())
}

fn spawn(group: i32, input: Stdio) -> std::io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(COMMAND).process_group(group).stdin(input).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// Reads process groups from standard input, and kills them when that closes.
pub fn run() -> anyhow::Result<ExitCode> {
    let lines = std::io::stdin().lock().lines().map_while(Result::ok);
    // Group 1 would mean every process.
    let groups: Vec<_> =
        lines.filter_map(|line| line.parse().ok().filter(|&id| id > 1).and_then(Pid::from_raw)).collect();
    groups.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
    Ok(ExitCode::SUCCESS)
}
