//! The rank programs of the scenarios. Each process that finds what it should prints [`PASSED`].

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rankwire::prelude::*;
use rankwire::{CauseKind, Config, Error, Result};

use crate::{echoes, network_programs, ucx_programs};

#[allow(dead_code)]
#[path = "../../examples/heat.rs"]
mod heat;

pub const PROGRAM: &str = "CLUSTER_PROGRAM";
pub const PASSED: &str = "passed";
pub const TAG: Tag = Tag::new(1, 0);

pub fn run_as_program() -> Option<ExitCode> {
    let program = match std::env::var(PROGRAM).ok()?.as_str() {
        "heat" => heat,
        "two-worlds" => two_worlds,
        "from-code" => from_code,
        "machine-indices" => check_machine_indices,
        "kill" => kill,
        "kill-midway" => kill_midway,
        "service" => service,
        "exit" => exit,
        "echo-of-failure" => || echoes::excuse(run(echoes::failure)),
        "echo-of-poison" => || run(echoes::poison),
        "cut" => cut,
        "busy" => busy,
        "unattended" => unattended,
        "signals" => signals,
        "rank-1-stays-away" => rank_1_stays_away,
        "budgets-differ" => budgets_differ,
        other => ucx_programs::find_program(other)
            .or_else(|| network_programs::find_program(other))
            .unwrap_or_else(|| panic!("there is no program {other}")),
    };
    // In one write, since the processes share their output.
    let report = |error: &Error| std::io::stderr().write_all(format!("error: {error}\n").as_bytes()).unwrap();
    let passed = program().map(|()| println!("{PASSED}")).inspect_err(report);
    Some(if passed.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn run<F: Future<Output = Result<()>> + Send + 'static>(body: fn(Comm) -> F) -> Result<()> {
    World::from_env()?.run(body).map(drop)
}

fn heat() -> Result<()> {
    let plate = |world: World| world.run(|comm| heat::simulate(comm, 24)).map(|mut plates| plates.remove(0));
    let world = World::from_env()?;
    assert!(world.local_ranks().len() < world.size(), "the processes are not one world");
    let first = world.local_ranks()[0] == 0;
    assert!(plate(world)? == if first { plate(World::threads(1))? } else { None }, "the plate differs");
    Ok(())
}

pub async fn count(comm: Comm) -> Result<()> {
    assert!(comm.size() > 1 && comm.allreduce(vec![1usize], Sum).await? == [comm.size()]);
    Ok(())
}

/// All processes share one kernel, and hold equally many ranks.
fn check_machine_indices() -> Result<()> {
    let world = World::from_env()?;
    let rank_count = world.local_ranks().len();
    let check = move |comm: Comm| async move {
        let topology = &comm.endpoint().settings().topology;
        for rank in 0..comm.size() {
            let indices = (topology.get_rank_index_on_host(rank), topology.get_process_index_on_host(rank));
            assert_eq!(indices, (rank, rank / rank_count));
        }
        comm.barrier().await
    };
    world.run(check).map(drop)
}

fn two_worlds() -> Result<()> {
    run(count).and_then(|()| run(count))
}

/// A service that has its settings from elsewhere, and runs its ranks on its own runtime.
fn from_code() -> Result<()> {
    let variable = |name| std::env::var(name).unwrap();
    let mut config = Config::default();
    (config.rank, config.size) = (variable("RANKWIRE_RANK").parse().ok(), variable("RANKWIRE_SIZE").parse().ok());
    (config.root, config.token) = (Some(variable("RANKWIRE_ROOT")), variable("RANKWIRE_TOKEN").parse().ok());
    (config.transport, config.ranks_per_process) = (rankwire::Transport::Ucx, 3);
    let world = World::new(config)?;
    assert_eq!((world.size(), world.local_ranks().len()), (6, 3));
    tokio::runtime::Runtime::new()?.block_on(world.run_async(count)).map(drop)
}

/// Waits for the other rank of two to be lost.
async fn lose_the_peer(comm: &Comm, detail: &str) -> Result<()> {
    let (peer, start) = (1 - comm.rank(), Instant::now());
    match comm.recv::<u8>(&mut [], peer, TAG).await {
        Err(Error::RankFailed { rank, cause }) if rank == peer && cause.kind == CauseKind::Unreachable => {
            eprintln!("after {:?}: rank {rank} {cause}", start.elapsed());
            assert!(cause.detail.contains(detail));
        }
        other => panic!("{other:?}"),
    }
    comm.acknowledge_failures();
    Ok(())
}

pub fn die() {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
}

fn kill() -> Result<()> {
    run(|comm| async move {
        comm.barrier().await?;
        if comm.rank() == 1 {
            die();
        }
        lose_the_peer(&comm, "connection to its process was lost").await
    })
}

/// The sender dies with most of a message still in its own memory.
fn kill_midway() -> Result<()> {
    run(|comm| async move {
        comm.barrier().await?;
        if comm.rank() == 1 {
            comm.send_vec(vec![0u8; 120 << 20], 0, TAG).await?;
            die();
        }
        lose_the_peer(&comm, "connection to its process was lost").await
    })
}

/// A world fails on a service's runtime, which goes on to run another.
fn service() -> Result<()> {
    let body = |comm: Comm| async move {
        comm.barrier().await?;
        if comm.rank() == 1 {
            die();
        }
        comm.barrier().await
    };
    let (runtime, world) = (tokio::runtime::Runtime::new()?, World::from_env()?);
    let failed = runtime.block_on(world.run_async(body));
    assert!(matches!(failed, Err(Error::RankFailed { rank: 1, .. })), "{failed:?}");
    runtime.block_on(World::threads(2).run_async(count)).map(drop)
}

/// UCX's destructors run while the ranks are still using it.
fn exit() -> Result<()> {
    let body = |comm: Comm| async move {
        comm.barrier().await?;
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(20));
            println!("{PASSED}");
            std::process::exit(0)
        });
        while comm.allreduce(vec![0u32; 100_000], Sum).await.is_ok() {}
        std::future::pending::<Result<()>>().await
    };
    World::from_env()?.run(body).map(drop)
}

/// The link goes in the middle of a long message.
fn cut() -> Result<()> {
    run(|comm| async move {
        comm.barrier().await?;
        if comm.rank() == 0 {
            comm.recv::<u8>(&mut [], 1, Tag::new(2, 0)).await?;
            comm.send_vec(vec![1u8; 100 << 20], 1, Tag::new(3, 0)).await?;
            crate::hosts::cut_the_link();
        } else {
            comm.send::<u8>(&[], 0, Tag::new(2, 0)).await?;
        }
        lose_the_peer(&comm, "").await
    })
}

/// Rank 1 makes no call for much longer than the peers' timeout.
fn busy() -> Result<()> {
    let timeout = Config::from_env()?.peer_timeout;
    let body = move |comm: Comm| async move {
        if comm.rank() == 1 {
            std::thread::sleep(2 * timeout);
        }
        count(comm).await
    };
    World::from_env()?.run(body).map(drop)
}

/// A burst and a long message must arrive while their sender makes no call. Their receiver says so through a file.
fn unattended() -> Result<()> {
    run(|comm| async move {
        let lengths = [8; 40].into_iter().chain([20 << 20]).chain([8; 40]);
        if comm.rank() == 1 {
            let path = comm.recv_value::<String>(0, TAG).await?.0.unwrap();
            for len in lengths {
                assert!(comm.recv_vec::<u8>(0, TAG).await?.0 == vec![7; len]);
            }
            return Ok(std::fs::remove_file(path)?);
        }
        let file = tempfile::NamedTempFile::new()?;
        comm.send_value(&file.path().display().to_string(), 1, TAG).await?;
        for len in lengths {
            comm.send_vec(vec![7u8; len], 1, TAG).await?;
        }
        while file.path().exists() {
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    })
}

fn signals() -> Result<()> {
    /// The handlers of the standard signals, and this thread's signal stack.
    #[allow(unsafe_code)]
    fn handlers() -> (Vec<libc::sighandler_t>, usize) {
        // SAFETY: zeros are valid for both structures, and with nothing new to set the calls only write them.
        unsafe {
            let (mut action, mut stack): (libc::sigaction, libc::stack_t) = std::mem::zeroed();
            libc::sigaltstack(std::ptr::null(), &mut stack);
            let handler = |signal| (libc::sigaction(signal, std::ptr::null(), &mut action), action.sa_sigaction).1;
            ((1..32).map(handler).collect(), stack.ss_sp.addr())
        }
    }
    let (before, world) = (handlers(), World::from_env()?);
    assert!(std::fs::read_to_string("/proc/self/maps")?.contains("libucp"));
    assert_eq!(handlers(), before);
    world.run(count)?;
    assert_eq!(handlers(), before);
    Ok(())
}

pub fn expect_error(config: Config, text: &str) -> Result<()> {
    let error = World::new(config).err().expect("the world started").to_string();
    assert!(error.contains(text), "{error}");
    Ok(())
}

fn rank_1_stays_away() -> Result<()> {
    let mut config = Config::from_env()?;
    config.start_timeout = Duration::from_secs(1);
    if std::env::var("PMIX_RANK").is_ok_and(|rank| rank == "1") {
        // The launcher ends it when the other has left.
        std::thread::sleep(Duration::from_secs(60));
    }
    expect_error(config, "rank 1 did not join")
}

fn budgets_differ() -> Result<()> {
    let mut config = Config::from_env()?;
    config.budget += usize::from(config.rank == Some(2));
    expect_error(config, "budget: ranks 0 and 2 differ")
}
