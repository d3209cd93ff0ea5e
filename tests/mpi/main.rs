//! Runs the conformance suite, and the tests of start-up, attaching and failure, on the MPI that this is linked to.
//!
//! `MPIRUN` names that MPI's launcher. This binary is also its own ranks, and everything stays on loopback.

#[cfg(feature = "mpi")]
#[allow(unsafe_code)]
mod host;
#[cfg(feature = "mpi")]
mod programs;

use std::process::{Command, ExitCode, Stdio};

use libtest_mimic::Trial;
use rankwire::{Config, Transport, World};
use rankwire_conformance::Target;

/// Tells a started binary which program to run.
const PROGRAM: &str = "MPI_PROGRAM";
/// A process prints this if it found what it should.
const PASSED: &str = "the program passed";

const PAGE: &str = include_str!("../../docs/mpi.md");
const LOCAL_MPI: &str = include_str!("../local-mpi.env");
/// Looking for a fast network would take most of each test's time.
const QUICK_START: [(&str, &str); 4] = [
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("HWLOC_COMPONENTS", "-gl,-opencl,-pci,-linuxio"),
    ("UCX_TLS", "sm,self"),
];

/// Programs that every process passes, and on how many.
const PROGRAMS: [(&str, usize); 24] = [
    ("a_ranks_child_gets_threads", 2),
    ("the_heat_plate_is_identical", 3),
    ("a_message_of_several_pieces_keeps_its_place", 2),
    ("a_burst_arrives_while_its_sender_computes", 2),
    ("a_busy_rank_is_not_given_up", 2),
    ("a_dropped_world_is_a_failure", 2),
    ("an_end_does_not_overtake_a_failure", 3),
    ("an_end_does_not_overtake_a_poison", 3),
    ("the_hosts_runtime_can_run_the_rank", 2),
    ("signal_handlers_stay_the_hosts", 2),
    ("two_worlds_coexist_and_the_last_finalises", 2),
    ("budgets_must_agree", 3),
    ("encryption_must_agree", 2),
    ("mpi_sees_a_payload_only_without_encryption", 2),
    ("an_initialised_host_keeps_its_messages_and_its_mpi", 2),
    ("a_world_runs_on_part_of_the_hosts_processes", 4),
    ("an_attached_rank_ends_without_waiting", 2),
    ("thread_single_is_refused", 1),
    ("thread_funneled_is_refused", 1),
    ("thread_serialized_needs_the_hosts_word", 2),
    ("a_finalised_mpi_is_refused", 1),
    ("unusable_communicators_are_refused", 2),
    ("finalising_beneath_a_world_fails_its_rank", 2),
    ("another_mpis_launcher_is_refused", 1),
];

#[derive(Clone)]
struct Launcher {
    program: String,
    is_mpich: bool,
}

fn on_loopback(program: &str) -> Command {
    let mut command = Command::new(program);
    command.envs(LOCAL_MPI.lines().filter_map(|line| line.split_once('='))).envs(QUICK_START);
    command
}

/// Checks how many of a job's processes pass, and whether the job as a whole does.
fn check(job: &mut Command, program: &str, passes: usize, succeeds: bool) -> Result<(), String> {
    job.arg(std::env::current_exe().map_err(|error| error.to_string())?);
    job.env("MPIEXEC_TIMEOUT", "200").env(PROGRAM, program).stdin(Stdio::null());
    let output = job.output().map_err(|error| error.to_string())?;
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    let found = (text.matches(PASSED).count(), output.status.success());
    if found == (passes, succeeds) { Ok(()) } else { Err(format!("{}\n{text}", output.status)) }
}

impl Launcher {
    fn command(&self, size: usize) -> Command {
        let mut command = on_loopback(&self.program);
        command.args(if self.is_mpich { &[][..] } else { &["--oversubscribe", "--bind-to", "none"] });
        command.env("RANKWIRE_TRANSPORT", "mpi").args(["-n", &size.to_string()]);
        command
    }

    fn check(&self, program: &str, size: usize, passes: usize, succeeds: bool) -> Result<(), String> {
        let mut command = self.command(size);
        if program.contains("several_pieces") {
            // TLS would cut it into parts that are shorter than a piece.
            command.env("RANKWIRE_ENCRYPTION", "off");
        }
        if program.contains("overtake") {
            // Shared memory moves a long message in one call, which leaves no time to overtake it.
            command.env("OMPI_MCA_btl", "self,tcp");
        }
        check(&mut command, program, passes, succeeds)
    }

    /// Runs the manual's line, with this launcher and this program.
    fn check_manual(&self) -> Result<(), String> {
        let line = PAGE.lines().find_map(|line| line.strip_suffix(" target/release/my-program"));
        let words = line.ok_or("the page starts no program")?.split(' ');
        let words = words.map(|word| if word == "mpirun" { &self.program } else { word });
        check(on_loopback("env").args(words), "the_heat_plate_is_identical", 3, true)
    }
}

fn main() -> ExitCode {
    #[cfg(feature = "mpi")]
    if let Ok(name) = std::env::var(PROGRAM) {
        programs::run(&name);
        println!("{PASSED}");
        return ExitCode::SUCCESS;
    }
    let program = std::env::var("MPIRUN").unwrap_or("mpirun".into());
    let banner = || Command::new(&program).arg("--version").output().ok();
    let banner = cfg!(feature = "mpi").then(banner).flatten();
    let missing = match &banner {
        None if cfg!(feature = "mpi") => Some(format!("needs {program}")),
        None => Some("needs the mpi feature".into()),
        Some(_) => None,
    };
    let is_mpich = banner.is_some_and(|banner| String::from_utf8_lossy(&banner.stdout).contains("HYDRA"));
    let launcher = Launcher { program, is_mpich };

    let with_mpi =
        |trial: Trial| trial.with_ignored_flag(missing.is_some()).with_kind(missing.clone().unwrap_or_default());
    let trial = |name: &'static str, size, passes, succeeds| {
        let launcher = launcher.clone();
        with_mpi(Trial::test(format!("mpi::{name}"), move || Ok(launcher.check(name, size, passes, succeeds)?)))
    };
    let mut trials = Vec::from(PROGRAMS.map(|(name, size)| trial(name, size, size, true)));
    trials.push(trial("a_stopped_process_is_given_up_and_nobody_hangs", 3, 2, false));
    let manual = launcher.clone();
    trials.push(with_mpi(Trial::test("mpi::the_manuals_command_runs", move || Ok(manual.check_manual()?))));
    if !cfg!(feature = "mpi") {
        trials.push(Trial::test("asking_for_mpi_names_the_feature", || {
            let mut config = Config::default();
            config.transport = Transport::Mpi;
            let error = World::new(config).err().ok_or("the world started")?.to_string();
            if error.contains("--features mpi") { Ok(()) } else { Err(error.into()) }
        }));
    }
    let create_target = |name, encryption: &'static str| {
        let launcher = launcher.clone();
        let create_command = move |size| {
            let mut command = launcher.command(size);
            command.env("RANKWIRE_ENCRYPTION", encryption);
            command
        };
        Target::launched(name, create_command).at_sizes(|size| size <= 16)
    };
    let targets = [
        create_target("mpi", "on").quick(|case, size| size == 3 || size == 1 || case.victims > 0 && size <= 6),
        create_target("mpi-plain", "off").quick(|_, size| size == 2),
    ];
    rankwire_conformance::main_with(targets.map(|target| target.unless(missing.clone())).into(), trials)
}
