//! Which processes are ranks, and of which world.

use std::process::Command;
use std::time::Duration;

use libtest_mimic::Trial;
use rankwire::prelude::*;
use rankwire::{Config, Result, Transport};
use rankwire_runtime::Connection;
use rankwire_shm::{Process, Rendezvous};

use crate::support::*;

pub const PROGRAMS: &[Program] = &[
    ("sum", sum),
    ("configured", configured),
    ("parent", parent),
    ("both", both),
    ("deserter", deserter),
    ("mesh", mesh),
];

pub fn trials() -> Vec<Trial> {
    trials![
        a_process_can_run_one_world_after_another,
        a_script_can_run_one_program_after_another,
        a_world_configured_in_code_joins,
        two_worlds_at_once_are_refused,
        a_ranks_child_is_no_rank,
        a_ranks_child_does_not_keep_it_alive,
        a_stale_ticket_is_an_error,
        jobs_do_not_collide_after_a_killed_one,
        processes_of_several_ranks_share_memory_without_a_launcher,
    ]
}

/// Runs `worlds` worlds in turn.
fn sum(worlds: u64) -> Result<()> {
    for world in 0..worlds {
        let sums = World::from_env()?.run(move |comm| async move { comm.allreduce(vec![world + 1], Sum).await })?;
        println!("{sums:?}");
    }
    Ok(())
}

fn a_process_can_run_one_world_after_another() {
    assert_eq!(
        run(&mut job("-n 2", "sum", 4)).lines(),
        ["[[2]]", "[[4]]", "[[6]]", "[[8]]"].map(|it| [it; 2]).concat()
    );
}

fn a_script_can_run_one_program_after_another() {
    let ended = run(script("-n 3", r#""$0" "$@" && "$0" "$@""#).args(program("sum", 1)));
    assert_eq!(ended.lines(), ["[[3]]"; 6]);
}

/// The values of `transport` that the program `configured` takes by index.
pub const TRANSPORTS: [Transport; 3] = [Transport::Auto, Transport::Ucx, Transport::Mpi];

/// Prints the size of its world, and starts a child that does the same with the default transport.
fn configured(transport_index: u64) -> Result<()> {
    let mut config = Config::default();
    (config.ranks, config.transport) = (Some(5), TRANSPORTS[transport_index as usize]);
    let world = World::new(config)?;
    println!("{}", world.size());
    if std::env::var_os("IS_CHILD").is_none() {
        let [program, args @ ..] = program("configured", 0);
        assert!(Command::new(program).args(args).env("IS_CHILD", "1").status()?.success());
    }
    world.run(|comm| async move { comm.barrier().await }).map(drop)
}

/// `launcher` starts two processes. They must join its job, and their children must not.
#[track_caller]
pub fn check_configured_world(launcher: &mut Command, transport_index: usize) {
    // `World::new` takes no setting of the world from a variable, so this invalid value is never parsed.
    launcher.env("RANKWIRE_BUDGET", "much").args(program("configured", transport_index as u64));
    assert_eq!(run(launcher).lines(), ["2", "2", "5", "5"]);
}

fn a_world_configured_in_code_joins() {
    (0..TRANSPORTS.len()).for_each(|index| check_configured_world(&mut rankwire("run -n 2 --"), index));
}

fn both(_: u64) -> Result<()> {
    let _first = World::from_env()?;
    World::from_env().map(drop)
}

fn two_worlds_at_once_are_refused() {
    run(&mut job("-n 1", "both", 0)).failed_with(1, "error: rank 0 is already in a world");
}

/// Starts a rankwire program while it is a rank, and again afterwards.
fn parent(_: u64) -> Result<()> {
    let child = || {
        let [program, args @ ..] = program("sum", 1);
        Command::new(program).args(args).env("RANKWIRE_RANKS", "1").status().map(|status| assert!(status.success()))
    };
    World::from_env()?.run(move |comm| async move {
        child()?;
        comm.barrier().await
    })?;
    Ok(child()?)
}

fn a_ranks_child_is_no_rank() {
    assert_eq!(run(&mut job("-n 2", "parent", 0)).lines(), ["[[1]]"; 4]);
}

/// Rank 1 dies and leaves a child.
fn deserter(_: u64) -> Result<()> {
    let run = World::from_env()?.run(|comm| async move {
        if comm.rank() == 1 {
            println!("{}", Command::new("sleep").arg("600").spawn()?.id());
            die();
        }
        comm.barrier().await
    });
    run.map(drop)
}

fn a_ranks_child_does_not_keep_it_alive() {
    let (launcher, pids) = start(&mut job("-n 2 --keep-going", "deserter", 0), 1);
    finish(launcher).failed_with(137, "error: rank 1 was killed");
    all_end(&pids);
}

fn a_stale_ticket_is_an_error() {
    let ticket = run(&mut rankwire("run -n 1 -- printenv RANKWIRE_LAUNCHER")).out;
    for (ticket, message) in [(ticket.trim(), "rank 0 cannot reach its launcher"), ("x", "RANKWIRE_LAUNCHER")] {
        run(rankwire("bench barrier").env("RANKWIRE_LAUNCHER", ticket)).failed_with(1, message);
    }
}

fn jobs_do_not_collide_after_a_killed_one() {
    let (launcher, pids) =
        start(script("-n 2", r#"echo $$; exec "$0" "$@" >/dev/null"#).args(program("sum", 1 << 40)), 2);
    signal(&launcher, rustix::process::Signal::KILL);
    finish(launcher);
    all_end(&pids);
    for (size, launcher) in [2, 3].map(|size| (size, job(&format!("-n {size}"), "sum", 5).spawn().unwrap())) {
        let ended = finish(launcher);
        assert!(ended.lines().len() == 5 * size && ended.out.contains(&format!("[[{}]]", 5 * size)), "{ended:?}");
    }
}

/// Three processes swap cards in one world and make another of six ranks. Then the one that made the memory dies.
fn mesh(_: u64) -> Result<()> {
    let (rendezvous, first) = (Rendezvous::new()?, World::from_env()?);
    let card = rendezvous.card();
    let cards = first.run(move |comm| {
        let card = card.clone();
        async move {
            let mut cards = vec![card; 3];
            for (root, card) in cards.iter_mut().enumerate() {
                comm.broadcast_vec(card, root).await?;
            }
            Ok(cards)
        }
    })?;
    let process = |(index, card): (usize, &Vec<u8>)| Process { card: card.clone(), ranks: vec![index, index + 3] };
    let ports =
        rendezvous.connect(&cards[0].iter().enumerate().map(process).collect::<Vec<_>>(), Duration::from_secs(60))?;
    let ends = ports.into_iter().map(|port| Box::new(port) as _).collect();
    let world = World::over(Connection { ends, ranks_per_core: 1, cores: 0 }, Config::default());
    let run = world.run(|comm| async move {
        let most = comm.allreduce(pattern(comm.rank() as u64, 300_000), Max).await?;
        assert!(most == pattern(5, 300_000));
        comm.send(&[0u8], 0, Tag::new(0, 0)).await?;
        if comm.rank() == 0 {
            for from in 0..6 {
                comm.recv(&mut [0u8], from, Tag::new(0, 0)).await?;
            }
            die();
        }
        let dead = if comm.rank() == 3 { 0 } else { 3 };
        println!("{}", comm.recv(&mut [0u8], dead, Tag::new(1, 0)).await.unwrap_err());
        Ok(comm.acknowledge_failures())
    });
    run.map(drop)
}

fn processes_of_several_ranks_share_memory_without_a_launcher() {
    let ended = run(&mut job("-n 3 --keep-going", "mesh", 0));
    assert_eq!(ended.out, "rank 3 was killed: its process ended\n".repeat(4), "{ended:?}");
}
