//! The job's processes. Each leads a process group, so that a signal reaches whatever it has started too.

use std::ffi::OsString;
use std::fmt;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use anyhow::Context;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions};

use super::cores::Plan;
use super::guard::{self, Guard};

/// How a process ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Status(i32),
    Signal(i32),
}

impl Exit {
    /// The number that a shell would give it.
    pub fn code(self) -> u8 {
        match self {
            Exit::Status(status) => status as u8,
            Exit::Signal(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (*self, signal_hook::low_level::signal_name(i32::from(self.code()) - 128)) {
            (Exit::Status(status), _) => write!(f, "exit status {status}"),
            (Exit::Signal(_), Some(name)) => write!(f, "signal {name}"),
            (Exit::Signal(signal), None) => write!(f, "signal {signal}"),
        }
    }
}

/// Dropping it kills whatever is left of the job.
pub struct Ranks {
    /// Each one's id is also its group's, and must not pass to another process. So none is reaped before the end, unless
    /// one of the `holders` has joined its group.
    children: Vec<Child>,
    holders: Vec<Child>,
    running: Vec<usize>,
    guard: Guard,
}

/// Raises the limit on open files if the job needs it: two pipes, a socket and a process descriptor for each rank.
pub fn allow_open_files(ranks: usize) {
    let (limit, needed) = (process::getrlimit(Resource::Nofile), 4 * ranks as u64 + 256);
    if limit.current.is_some_and(|current| current < needed) {
        let current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
        // If this fails, so will a later call, with the better message.
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
}

/// What a shell returns for a program that it cannot start.
pub fn status_for(error: &anyhow::Error) -> ExitCode {
    match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::NotFound) => 127.into(),
        _ => 126.into(),
    }
}

impl Ranks {
    /// Starts every rank, and returns each one's standard output and error too. Call it on the main thread.
    pub fn start(
        program: &[OsString],
        plan: &Plan,
        enrol: impl Fn(usize, &mut Command),
    ) -> anyhow::Result<(Ranks, Vec<[OwnedFd; 2]>)> {
        let guard = Guard::start().context("cannot start the job's guard")?;
        let (mut ranks, mut pipes) =
            (Ranks { children: Vec::new(), holders: Vec::new(), running: Vec::new(), guard }, Vec::new());
        for rank in 0..plan.size {
            let ((out, to_out), (err, to_err)) = (std::io::pipe()?, std::io::pipe()?);
            let input = if rank == 0 { super::input::for_rank_zero()? } else { Stdio::null() };
            let mut command = Command::new(&program[0]);
            command.args(&program[1..]).process_group(0).stdin(input).stdout(to_out).stderr(to_err);
            command.env("RANKWIRE_RANK", rank.to_string()).env("RANKWIRE_SIZE", plan.size.to_string());
            // This launcher may itself be beneath another.
            command.env_remove(rankwire_shm::LAUNCHER_VARIABLE);
            rankwire_shm::tether(&mut command);
            enrol(rank, &mut command);
            let child = plan.bound(rank, || command.spawn());
            ranks
                .children
                .push(child.with_context(|| format!("cannot start {} as rank {rank}", program[0].display()))?);
            ranks.running.push(rank);
            ranks.guard.add(Pid::from_child(&ranks.children[rank])).context("the job's guard has died")?;
            pipes.push([out.into(), err.into()]);
        }
        Ok((ranks, pipes))
    }

    pub fn running(&self) -> &[usize] {
        &self.running
    }

    /// The ranks whose processes have ended since the last call.
    pub fn exits(&mut self) -> Vec<(usize, Exit)> {
        let mut exits = Vec::new();
        self.running.retain(|&rank| {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            let status = process::waitid(WaitId::Pid(Pid::from_child(&self.children[rank])), options).ok().flatten();
            let exit =
                status.and_then(|it| it.exit_status().map(Exit::Status).or(it.terminating_signal().map(Exit::Signal)));
            exits.extend(exit.map(|exit| (rank, exit)));
            exit.is_none()
        });
        exits
    }

    /// Removes what is left of a process that has ended. Until then, UCX's shared memory takes it to be alive.
    pub fn reap(&mut self, rank: usize) {
        if let Ok(holder) = guard::hold(Pid::from_child(&self.children[rank])) {
            self.holders.push(holder);
            let _ = self.children[rank].wait();
        }
    }

    pub fn signal(&self, signal: Signal) {
        for pid in self.children.iter().map(Pid::from_child) {
            // It fails if the group has no live member.
            let _ = process::kill_process_group(pid, signal);
            if process::getpgid(Some(pid)).is_ok_and(|group| group != pid) {
                let _ = process::kill_process(pid, signal);
            }
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.guard.dismiss();
        self.children.iter_mut().chain(&mut self.holders).for_each(|child| _ = child.wait());
    }
}
