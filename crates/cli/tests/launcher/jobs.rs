//! Whole programs under the launcher, also where the machine is stingy.

use std::process::{Command, Stdio};
use std::time::Duration;

use libtest_mimic::Trial;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire::Result;
use rankwire::prelude::*;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::*;

pub const PROGRAMS: &[Program] = &[("long", long), ("confined", confined), ("idle", idle), ("absent", absent)];
const TAG: Tag = Tag::new(1, 0);

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![
        long_messages_need_no_process_vm_readv,
        memory_that_cannot_be_had_is_reported_at_the_start,
        sends_arrive_while_their_sender_is_away,
        idle_ranks_sleep,
        bench_runs_as_processes,
        bloom_gives_the_same_results_as_processes,
    ];
    let allowed = with_small_shm().arg("true").output().is_ok_and(|output| output.status.success());
    let mount = trials![sixteen_ranks_send_256_mib_in_64_mb].into_iter();
    trials.extend(mount.map(|trial| trial.with_ignored_flag(!allowed).with_kind("needs a mount namespace")));
    trials.extend(
        trials![heat_draws_the_same_picture].into_iter().map(|it| it.with_ignored_flag(true).with_kind("long")),
    );
    trials
}

/// The first rank sends the last this many mebibytes, and then each sends each a little.
fn long(mebibytes: u64) -> Result<()> {
    let run = World::from_env()?.run(move |comm| async move {
        let (len, last) = ((mebibytes as usize) << 17, comm.size() - 1);
        if comm.rank() == 0 {
            comm.send(&pattern(0, len), last, TAG).await?;
        } else if comm.rank() == last {
            assert!(comm.recv_vec::<u64>(0, TAG).await?.0.into_iter().eq(0..len as u64));
            println!("arrived");
        }
        let blocks = comm.alltoall(vec![comm.rank(); comm.size() << 14]).await?;
        assert!(blocks.into_iter().enumerate().all(|(at, from)| from == at >> 14));
        Ok(())
    });
    run.map(drop)
}

/// Like [`long`], without the calls that Docker and older kernels refuse.
fn confined(mebibytes: u64) -> Result<()> {
    let denied = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_ptrace, libc::SYS_pidfd_open];
    let (rules, refusal) = (denied.map(|call| (call, Vec::new())).into(), SeccompAction::Errno(libc::EPERM as u32));
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    long(mebibytes)
}

fn long_messages_need_no_process_vm_readv() {
    assert_eq!(run(&mut job("-n 2", "confined", 16)).lines(), ["arrived"]);
}

/// A command that runs its arguments with a 64 MB `/dev/shm` of their own, as in Docker.
fn with_small_shm() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--mount", "sh", "-c"]);
    command.args([r#"mount -t tmpfs -o size=64000000 tmpfs /dev/shm && exec "$@""#, "sh"]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn sixteen_ranks_send_256_mib_in_64_mb() {
    assert!(rankwire_shm::footprint(16).unwrap() < 64_000_000);
    let ended = run(with_small_shm().args([RANKWIRE, "run", "-n", "16", "--"]).args(program("long", 256)));
    assert_eq!(ended.lines(), ["arrived"]);
}

fn memory_that_cannot_be_had_is_reported_at_the_start() {
    let ended = run(script("-n 1", r#"ulimit -f 1000; exec "$0" run -n 16 -- echo started"#).arg(RANKWIRE));
    ended.failed_with(1, "16 ranks need 39 MiB of shared memory");
    assert_eq!(ended.out, "");
}

/// Rank 0 sends far more than the rings and its pool hold, and then makes no call until rank 1 has it all.
fn absent(_: u64) -> Result<()> {
    let run = World::from_env()?.run_blocking(|comm| {
        let lengths = (0..6000).map(|number| if number % 1000 == 999 { 1 << 19 } else { number % 5 }).enumerate();
        for (number, len) in lengths {
            match (comm.rank(), pattern(number as u64, len)) {
                (0, words) if number % 2000 < 1000 => comm.send(&words, 1, TAG).wait()?,
                (0, words) => comm.send_vec(words, 1, TAG).wait()?,
                (_, words) => {
                    std::thread::sleep(Duration::from_millis(if number == 0 { 100 } else { 0 }));
                    assert!(comm.recv_vec::<u64>(0, TAG).wait()?.0 == words);
                }
            }
        }
        if comm.rank() == 1 {
            std::fs::write("received", "")?;
        }
        eventually(|| std::path::Path::new("received").exists());
        Ok(())
    });
    run.map(drop)
}

fn sends_arrive_while_their_sender_is_away() {
    let scratch = tempfile::tempdir().unwrap();
    assert!(run(job("-n 2", "absent", 0).current_dir(&scratch)).lines().is_empty());
}

/// The nanoseconds that this process's threads have run.
fn time_on_cores() -> u128 {
    Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime)).unwrap().as_nanos()
}

/// Each rank prints the time that its process ran while it waited this many seconds for a message.
fn idle(seconds: u64) -> Result<()> {
    let run = World::from_env()?.run(move |comm| async move {
        comm.barrier().await?;
        let before = time_on_cores();
        assert!(comm.probe(ANY_SOURCE, TAG).timeout(Duration::from_secs(seconds)).await.is_err());
        let used = time_on_cores() - before;
        comm.barrier().await.map(|()| println!("{used}"))
    });
    run.map(drop)
}

fn idle_ranks_sleep() {
    let ended = run(&mut job("-n 16", "idle", 5));
    let share = ended.lines().iter().map(|used| used.parse::<f64>().unwrap()).sum::<f64>() / 5e9;
    println!("16 idle ranks used {:.3}% of a core", 100.0 * share);
    assert!(ended.lines().len() == 16 && share < 0.01);
}

fn bench_runs_as_processes() {
    let mut launched = rankwire("run -n 3 --");
    launched.args([RANKWIRE, "bench", "barrier", "--json"]);
    for mut command in [rankwire("bench barrier -n 3 --transport shm --json"), launched] {
        let row: serde_json::Value = serde_json::from_str(&run(&mut command).lines().concat()).unwrap();
        assert!(row["transport"] == "shm" && row["ranks"] == 3 && row["microseconds"].as_f64() > Some(0.0), "{row}");
    }
}

fn bloom_gives_the_same_results_as_processes() {
    let (scratch, mut random) = (tempfile::tempdir().unwrap(), SmallRng::seed_from_u64(1));
    let dna: String = (0..2_000_000).map(|_| ['A', 'C', 'G', 'T'][random.random_range(0..4)]).collect();
    let reads: String = (0..19_000).map(|read| format!(">{read}\n{}\n", &dna[100 * read..][..100])).collect();
    std::fs::write(scratch.path().join("host.fa"), format!(">host\n{}\n", &dna[..1_000_000])).unwrap();
    std::fs::write(scratch.path().join("reads.fa"), reads).unwrap();
    let [alone, launched] = [0, 1].map(|launched| {
        let bloom = |line: String| {
            let mut command = rankwire(["", "run -n 3 --"][launched]);
            command.args([RANKWIRE].repeat(launched)).arg("bloom").args(line.split(' ')).current_dir(&scratch);
            let ended = run(&mut command);
            assert_eq!(ended.code, Some(0), "{ended:?}");
            ended.out
        };
        bloom(format!("build host.fa -o {launched}.rwb"));
        let filter = std::fs::read(scratch.path().join(format!("{launched}.rwb"))).unwrap();
        (filter, bloom(format!("screen {launched}.rwb reads.fa")))
    });
    assert!(alone == launched && alone.1.lines().count() >= 20_000);
}

fn heat_draws_the_same_picture() {
    let mut build = Command::new(env!("CARGO"));
    build.args([
        "build",
        "--release",
        "--package",
        "rankwire-examples",
        "--example",
        "heat",
        "--message-format",
        "json",
    ]);
    let messages = String::from_utf8(build.stderr(Stdio::inherit()).output().unwrap().stdout).unwrap();
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let heat = messages.find_map(|message| message["executable"].as_str().map(String::from)).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    assert_eq!(run(Command::new(&heat).arg("threads.png").current_dir(&scratch)).code, Some(0));
    let ended = run(rankwire("run -n 4 --").args([&heat, "shm.png"]).current_dir(&scratch));
    assert!(ended.lines().len() == 1 && ended.out.starts_with("4 ranks"), "{ended:?}");
    let [threads, shm] = ["threads.png", "shm.png"].map(|name| std::fs::read(scratch.path().join(name)).unwrap());
    assert!(threads == shm);
}
