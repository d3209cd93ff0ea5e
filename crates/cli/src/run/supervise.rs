//! Follows a job to its end: passes signals on, says which rank failed, and stops the rest.

use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};

use super::failures::{FailedProcess, Failures};
use super::journal::Journal;
use super::output::Output;
use super::ranks::{Exit, Ranks};
use super::wiring::Wiring;

/// A rank that fails because of another can exit before it, so the report waits this long.
const SETTLE: Duration = Duration::from_millis(200);
/// The time from SIGTERM to SIGKILL.
const TERMINATION: Duration = Duration::from_secs(2);
/// Wrappers such as `timeout` signal both the launcher and its group. That is one request, not two.
const REPEAT: Duration = Duration::from_millis(200);
const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// Starts catching signals.
pub fn signals() -> std::io::Result<Receiver<i32>> {
    let caught = [SIGCHLD, SIGTSTP, SIGCONT, SIGUSR1, SIGUSR2].into_iter().chain(ENDING);
    let mut signals =
        signal_hook::iterator::Signals::new(caught.filter(|&signal| signal != SIGHUP || !is_under_nohup()))?;
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .name("signals".into())
        .spawn(move || signals.forever().try_for_each(|it| sender.send(it)))?;
    Ok(receiver)
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask >> (SIGHUP - 1) & 1 == 1)
}

struct Job {
    ranks: Ranks,
    journal: Journal,
    output: Output,
    failures: Failures,
    /// When the launcher was first asked to end the job.
    interrupted: Option<Instant>,
    stopping: bool,
    report_at: Option<Instant>,
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
}

/// Without a `grace` period, the others are never stopped for a rank's failure, and may recover from it.
pub fn supervise(
    ranks: Ranks,
    wiring: &dyn Wiring,
    journal: Journal,
    output: Output,
    signals: &Receiver<i32>,
    grace: Option<Duration>,
) -> anyhow::Result<ExitCode> {
    let (failures, stopping) = (Failures::default(), false);
    let mut job = Job {
        ranks,
        journal,
        output,
        failures,
        interrupted: None,
        stopping,
        report_at: None,
        terminate_at: None,
        kill_at: None,
    };
    while !job.ranks.running().is_empty() {
        let next = [job.report_at, job.terminate_at, job.kill_at].into_iter().flatten().min();
        match signals.recv_timeout(next.map_or(Duration::MAX, |next| next.saturating_duration_since(Instant::now()))) {
            Ok(SIGCHLD) => job.collect(wiring, grace),
            Ok(signal) => job.pass_on(signal),
            Err(_) => {}
        }
        job.keep_time();
    }
    let code = job.failures.conclude(&job.journal, grace.is_none(), &mut job.output);
    drop(job.ranks);
    // The reader of our output may take any time, so a signal must still end the wait.
    let (writer, start) = (job.output.finish(), Instant::now());
    while !writer.is_finished() {
        let pause = (start.elapsed() / 4).min(SETTLE);
        if let Some(signal) = signals.recv_timeout(pause).ok().filter(|signal| ENDING.contains(signal)) {
            return Ok(Exit::Signal(signal).code().into());
        }
        if job.interrupted.is_some() && start.elapsed() > TERMINATION {
            return Ok(code.max(1).into());
        }
    }
    writer.join().unwrap_or(Ok(())).context("cannot write the job's output")?;
    Ok(code.into())
}

impl Job {
    fn collect(&mut self, wiring: &dyn Wiring, grace: Option<Duration>) {
        let exits = self.ranks.exits();
        self.journal.catch_up();
        for (rank, exit) in exits {
            let (how, now) = (format!("its process ended with {exit}"), Instant::now());
            let failure = wiring.ended(rank, &how).or_else(|| self.journal.get_final_failure(rank, &how));
            if let Some(root) = wiring.get_root_address() {
                self.journal.record_exit(rank, root, how);
            }
            if exit != Exit::Status(0) || failure.as_ref().is_some_and(|failure| failure.cut_short) {
                if wiring.needs_reaping() {
                    self.ranks.reap(rank);
                }
                if self.failures.is_empty() {
                    self.terminate_at = grace.and_then(|grace| now.checked_add(grace));
                }
                let (at, cause) = failure.map_or((now, None), |failure| (failure.at, Some(failure.cause)));
                let stopped = self.stopping || self.interrupted.is_some();
                self.failures.add(FailedProcess { rank, exit, cause, at, stopped });
            }
            // Even a success may be the exit that a report was waiting for.
            if !self.failures.is_empty() {
                self.report_at.get_or_insert(now + SETTLE);
            }
        }
    }

    fn keep_time(&mut self) {
        let due = |time: &mut Option<Instant>| time.take_if(|time| *time <= Instant::now()).is_some();
        if due(&mut self.report_at) {
            self.journal.catch_up();
            self.failures.report(&self.journal, self.ranks.running(), &mut self.output);
        }
        if due(&mut self.terminate_at) && !self.ranks.running().is_empty() {
            self.journal.catch_up();
            self.failures.report(&self.journal, &[], &mut self.output);
            let count = self.ranks.running().len();
            let ranks = if count == 1 { format!("rank {}", self.ranks.running()[0]) } else { format!("{count} ranks") };
            self.output.note(format_args!("stopping {ranks}; --keep-going lets the others outlive a failure"));
            self.ranks.signal(Signal::TERM);
            (self.stopping, self.kill_at) = (true, Some(Instant::now() + TERMINATION));
        }
        if due(&mut self.kill_at) {
            self.ranks.signal(Signal::KILL);
        }
    }

    fn pass_on(&mut self, signal: i32) {
        if signal == SIGTSTP {
            self.ranks.signal(Signal::STOP);
            let _ = signal_hook::low_level::emulate_default_handler(signal);
            return;
        }
        if ENDING.contains(&signal) {
            match self.interrupted {
                Some(first) if first.elapsed() > REPEAT => return self.ranks.signal(Signal::KILL),
                Some(_) => return,
                None => self.interrupted = Some(Instant::now()),
            }
        }
        Signal::from_named_raw(signal).into_iter().for_each(|signal| self.ranks.signal(signal));
    }
}
