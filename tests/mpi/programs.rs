//! The programs that the launcher starts. Each panics unless it finds what it should.

use std::time::Duration;

use rankwire::prelude::*;
use rankwire::{CauseKind, Config, Error, Result};

use crate::host::{self, Host, Level};

#[path = "../cluster/echoes.rs"]
mod echoes;
#[allow(dead_code)]
#[path = "../../examples/heat.rs"]
mod heat;

const TAG: Tag = Tag::new(1, 0);

macro_rules! programs {
    ($(fn $name:ident() $body:block)*) => {
        pub fn run(name: &str) {
            match name {
                $(stringify!($name) => $name(),)*
                _ => panic!("there is no program {name}"),
            }
        }

        $(fn $name() $body)*
    };
}

fn config() -> Config {
    Config::from_env().unwrap()
}

fn world() -> World {
    World::from_env().unwrap()
}

fn impatient_world() -> World {
    let mut config = config();
    config.peer_timeout = Duration::from_secs(3);
    World::new(config).unwrap()
}

fn assert_refused(world: Result<World>, text: &str) {
    let error = world.err().expect("the world started").to_string();
    assert!(error.contains(text), "{error}");
}

fn assert_failed<T: std::fmt::Debug>(result: Result<T>, victim: usize, kind: CauseKind, text: &str) {
    let Err(Error::RankFailed { rank, cause }) = &result else { panic!("{result:?}") };
    assert!((*rank, cause.kind) == (victim, kind) && cause.detail.contains(text), "{result:?}");
}

async fn count(comm: Comm) -> Result<()> {
    assert!(comm.size() > 1 && comm.allreduce(vec![1usize; 100_000], Sum).await? == [comm.size(); 100_000]);
    Ok(())
}

programs! {
    fn the_heat_plate_is_identical() {
        let plate = |world: World| world.run(|comm| heat::simulate(comm, 24)).unwrap().remove(0);
        let world = world();
        assert_eq!(world.size(), 3);
        let expected = if world.local_ranks() == [0] { plate(World::threads(1)) } else { None };
        assert!(plate(world) == expected);
    }

    fn a_ranks_child_gets_threads() {
        const IS_CHILD: &str = "MPI_IS_CHILD";
        let world = world();
        if std::env::var_os(IS_CHILD).is_some() {
            return assert_eq!(world.local_ranks(), [0, 1, 2]);
        }
        let body = |comm: Comm| async move {
            let mut child = std::process::Command::new(std::env::current_exe()?);
            let output = child.env(IS_CHILD, "1").env("RANKWIRE_RANKS", "3").output()?;
            assert!(output.status.success(), "{output:?}");
            count(comm).await
        };
        world.run(body).unwrap();
    }

    fn a_message_of_several_pieces_keeps_its_place() {
        let message = |len: u32| (0..len / 4).map(|at| at ^ len).collect::<Vec<u32>>();
        let body = move |comm: Comm| async move {
            let (lengths, peer) = ([(32 << 20) + 4, 8, 1 << 20, 70 << 20, 1 << 20, 0], 1 - comm.rank());
            for len in lengths {
                comm.send_vec(message(len), peer, TAG).await?;
            }
            for len in lengths {
                assert!(comm.recv_vec::<u32>(peer, TAG).await?.0 == message(len));
            }
            Ok(())
        };
        world().run(body).unwrap();
    }

    fn a_burst_arrives_while_its_sender_computes() {
        let body = |comm: Comm| async move {
            if comm.rank() == 1 {
                let path = comm.recv_value::<String>(0, TAG).await?.0.unwrap();
                for number in 0..5000 {
                    assert_eq!(comm.recv_vec::<u32>(0, TAG).await?.0, [number]);
                }
                return Ok(std::fs::remove_file(path)?);
            }
            let file = tempfile::NamedTempFile::new()?;
            comm.send_value(&file.path().display().to_string(), 1, TAG).await?;
            for number in 0..5000u32 {
                comm.send(&[number], 1, TAG).await?;
            }
            while file.path().exists() {
                std::thread::sleep(Duration::from_millis(2));
            }
            Ok(())
        };
        world().run(body).unwrap();
    }

    fn a_busy_rank_is_not_given_up() {
        let body = |comm: Comm| {
            std::thread::sleep(Duration::from_secs(4 * comm.rank() as u64));
            count(comm)
        };
        impatient_world().run(body).unwrap();
    }

    fn a_stopped_process_is_given_up_and_nobody_hangs() {
        let body = |comm: Comm| async move {
            let mut pids = [0; 3];
            comm.allgather(&[std::process::id() as i32], &mut pids).await?;
            if comm.rank() == 2 {
                return comm.probe(2, TAG).await.map(|_| unreachable!());
            }
            comm.sendrecv::<u8, u8>(&[], 1 - comm.rank(), &mut [], 1 - comm.rank(), TAG).await?;
            let victim = rustix::process::Pid::from_raw(pids[2]).unwrap();
            rustix::process::kill_process(victim, rustix::process::Signal::STOP).unwrap();
            comm.send_vec(vec![0u8; 1 << 20], 2, TAG).await?;
            assert_failed(comm.probe(2, TAG).await, 2, CauseKind::Unreachable, "nothing has come from its process");
            comm.acknowledge_failures();
            Ok((comm.rank(), victim))
        };
        let (rank, victim) = impatient_world().run(body).unwrap()[0];
        assert!(!host::is_finalised());
        println!("{}", crate::PASSED);
        // The launcher ends the job when the first process goes, so both must have had their say by then.
        std::thread::sleep(Duration::from_secs(2 + rank as u64));
        let _ = rustix::process::kill_process(victim, rustix::process::Signal::KILL);
        std::process::exit(1);
    }

    fn a_dropped_world_is_a_failure() {
        let world = world();
        if world.local_ranks() == [0] {
            assert_failed(world.run(count), 1, CauseKind::Killed, "dropped");
        }
    }

    fn an_end_does_not_overtake_a_failure() {
        echoes::excuse(world().run(echoes::failure)).unwrap();
    }

    fn an_end_does_not_overtake_a_poison() {
        world().run(echoes::poison).unwrap();
    }

    fn the_hosts_runtime_can_run_the_rank() {
        tokio::runtime::Runtime::new().unwrap().block_on(world().run_async(count)).unwrap();
    }

    fn signal_handlers_stay_the_hosts() {
        let (before, world) = (host::handlers(), world());
        assert_eq!(host::handlers(), before);
        world.run(count).unwrap();
        assert_eq!(host::handlers(), before);
    }

    fn two_worlds_coexist_and_the_last_finalises() {
        let (first, second) = (world(), world());
        first.run(count).unwrap();
        assert!(!host::is_finalised());
        second.run(count).unwrap();
        assert!(host::is_finalised());
        assert_refused(World::from_env(), "initialise MPI in the host program");
    }

    fn budgets_must_agree() {
        let (host, mut config) = (Host::new(Level::Multiple), config());
        config.budget += usize::from(host.rank == 2);
        assert_refused(World::new(config), "budget: ranks 0 and 2 differ");
    }

    fn encryption_must_agree() {
        let (host, mut config) = (Host::new(Level::Multiple), config());
        config.encryption = host.rank == 0;
        assert_refused(World::new(config), "encryption: ranks 0 and 1 differ");
    }

    fn mpi_sees_a_payload_only_without_encryption() {
        let _host = Host::new(Level::Multiple);
        let body = |comm: Comm| async move {
            let peer = 1 - comm.rank();
            for repeat_count in [1, 1000, 100_000] {
                let payload = host::KNOWN_PAYLOAD.repeat(repeat_count);
                comm.send_vec(payload.clone(), peer, TAG).await?;
                assert!(comm.recv_vec::<u8>(peer, TAG).await?.0 == payload);
            }
            Ok(())
        };
        let mut plain = config();
        plain.encryption = false;
        for (config, expected) in [(config(), false), (plain, true)] {
            assert_eq!(host::is_payload_sent_during(|| drop(World::new(config).unwrap().run(body).unwrap())), expected);
        }
    }

    fn an_initialised_host_keeps_its_messages_and_its_mpi() {
        let (host, tags) = (Host::new(Level::Multiple), [0, 1, 8, 0x7002]);
        for _ in 0..3 {
            tags.into_iter().for_each(|tag| host.send(tag));
            let world = world();
            std::thread::scope(|scope| {
                let run = scope.spawn(|| world.run(count).unwrap());
                assert_eq!(tags.map(|_| host.receive()), tags);
                // This wildcard receive is posted while the world's messages flow.
                if host.rank == 0 {
                    assert_eq!(host.receive(), 5);
                }
                run.join().unwrap();
            });
            if host.rank == 1 {
                host.send(5);
            }
        }
    }

    fn a_world_runs_on_part_of_the_hosts_processes() {
        let host = Host::new(Level::Multiple);
        let world = World::on_mpi(host.split(Some(host.rank % 2)), Config::default()).unwrap();
        let rank = host.rank;
        let body = move |comm: Comm| async move {
            let mut members = [0; 2];
            comm.allgather(&[rank], &mut members).await.map(|_| members)
        };
        assert_eq!(world.run(body).unwrap(), [[rank % 2 + 2, rank % 2]]);
    }

    fn an_attached_rank_ends_without_waiting() {
        let host = std::sync::Arc::new(Host::new(Level::Multiple));
        let inside = host.clone();
        let run = world().run_blocking(move |comm| {
            if comm.rank() == 1 {
                return Err(Error::other("on purpose"));
            }
            assert_eq!(inside.receive(), 3);
            comm.barrier().wait()
        });
        assert_failed(run, 1, CauseKind::Errored, "on purpose");
        if host.rank == 1 {
            host.send(3);
        }
        // MPI must be finalised by this thread, so the body's share must go first.
        while std::sync::Arc::strong_count(&host) > 1 {
            std::thread::yield_now();
        }
    }

    fn thread_single_is_refused() {
        let host = Host::new(Level::Single);
        assert_refused(World::from_env(), "MPI_THREAD_SINGLE");
        assert_refused(World::on_mpi(host.split(Some(0)), config()), "MPI_THREAD_SINGLE");
    }

    fn thread_funneled_is_refused() {
        let host = Host::new(Level::Funneled);
        assert_refused(World::on_mpi(host.split(Some(0)), config()), "MPI_THREAD_FUNNELED");
    }

    fn thread_serialized_needs_the_hosts_word() {
        let host = Host::new(Level::Serialized);
        assert_refused(World::from_env(), "World::on_mpi");
        World::on_mpi(host.split(Some(0)), config()).unwrap().run(count).unwrap();
        host.send(1);
        assert_eq!(host.receive(), 1);
    }

    fn a_finalised_mpi_is_refused() {
        drop(Host::new(Level::Multiple));
        assert_refused(World::from_env(), "has been finalised");
    }

    fn unusable_communicators_are_refused() {
        let host = Host::new(Level::Multiple);
        assert_refused(World::on_mpi(host.split(None), config()), "MPI_COMM_NULL");
        assert_refused(World::on_mpi(host.bridge(), config()), "intercommunicator");
    }

    fn finalising_beneath_a_world_fails_its_rank() {
        let (host, world) = (Host::new(Level::Multiple), world());
        let (peer, host) = (1 - host.rank as usize, Some(host).filter(|host| host.rank == 0));
        assert_failed(world.run(count), peer, CauseKind::Unreachable, "finalised MPI");
        drop(host);
    }

    fn another_mpis_launcher_is_refused() {
        let _host = Host::new(Level::Multiple);
        host::claim_size(4);
        assert_refused(World::from_env(), "a launcher started 4 processes");
    }
}
