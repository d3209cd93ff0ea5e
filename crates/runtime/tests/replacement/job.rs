//! Starts the test's own executable as the processes of a job on loopback.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use rankwire_cluster::{LoopbackPort, Token};
use rustix::process::{Pid, Signal, kill_process};

use crate::program::{OUTPUT_PREFIX, PROGRAM_VARIABLE, WRONG_ANSWER, run_if_child};

/// Far longer than any step takes on a loaded machine.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(50);

/// Environment variables, each with its value.
pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// Dropping it kills it.
pub struct Process {
    child: Child,
    output: Receiver<String>,
}

impl Process {
    pub fn send_command(&mut self, command: &str) {
        // If it has exited, its output says why.
        let _ = writeln!(self.child.stdin.as_mut().unwrap(), "{command}");
    }

    #[track_caller]
    pub fn read_output(&self) -> String {
        self.output.recv_timeout(OUTPUT_TIMEOUT).expect("the process printed nothing")
    }

    #[track_caller]
    pub fn assert_output_contains(&self, expected: &str) {
        let output = self.read_output();
        assert!(output.contains(expected), "{output:?} lacks {expected:?}");
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub struct Job {
    pub processes: Vec<Process>,
    pub restart_counts: Vec<u32>,
    /// One for each process. The first is the root's.
    ports: Vec<LoopbackPort>,
    variables: Vec<(String, String)>,
}

impl Job {
    /// A variable with the value `own` gets a port of each process's own, which for process 0 is the root's.
    pub fn start(size: usize, program: &str, variables: Variables<'_>) -> Job {
        run_if_child();
        let ports: Vec<_> = (0..size).map(|_| LoopbackPort::reserve().unwrap()).collect();
        let common = [
            (PROGRAM_VARIABLE, program.into()),
            ("RANKWIRE_SIZE", size.to_string()),
            ("RANKWIRE_ROOT", ports[0].address().to_string()),
            ("RANKWIRE_TOKEN", Token::generate().unwrap()),
        ];
        let variables = common.into_iter().chain(variables.iter().map(|&(name, value)| (name, value.into())));
        let variables = variables.map(|(name, value)| (name.into(), value)).collect();
        let mut job = Job { processes: Vec::new(), restart_counts: vec![0; size], ports, variables };
        job.processes = (0..size).map(|index| job.spawn_process(index, &[])).collect();
        job
    }

    pub fn spawn_process(&self, index: usize, overrides: Variables<'_>) -> Process {
        let port = self.ports[index].address().port().to_string();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"])
            .envs(self.variables.iter().map(|(name, value)| (name, if value == "own" { &port } else { value })))
            .env("RANKWIRE_RANK", index.to_string())
            .envs(overrides.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let ((sender, output), stdout) = (channel(), BufReader::new(child.stdout.take().unwrap()));
        let lines = stdout.lines().map_while(Result::ok);
        let lines = lines.filter_map(|line| line.strip_prefix(OUTPUT_PREFIX).map(String::from));
        std::thread::spawn(move || lines.for_each(|line| drop(sender.send(line))));
        Process { child, output }
    }

    /// Starts a process again, with the environment of its first start.
    pub fn restart(&mut self, index: usize) {
        self.processes[index].kill();
        self.processes[index].output.iter().for_each(|output| assert!(!output.contains(WRONG_ANSWER), "{output}"));
        self.processes[index] = self.spawn_process(index, &[]);
        self.restart_counts[index] += 1;
    }

    /// Waits until every caller in every process has had a new answer, and checks the ranks' restart counts.
    #[track_caller]
    pub fn check(&mut self) {
        let variable = self.variables.iter().find(|(name, _)| name == "RANKWIRE_RANKS_PER_PROCESS");
        let rank_count = variable.map_or(1, |(_, value)| value.parse().unwrap());
        let expected = Vec::from_iter(self.restart_counts.iter().flat_map(|count| vec![count; rank_count]));
        self.processes.iter_mut().for_each(|process| process.send_command("check"));
        for process in &self.processes {
            assert_eq!(process.read_output(), format!("{expected:?}"));
        }
    }

    /// Starts each process that exits again, as a service manager does, until all have had new answers.
    pub fn supervise_until_answered(&mut self) {
        let (start, mut pending) = (Instant::now(), Vec::from_iter(0..self.processes.len()));
        self.processes.iter_mut().for_each(|process| process.send_command("check"));
        while !pending.is_empty() {
            assert!(start.elapsed() < OUTPUT_TIMEOUT, "the processes {pending:?} have had no answers");
            for index in 0..self.processes.len() {
                let Ok(output) = self.processes[index].output.recv_timeout(Duration::from_millis(1)) else { continue };
                pending.retain(|&other| other != index);
                if !output.starts_with('[') {
                    assert!(!output.contains(WRONG_ANSWER), "{output}");
                    self.processes[index] = self.spawn_process(index, &[]);
                    self.processes[index].send_command("check");
                    pending.push(index);
                }
            }
        }
    }

    #[track_caller]
    pub fn stop(mut self) {
        self.processes[0].send_command("stop");
        for process in &self.processes {
            assert_eq!(process.read_output(), "ended");
        }
    }
}
