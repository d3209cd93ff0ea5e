//! Relations between parent and child processes.

use std::fmt::Display;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};

/// Has the kernel kill the process that `command` starts when the thread that starts it ends, however that happens.
pub fn tether(command: &mut Command) {
    let parent = getpid();
    let hook = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the request was made.
        if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: the hook makes two system calls and allocates nothing, so it is safe between fork and exec.
    unsafe { command.pre_exec(hook) };
}

/// The parent of `process`, then its parent, and so on. `process` is a name under `/proc`: a process id or `self`.
pub fn list_ancestors(process: impl Display) -> impl Iterator<Item = Pid> {
    std::iter::successors(read_parent(process), |pid| read_parent(pid.as_raw_pid()))
}

fn read_parent(process: impl Display) -> Option<Pid> {
    let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Pid::from_raw(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?)
}
