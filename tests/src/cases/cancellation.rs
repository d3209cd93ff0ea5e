//! Operations that are dropped, forgotten or timed out.

use std::pin::pin;
use std::time::Duration;

use futures::poll;
use rankwire::prelude::*;
use rankwire::{Error, Result};
use rustix::process::{Pid, Signal, getpid, kill_process};

use super::*;
use crate::Need::Processes;
use crate::case::cases;

cases![
    a_dropped_receive_puts_its_message_back,
    a_timed_out_receive_loses_nothing,
    a_half_received_message_goes_back_whole { budget: Some(0) },
    a_cancelled_send_arrives_whole_or_not_at_all { budget: Some(0) },
    a_cancelled_sendrecv_keeps_its_message { budget: Some(1 << 16) },
    a_forgotten_operation_blocks_no_other { budget: Some(1 << 20) },
    a_rank_ends_with_operations_pending { budget: Some(0) },
    a_forgotten_send_reaches_its_receive { budget: Some(1 << 20) },
    a_cancelled_send_reorders_no_other { budget: Some(1 << 16) },
    a_send_that_times_out_is_never_delivered { budget: Some(0) },
    cancelled_sends_to_a_stopped_receiver_take_no_memory { budget: Some(0), needs: &[Processes] },
];

const LONG: usize = 4 << 20;

async fn a_dropped_receive_puts_its_message_back(comm: Comm) -> Result<()> {
    for len in [8, 1000, 200_000] {
        if comm.rank() == 0 {
            for number in 0..3 {
                comm.send(&pattern(number, len), 1, A).await?;
            }
            signal(&comm, 1).await?;
            continue;
        }
        let (first, second) = (comm.recv_vec::<u8>(0, A), comm.recv_vec::<u8>(ANY_SOURCE, A));
        await_signal(&comm, 0).await?;
        drop(first);
        drop(second);
        for number in 0..3 {
            expect_pattern(&comm, 0, A, number, len).await?;
        }
    }
    Ok(())
}

async fn a_timed_out_receive_loses_nothing(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        await_signal(&comm, 1).await?;
        for number in 0..20 {
            pause(&comm, number as u64 % 3).await;
            comm.send(&pattern(number, 100_000), 1, A).await?;
        }
        return Ok(());
    }
    let (mut buffer, limit) = (vec![0u8; 100_000], Duration::from_millis(1));
    assert!(matches!(comm.recv(&mut buffer, 0, A).timeout(limit).await, Err(Error::Timeout)));
    signal(&comm, 0).await?;
    for number in 0..20 {
        while let Err(error) = comm.recv(&mut buffer, 0, A).timeout(limit).await {
            assert!(matches!(error, Error::Timeout), "{error}");
        }
        assert!(buffer == pattern(number, 100_000));
    }
    Ok(())
}

/// Starts a send that is beyond the budget, and polls it just enough to send a part.
async fn send_a_part<F: Future + Unpin>(comm: &Comm, send: &mut F) -> Result<bool> {
    comm.barrier().await?;
    let done = poll!(send).is_ready();
    comm.barrier().await?;
    Ok(done)
}

async fn a_half_received_message_goes_back_whole(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        let data = pattern(1, LONG);
        let mut send = pin!(comm.send(&data, 1, A));
        let done = send_a_part(&comm, &mut send).await?;
        comm.barrier().await?;
        return if done { Ok(()) } else { send.await };
    }
    comm.probe(0, A).await?;
    let mut buffer = vec![0u8; LONG];
    let mut receive = comm.recv(&mut buffer, 0, A);
    comm.barrier().await?;
    comm.barrier().await?;
    let done = poll!(&mut receive).is_ready();
    drop(receive);
    comm.barrier().await?;
    assert!(!done || buffer == pattern(1, LONG));
    if done { Ok(()) } else { expect_pattern(&comm, 0, A, 1, LONG).await }
}

async fn a_cancelled_send_arrives_whole_or_not_at_all(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        let data = pattern(1, LONG);
        drop(comm.send(&data, 1, B));
        let done = send_a_part(&comm, &mut comm.send(&data, 1, A)).await?;
        return if done { Ok(()) } else { comm.send(&pattern(2, 100), 1, A).await };
    }
    comm.probe(0, A).await?;
    let receive = comm.recv_vec::<u8>(0, ANY_TAG);
    comm.barrier().await?;
    comm.barrier().await?;
    let (data, _) = receive.await?;
    assert!(data == pattern(2, 100) || data == pattern(1, LONG), "{} bytes arrived", data.len());
    Ok(())
}

async fn a_cancelled_sendrecv_keeps_its_message(comm: Comm) -> Result<()> {
    if comm.rank() == 1 {
        comm.send(&pattern(1, 50_000), 0, A).await?;
        return await_signal(&comm, 0).await;
    }
    comm.probe(1, A).await?;
    let (data, mut buffer) = (pattern(0, LONG), vec![0u8; 50_000]);
    let both = comm.sendrecv(&data, 1, &mut buffer, 1, A).timeout(Duration::from_millis(10)).await;
    assert!(matches!(both, Err(Error::Timeout)));
    expect_pattern(&comm, 1, A, 1, 50_000).await?;
    signal(&comm, 1).await
}

async fn a_forgotten_operation_blocks_no_other(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        std::mem::forget(comm.send(&pattern(0, LONG), 1, B));
        for number in 1..3 {
            comm.send(&pattern(number, LONG), 1, A).await?;
        }
        return Ok(());
    }
    let mut buffer = vec![0u8; LONG];
    std::mem::forget(comm.recv(&mut buffer, 0, A));
    drop(buffer);
    expect_pattern(&comm, 0, A, 2, LONG).await
}

async fn a_rank_ends_with_operations_pending(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        std::mem::forget((comm.send_vec(pattern(0, LONG), 1, A), comm.recv_vec::<u8>(1, B)));
        return Ok(());
    }
    let unanswered = comm.send(&[1u8], 0, A).await;
    assert!(matches!(unanswered, Err(Error::RankFinished { rank: 0 })), "{unanswered:?}");
    assert!(matches!(comm.recv_vec::<u8>(0, A).await, Err(Error::RankFinished { rank: 0 })));
    Ok(())
}

async fn a_forgotten_send_reaches_its_receive(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        let mut data = pattern(0, LONG);
        std::mem::forget(comm.send(&data, 1, A));
        data.fill(0);
    }
    comm.barrier().await?;
    if comm.rank() == 1 {
        expect_pattern(&comm, 0, A, 0, LONG).await?;
    }
    comm.barrier().await
}

/// The receives are posted as the long send is cancelled, so in some rounds one has matched its request.
async fn a_cancelled_send_reorders_no_other(comm: Comm) -> Result<()> {
    for round in 0..200 {
        if comm.rank() == 0 {
            let long = comm.send_vec(vec![0u32; 1 << 15], 1, A);
            comm.send(&[1u32], 1, A).await?;
            signal(&comm, 1).await?;
            if round % 2 == 1 {
                await_signal(&comm, 1).await?;
            }
            drop(long);
            comm.send(&[2u32], 1, A).await?;
            continue;
        }
        await_signal(&comm, 0).await?;
        if round % 2 == 1 {
            signal(&comm, 0).await?;
        }
        let receives = [comm.recv_vec::<u32>(0, A), comm.recv_vec::<u32>(ANY_SOURCE, A)];
        let mut numbers = Vec::new();
        for receive in receives {
            numbers.push(receive.await?.0[0]);
        }
        if numbers[0] == 0 {
            numbers.push(comm.recv_vec::<u32>(0, A).await?.0[0]);
        }
        assert!(numbers == [1, 2] || numbers == [0, 1, 2], "round {round} received {numbers:?}");
    }
    Ok(())
}

async fn a_send_that_times_out_is_never_delivered(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        let mut sent = Vec::new();
        for number in 0..300u64 {
            match comm.send(&[number], 1, A).timeout(Duration::from_micros(number % 7 * 150)).await {
                Err(Error::Timeout) => {}
                result => sent.push(result.map(|()| number)?),
            }
        }
        return Ok(comm.send_vec(sent, 1, B).await?);
    }
    let mut received = Vec::new();
    loop {
        let (values, status) = comm.recv_vec::<u64>(0, ANY_TAG).await?;
        if status.tag == Some(B) {
            assert_eq!(received, values);
            return Ok(());
        }
        received.extend(values);
        pause(&comm, received.len() as u64 % 3).await;
    }
}

fn read_resident_bytes() -> Result<usize> {
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let page_count: usize = statm.split(' ').nth(1).and_then(|field| field.parse().ok()).expect("the second field");
    Ok(page_count * rustix::param::page_size())
}

async fn cancelled_sends_to_a_stopped_receiver_take_no_memory(comm: Comm) -> Result<()> {
    let mut process_id = [getpid().as_raw_pid()];
    comm.broadcast(&mut process_id, 1).await?;
    if comm.rank() == 1 {
        return expect_pattern(&comm, 0, B, 0, 100).await;
    }
    let (receiver, before) = (Pid::from_raw(process_id[0]).expect("a process id"), read_resident_bytes()?);
    kill_process(receiver, Signal::STOP).map_err(Error::other)?;
    (0..200_000).for_each(|_| drop(comm.send(&[0u8; 100], 1, A)));
    let growth = read_resident_bytes().map(|after| after.saturating_sub(before));
    kill_process(receiver, Signal::CONT).map_err(Error::other)?;
    assert!(*growth.as_ref().map_err(Error::clone)? < 4 << 20, "the sender grew by {growth:?} bytes");
    comm.send(&pattern(0, 100), 1, B).await
}
