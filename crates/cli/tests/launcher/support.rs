//! Starts jobs, and this binary as their ranks.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use rankwire::Result;
use rustix::process::{Pid, Signal, kill_process};

pub const RANKWIRE: &str = env!("CARGO_BIN_EXE_rankwire");
/// The first argument that makes this binary run one of its programs.
const AS_RANK: &str = "--as-rank";
/// Far beyond what any test takes, so that only a hang reaches it.
const HANG: Duration = Duration::from_secs(120);

/// A name, and a `main` that takes one number.
pub type Program = (&'static str, fn(u64) -> Result<()>);

/// Makes a trial of each function.
macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        vec![$(libtest_mimic::Trial::test(stringify!($test), || {
            $test();
            Ok(())
        })),*]
    };
}
pub(crate) use trials;

pub fn run_program(programs: &[Program]) -> Option<ExitCode> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [flag, name, number] = &args[..] else { return None };
    let (_, program) = programs.iter().find(|(known, _)| flag == AS_RANK && known == name)?;
    let result = program(number.parse().unwrap()).inspect_err(|error| eprintln!("error: {error}"));
    Some(if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The command line of one of this binary's programs.
pub fn program(name: &str, number: u64) -> [String; 4] {
    [std::env::current_exe().unwrap().to_str().unwrap().into(), AS_RANK.into(), name.into(), number.to_string()]
}

/// A command whose output is captured. `words` are the program and its arguments.
pub fn create_command(words: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("RUST_BACKTRACE", "0");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `rankwire` with the words of `line`.
pub fn rankwire(line: &str) -> Command {
    let mut command = create_command(&[RANKWIRE]);
    command.args(line.split_whitespace());
    command
}

/// A job whose ranks run one of this binary's programs.
pub fn job(options: &str, name: &str, number: u64) -> Command {
    let mut command = rankwire(&format!("run {options} --"));
    command.args(program(name, number));
    command
}

/// A job whose ranks run a shell script.
pub fn script(options: &str, text: &str) -> Command {
    let mut command = rankwire(&format!("run {options} -- sh -c"));
    command.arg(text);
    command
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ended {
    /// The sorted lines of a job that must have succeeded.
    #[track_caller]
    pub fn lines(&self) -> Vec<&str> {
        assert_eq!(self.code, Some(0), "{self:?}");
        let mut lines: Vec<_> = self.out.lines().collect();
        lines.sort_unstable();
        lines
    }

    #[track_caller]
    pub fn failed_with(&self, code: i32, message: &str) {
        assert!(self.code == Some(code) && self.err.contains(message), "{self:?}");
    }
}

pub fn run(command: &mut Command) -> Ended {
    finish(command.spawn().unwrap())
}

pub fn finish(child: Child) -> Ended {
    let (pid, (done, waiting)) = (Pid::from_child(&child), std::sync::mpsc::channel());
    std::thread::spawn(move || done.send(child.wait_with_output().unwrap()));
    let Ok(output) = waiting.recv_timeout(HANG) else {
        kill_process(pid, Signal::KILL).unwrap();
        panic!("the job hung: {:?}", waiting.recv_timeout(HANG));
    };
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ended { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
}

/// Starts a job, and waits for `count` lines that each hold a process id.
pub fn start(command: &mut Command, count: usize) -> (Child, Vec<u32>) {
    let mut child = command.spawn().unwrap();
    let lines = BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).lines();
    let pids = lines.take(count).map(|line| line.unwrap().parse().unwrap()).collect();
    (child, pids)
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// The letter for a process's state, unless it has ended.
pub fn state(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !"ZX".contains(*state))
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < HANG, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn all_end(pids: &[u32]) {
    eventually(|| pids.iter().all(|&pid| state(pid).is_none()));
}

pub fn die() -> ! {
    kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    unreachable!("SIGKILL cannot be survived");
}

/// Words that differ with their place and with `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u64> {
    (0..len as u64).map(|at| (seed << 32) + at).collect()
}
