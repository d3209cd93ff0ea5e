//! The rank programs of [`crate::network_scenarios`].

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rankwire::prelude::*;
use rankwire::{Config, Result};

use crate::programs::{TAG, count, expect_error, run};
use crate::relay::{KNOWN_PAYLOAD, MIN_RELAYED_LEN};

pub fn find_program(name: &str) -> Option<fn() -> Result<()>> {
    Some(match name {
        "known-payload" => || run(exchange_known_payload),
        "one-port" => || run(check_one_port).and_then(|()| run(check_one_port)),
        "few-connections" => || run(check_connection_count),
        "encryption-differs" => start_with_different_encryption,
        "on-host-runtime" => run_on_host_runtime,
        _ => return None,
    })
}

/// Sends it in each of the forms that a transport treats differently, in both directions between two ranks.
async fn exchange_known_payload(comm: Comm) -> Result<()> {
    let peer = 1 - comm.rank();
    for repeat_count in [1, 1, 1, 1000, MIN_RELAYED_LEN / KNOWN_PAYLOAD.len()] {
        let payload = KNOWN_PAYLOAD.repeat(repeat_count);
        comm.send(&payload, peer, TAG).await?;
        comm.send_vec(payload.clone(), peer, TAG).await?;
        for _ in 0..2 {
            let mut received = vec![0u8; payload.len()];
            comm.recv(&mut received, peer, TAG).await?;
            assert!(received == payload);
        }
    }
    Ok(())
}

/// The local port of each TCP socket of this process, and whether it listens.
fn list_tcp_sockets() -> Vec<(u16, bool)> {
    let inspect = |entry: std::io::Result<std::fs::DirEntry>| {
        // SAFETY: the descriptor is only queried. If it has been closed since it was listed, the queries fail.
        let descriptor = unsafe { BorrowedFd::borrow_raw(entry.ok()?.file_name().to_str()?.parse().ok()?) };
        let address = std::net::SocketAddr::try_from(rustix::net::getsockname(descriptor).ok()?).ok()?;
        Some((address.port(), rustix::net::sockopt::socket_acceptconn(descriptor).ok()?))
    };
    std::fs::read_dir("/proc/self/fd").unwrap().filter_map(inspect).collect()
}

async fn check_one_port(comm: Comm) -> Result<()> {
    let listening_ports =
        list_tcp_sockets().into_iter().filter_map(|(port, is_listening)| is_listening.then_some(port));
    assert_eq!(Vec::from_iter(listening_ports), Vec::from_iter(Config::from_env()?.port));
    count(comm).await
}

/// An allreduce needs few of the pairs. Rank 0 may be every rank's peer.
async fn check_connection_count(comm: Comm) -> Result<()> {
    count(comm.clone()).await?;
    let [socket_count] = comm.allreduce(vec![list_tcp_sockets().len()], Sum).await?[..] else { unreachable!() };
    let mean_count = socket_count / comm.size();
    assert!((2..2 * comm.size().ilog2() as usize + 4).contains(&mean_count), "{mean_count} sockets for each process");
    Ok(())
}

fn start_with_different_encryption() -> Result<()> {
    let mut config = Config::from_env()?;
    config.encryption = config.rank != Some(1);
    expect_error(config, "encryption: ranks 0 and 1 differ")
}

/// A token goes round the ring so slowly that the ranks sleep. The test allows no heartbeat to wake them.
fn run_on_host_runtime() -> Result<()> {
    let body = |comm: Comm| async move {
        let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
        for (round, len) in [1, 3_000_000, 1, 1, 20_000].repeat(4).into_iter().enumerate() {
            let mut token = vec![round as u8; len];
            if comm.rank() == 0 {
                tokio::time::sleep(Duration::from_millis(round as u64)).await;
                comm.send(&token, next, TAG).await?;
            }
            token.fill(u8::MAX);
            comm.recv(&mut token, previous, TAG).await?;
            assert!(token == vec![round as u8; len]);
            if comm.rank() > 0 {
                comm.send_vec(token, next, TAG).await?;
            }
        }
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(World::from_env()?.run_async(body)).map(drop)
}
