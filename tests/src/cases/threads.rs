//! One rank used from several threads and tasks, and ranks that do not poll.

use std::time::Duration;

use rankwire::prelude::*;
use rankwire::{Error, Result};

use super::*;
use crate::Need::{Blocking, RealTime};
use crate::case::cases;

cases![
    plain_threads_block_on_one_communicator { needs: &[Blocking] },
    spawned_tasks_share_a_communicator { needs: &[RealTime] },
    a_send_arrives_while_its_sender_computes { needs: &[Blocking] },
    a_posted_receive_is_served_while_its_rank_computes { needs: &[Blocking], budget: Some(0) },
    a_nested_executor_makes_progress { needs: &[Blocking] },
];

async fn echoes(comm: &Comm, tag: Tag) -> Result<()> {
    for number in 0..200 {
        let len = LENGTHS[number % 12];
        if comm.rank() == 1 {
            expect_pattern(comm, 0, tag, number, len).await?;
        }
        comm.send(&pattern(number, len), 1 - comm.rank(), tag).await?;
        if comm.rank() == 0 {
            expect_pattern(comm, 1, tag, number, len).await?;
        }
    }
    Ok(())
}

async fn plain_threads_block_on_one_communicator(comm: Comm) -> Result<()> {
    let comm = &comm;
    std::thread::scope(|scope| {
        let threads =
            [1, 2, 3].map(|op| scope.spawn(move || rankwire::Op::new(comm, echoes(comm, Tag::new(op, 0))).wait()));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    let late = comm.recv_vec::<u8>(1 - comm.rank(), A).timeout(Duration::from_millis(5)).wait();
    assert!(matches!(late, Err(Error::Timeout)));
    comm.barrier().wait()
}

async fn spawned_tasks_share_a_communicator(comm: Comm) -> Result<()> {
    let tasks = [1, 2, 3]
        .map(|op| (op, comm.clone()))
        .map(|(op, comm)| tokio::spawn(async move { echoes(&comm, Tag::new(op, 1)).await }));
    echoes(&comm, A).await?;
    for task in tasks {
        task.await.map_err(Error::other)??;
    }
    Ok(())
}

/// Stands for a computation that ends only after the peer has got on. The file is a channel outside rankwire.
struct Gate(std::path::PathBuf);

impl Gate {
    async fn new(comm: &Comm) -> Result<Gate> {
        let mut number = [u64::from(std::process::id()), std::ptr::from_ref(comm).addr() as u64];
        comm.broadcast(&mut number, 0).await?;
        Ok(Gate(std::env::temp_dir().join(format!("rankwire-gate-{}-{}", number[0], number[1]))))
    }

    fn open(&self) -> Result<()> {
        Ok(std::fs::write(&self.0, "")?)
    }

    fn block(&self) {
        let opened = (0..120_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            std::fs::remove_file(&self.0).is_ok()
        });
        assert!(opened, "the peer made no progress while this rank computed");
    }
}

async fn a_send_arrives_while_its_sender_computes(comm: Comm) -> Result<()> {
    let gate = Gate::new(&comm).await?;
    let lengths = || (0..5000).map(|number| if number % 1000 == 999 { 4 << 20 } else { 40 }).enumerate();
    if comm.rank() == 0 {
        for (number, len) in lengths() {
            comm.send(&pattern(number, len), 1, A).await?;
        }
        gate.block();
        return Ok(());
    }
    pause(&comm, 20).await;
    for (number, len) in lengths() {
        expect_pattern(&comm, 0, A, number, len).await?;
    }
    gate.open()
}

async fn a_posted_receive_is_served_while_its_rank_computes(comm: Comm) -> Result<()> {
    let gate = Gate::new(&comm).await?;
    if comm.rank() == 0 {
        pause(&comm, 10).await;
        comm.send(&pattern(1, 8 << 20), 1, A).await?;
        return gate.open();
    }
    let receive = comm.recv_vec::<u8>(0, A);
    gate.block();
    assert!(receive.await?.0 == pattern(1, 8 << 20));
    Ok(())
}

async fn a_nested_executor_makes_progress(comm: Comm) -> Result<()> {
    let peer = 1 - comm.rank();
    for number in 0..5 {
        pause(&comm, 2 * comm.rank() as u64).await;
        let mut reply = [0];
        futures_lite::future::block_on(comm.sendrecv(&[number], peer, &mut reply, peer, A))?;
        assert_eq!(reply, [number]);
    }
    Ok(())
}
