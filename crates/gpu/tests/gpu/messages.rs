//! Buffers as the payloads of sends and receives.

use std::pin::pin;
use std::time::Duration;

use futures::future::{poll_immediate, try_join};
use rankwire_collectives::{Collectives, Communicators};
use rankwire_core::{ANY_SOURCE, ANY_TAG, Error, PROC_NULL, Peer, Result, Tag};
use rankwire_gpu::Device;
use rankwire_runtime::World;

use crate::layouts::{BUDGET, Layout, Rank, kill_this_process, programs};
use crate::{Case, cases};

const TAG: Tag = Tag::new(1, 0);
const OTHER_TAG: Tag = Tag::new(2, 0);

/// Numbers of `u32`s: within one frame, within the budget, and beyond it.
const SHORT: usize = 5;
const LONG: usize = BUDGET / 16 + 3;
const OVER_BUDGET: usize = BUDGET / 2 + 1;

pub fn all() -> Vec<Case> {
    let on_every_layout = programs![Everywhere, |_| true =>
        buffers_pass_round_a_ring,
        slices_and_vectors_match_buffers,
        operations_are_ordered_by_their_calls,
        cancelled_receives_lose_nothing,
        cancelled_sends_never_arrive,
        a_message_outlives_its_sender,
        receives_that_keep_timing_out_make_progress,
    ];
    let on_plain_layouts = programs![Everywhere, Layout::is_plain =>
        null_and_bad_peers_need_no_message,
        a_rank_talks_while_its_task_runs,
        unreceived_messages_are_freed,
    ];
    let with_little_memory = programs![OnShim, Layout::is_plain => running_out_of_memory_fails_one_call];
    let with_kills = programs![Everywhere, |layout| layout.is_plain() && layout.ranks_per_process == 1 =>
        a_killed_sender_is_an_error_and_is_unmapped,
    ];
    let programs = on_every_layout.chain(on_plain_layouts).chain(with_little_memory).chain(with_kills);
    programs.chain(cases![Everywhere: ranks_on_plain_threads_wait]).collect()
}

fn create_values(seed: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index as u32).wrapping_mul(0x9e37_79b1) ^ seed as u32).collect()
}

/// Rank 0 sends to the last rank, which is in another process if there are several.
fn get_ends(rank: &Rank) -> (bool, bool, usize) {
    let last = rank.comm.size() - 1;
    (rank.comm.rank() == 0, rank.comm.rank() == last, last)
}

async fn buffers_pass_round_a_ring(rank: Rank) -> Result<()> {
    let Rank { comm, device, .. } = &rank;
    let (right, left) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    for len in [0, 1, SHORT, LONG, OVER_BUDGET] {
        let mut buffer = rank.upload(&create_values(comm.rank(), len)).await?;
        let exchange = async {
            let send = device.send(comm, &buffer, right, TAG);
            // The message has the contents from before this.
            device.run(move |stream| stream.clear(&mut buffer)).await?;
            let (received, status) = match len {
                OVER_BUDGET => try_join(device.recv::<u32>(comm, left, TAG), send).await?.0,
                _ => send.await.map(|()| device.recv(comm, ANY_SOURCE, TAG))?.await?,
            };
            assert_eq!((status.source, status.count, received.len()), (Peer::Rank(left), len, len));
            // Back to where it came from, and from there to the rank itself.
            let send = async { Ok(device.send_owned(comm, received, left, OTHER_TAG).await?) };
            let ((returned, _), ()) = try_join(device.recv::<u32>(comm, right, OTHER_TAG), send).await?;
            let receive = device.recv::<u32>(comm, comm.rank(), OTHER_TAG);
            Ok(try_join(receive, device.send(comm, &returned, comm.rank(), OTHER_TAG)).await?.0.0)
        };
        let returned = rank.assert_stays_on_device(exchange).await?;
        assert!(rank.download(returned).await? == create_values(comm.rank(), len), "{len} elements");
    }
    Ok(())
}

async fn slices_and_vectors_match_buffers(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, (is_sender, is_receiver, last)) = (&rank, get_ends(&rank));
    for len in [0, SHORT, 100, LONG, OVER_BUDGET] {
        let values = create_values(1, len);
        if is_sender {
            let buffer = rank.upload(&values).await?;
            for _ in 0..3 {
                device.send(comm, &buffer, last, TAG).await?;
            }
            comm.send(&values, last, TAG).await?;
            comm.send_vec(values, last, TAG).await?;
        } else if is_receiver {
            assert_eq!(comm.probe(0, TAG).await?.count, len);
            assert!(matches!(device.recv::<f32>(comm, 0, TAG).await, Err(Error::TypeMismatch { .. })));
            let mut slice = vec![0u32; len + 1];
            assert_eq!(comm.recv(&mut slice, 0, TAG).await?.count, len);
            assert!(slice[..len] == values);
            assert!(comm.recv_vec::<u32>(0, TAG).await?.0 == values);
            assert!(comm.matched_probe(0, TAG).await?.recv_message().await?.into_vec::<u32>()? == values);
            for _ in 0..2 {
                assert!(rank.download(device.recv::<u32>(comm, 0, TAG).await?.0).await? == values);
            }
        }
    }
    comm.barrier().await
}

async fn operations_are_ordered_by_their_calls(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, (is_sender, is_receiver, last)) = (&rank, get_ends(&rank));
    let messages = [OVER_BUDGET, SHORT, LONG, SHORT + 1].map(|len| create_values(len, len));
    if is_sender {
        let buffers = [rank.upload(&messages[0]).await?, rank.upload(&messages[2]).await?];
        let first = device.send(comm, &buffers[0], last, TAG);
        let second = comm.send(&messages[1], last, TAG);
        let third = device.send(comm, &buffers[1], last, TAG);
        device.send(comm, &rank.upload(&messages[3]).await?, last, TAG).await?;
        // The first is delivered although it is not polled.
        comm.recv::<u8>(&mut [], last, TAG).await?;
        for send in [third, second, first] {
            send.await?;
        }
    } else if is_receiver {
        let (first, second) = (device.recv::<u32>(comm, 0, TAG), device.recv::<u32>(comm, ANY_SOURCE, ANY_TAG));
        let third = comm.recv_vec::<u32>(0, TAG);
        assert!(rank.download(device.recv::<u32>(comm, 0, TAG).await?.0).await? == messages[3]);
        assert!(third.await?.0 == messages[2]);
        assert!(rank.download(second.await?.0).await? == messages[1]);
        assert!(rank.download(first.await?.0).await? == messages[0]);
        comm.send::<u8>(&[], 0, TAG).await?;
    }
    comm.barrier().await
}

async fn cancelled_receives_lose_nothing(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, (is_sender, is_receiver, last)) = (&rank, get_ends(&rank));
    for (len, is_from_device, poll_count) in [SHORT, LONG, OVER_BUDGET]
        .into_iter()
        .flat_map(|len| [true, false].map(|is_from_device| (len, is_from_device)))
        .flat_map(|(len, is_from_device)| [0, 1, 2, 5].map(|poll_count| (len, is_from_device, poll_count)))
    {
        let values = create_values(poll_count, len);
        if is_sender {
            let buffer = rank.upload(&values).await?;
            let send =
                if is_from_device { device.send(comm, &buffer, last, TAG) } else { comm.send(&values, last, TAG) };
            try_join(send, comm.send(&[len as u32], last, TAG)).await?;
        } else if is_receiver {
            comm.probe(0, TAG).await?;
            let mut outcome = None;
            {
                let mut receive = pin!(device.recv::<u32>(comm, 0, TAG));
                for _ in 0..poll_count {
                    if outcome.is_none() {
                        outcome = poll_immediate(&mut receive).await;
                        comm.sleep(Duration::from_micros(50)).await;
                    }
                }
            }
            let received = match outcome {
                Some(outcome) => rank.download(outcome?.0).await?,
                None if poll_count % 2 == 0 => comm.recv_vec(0, TAG).await?.0,
                None => rank.download(device.recv(comm, 0, TAG).await?.0).await?,
            };
            assert!(received == values, "{len} elements after {poll_count} polls");
            assert_eq!(comm.recv_vec::<u32>(0, TAG).await?.0, [len as u32]);
        }
    }
    let timed_out = device.recv::<u32>(comm, 0, OTHER_TAG).timeout(Duration::from_millis(1)).await;
    assert!(matches!(timed_out, Err(Error::Timeout)));
    comm.barrier().await
}

async fn receives_that_keep_timing_out_make_progress(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, (is_sender, is_receiver, last)) = (&rank, get_ends(&rank));
    let values = create_values(2, LONG);
    if is_sender {
        device.send(comm, &rank.upload(&values).await?, last, TAG).await?;
    } else if is_receiver {
        let received = loop {
            if let Some(received) = poll_immediate(device.recv::<u32>(comm, 0, TAG)).await {
                break received?.0;
            }
            comm.sleep(Duration::from_micros(50)).await;
        };
        assert!(rank.download(received).await? == values);
    }
    comm.barrier().await
}

fn ranks_on_plain_threads_wait() {
    let received = World::threads(2).run_blocking(|comm| {
        let (device, value) = (Device::for_comm(&comm).wait()?, comm.rank() as u32);
        let buffer = device.run(move |stream| stream.upload(&[value])).wait()?;
        device.send(&comm, &buffer, 1 - comm.rank(), TAG).wait()?;
        let (received, _) = device.recv::<u32>(&comm, ANY_SOURCE, TAG).wait()?;
        let all = device.allgather::<u32>(&comm, &received).wait()?;
        Ok(device.run(move |stream| stream.download(&all)).wait()?)
    });
    assert_eq!(received.unwrap(), [[1, 0]; 2]);
}

/// On the stand-in, the cancelled messages together are larger than the GPU.
async fn cancelled_sends_never_arrive(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, (is_sender, is_receiver, last)) = (&rank, get_ends(&rank));
    if is_sender {
        let (large, small) = (rank.upload(&create_values(1, OVER_BUDGET)).await?, rank.upload(&[1u32, 2]).await?);
        device.send(comm, &small, last, TAG).await?;
        (0..40).for_each(|_| drop(device.send(comm, &large, last, TAG)));
        let timed_out = device.send(comm, &large, last, TAG).timeout(Duration::from_millis(1)).await;
        assert!(matches!(timed_out, Err(Error::Timeout)));
        device.send(comm, &rank.upload(&[3u32]).await?, last, TAG).await?;
        comm.send::<u8>(&[], last, OTHER_TAG).await?;
    } else if is_receiver {
        comm.recv::<u8>(&mut [], 0, OTHER_TAG).await?;
        for expected in [&[1u32, 2][..], &[3]] {
            assert_eq!(rank.download(device.recv::<u32>(comm, 0, TAG).await?.0).await?, expected);
        }
    }
    comm.barrier().await
}

async fn a_message_outlives_its_sender(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, (is_sender, is_receiver, last)) = (&rank, get_ends(&rank));
    let values = create_values(3, LONG);
    if is_sender {
        let buffer = rank.upload(&values).await?;
        try_join(device.send(comm, &buffer, last, TAG), device.send(comm, &buffer, last, TAG)).await?;
    } else if is_receiver {
        assert!(matches!(comm.probe(0, OTHER_TAG).await, Err(Error::RankFinished { rank: 0 })));
        assert!(rank.download(device.recv::<u32>(comm, 0, TAG).await?.0).await? == values);
        assert!(comm.recv_vec::<u32>(0, TAG).await?.0 == values);
        let refused = device.send_owned(comm, rank.upload(&values).await?, 0, TAG).await.unwrap_err();
        assert!(matches!(refused.error, Error::RankFinished { rank: 0 }));
        assert!(rank.download(refused.buffer.unwrap()).await? == values);
    }
    Ok(())
}

async fn null_and_bad_peers_need_no_message(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, buffer) = (&rank, rank.upload(&[1u8]).await?);
    device.send(comm, &buffer, PROC_NULL, TAG).await?;
    let (received, status) = device.recv::<u8>(comm, PROC_NULL, TAG).await?;
    assert_eq!((received.len(), status.source), (0, PROC_NULL));
    assert!(matches!(device.send(comm, &buffer, 99, TAG).await, Err(Error::InvalidRank { rank: 99, .. })));
    assert!(matches!(device.recv::<u8>(comm, 99, TAG).await, Err(Error::InvalidRank { rank: 99, .. })));
    assert_eq!(comm.statistics().messages_sent, 0);
    Ok(())
}

/// The tasks fill every stream, and each waits for a message that its rank has yet to receive.
async fn a_rank_talks_while_its_task_runs(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, buffer) = (&rank, rank.upload(&create_values(0, LONG)).await?);
    comm.barrier().await?;
    let start_task = |_| {
        let (sender, receiver) = std::sync::mpsc::channel();
        (sender, device.run(move |_| Ok(receiver.recv().unwrap())))
    };
    let (senders, tasks): (Vec<_>, Vec<_>) = (0..8).map(start_task).unzip();
    device.send(comm, &buffer, (comm.rank() + 1) % comm.size(), TAG).await?;
    let (received, _) = comm.recv_vec::<u32>(ANY_SOURCE, TAG).await?;
    senders.iter().for_each(|sender| sender.send(received.len()).unwrap());
    assert_eq!(futures::future::try_join_all(tasks).await?, [LONG; 8]);
    Ok(())
}

/// On the stand-in, the messages together are larger than the GPU.
async fn unreceived_messages_are_freed(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, (is_sender, is_receiver, last)) = (&rank, get_ends(&rank));
    let buffer = rank.upload(&create_values(0, BUDGET / 8)).await?;
    let rounds = async {
        for _ in 0..80 {
            let temporary = comm.duplicate().await?;
            if is_sender {
                device.send(&temporary, &buffer, last, TAG).await?;
                device.send(comm, &buffer, last, TAG).await?;
            } else if is_receiver {
                assert_eq!(device.recv::<u32>(comm, 0, TAG).await?.0.len(), buffer.len());
            }
        }
        Ok(())
    };
    rank.assert_stays_on_device(rounds).await
}

async fn running_out_of_memory_fails_one_call(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, (is_sender, is_receiver, last)) = (&rank, get_ends(&rank));
    let values = create_values(4, LONG);
    let buffer = rank.upload(&values).await?;
    comm.barrier().await?;
    let fill_gpu = || device.run(|stream| stream.zeros::<u8>(stream.free_memory()? - 1000));
    let assert_out_of_memory = |error: Error| assert!(error.to_string().contains("is out of memory"), "{error}");
    if is_sender {
        let filler = fill_gpu().await?;
        // With no room for its copy, this one goes through the host.
        device.send(comm, &buffer, last, TAG).await?;
        drop(filler);
        device.send(comm, &buffer, last, OTHER_TAG).await?;
    }
    comm.barrier().await?;
    if is_receiver {
        let filler = fill_gpu().await?;
        assert_out_of_memory(device.recv::<u32>(comm, 0, TAG).await.unwrap_err());
        if rank.layout.process_count > 1 {
            assert_out_of_memory(device.recv::<u32>(comm, 0, OTHER_TAG).await.unwrap_err());
        }
        drop(filler);
        for tag in [TAG, OTHER_TAG] {
            assert!(rank.download(device.recv::<u32>(comm, 0, tag).await?.0).await? == values);
        }
        assert_eq!(comm.try_probe(0, ANY_TAG)?, None);
    }
    comm.barrier().await
}

async fn a_killed_sender_is_an_error_and_is_unmapped(rank: Rank) -> Result<()> {
    let (Rank { comm, device, .. }, values) = (&rank, create_values(5, LONG));
    if comm.rank() == 1 {
        let buffer = rank.upload(&values).await?;
        for receiver in [0, 2] {
            device.send(comm, &buffer, receiver, TAG).await?;
            device.send(comm, &buffer, receiver, TAG).await?;
            comm.send(&[7u32], receiver, TAG).await?;
            comm.recv::<u8>(&mut [], receiver, TAG).await?;
        }
        kill_this_process();
    }
    assert!(rank.download(device.recv::<u32>(comm, 1, TAG).await?.0).await? == values);
    assert!(rank.read_counter("shim_get_mapping_count").is_none_or(|count| count == 1));
    // On rank 0, a receive has matched the second message, and has not copied it.
    let receive = (comm.rank() == 0).then(|| device.recv::<u32>(comm, 1, TAG));
    comm.probe(1, OTHER_TAG).timeout(Duration::from_millis(10)).await.unwrap_err();
    comm.send::<u8>(&[], 1, TAG).await?;
    assert!(matches!(comm.probe(1, OTHER_TAG).await, Err(Error::RankFailed { rank: 1, .. })));
    let outcome = match receive {
        Some(receive) => receive.await.map(drop),
        None => comm.recv_vec::<u32>(1, TAG).await.map(drop),
    };
    assert!(matches!(outcome, Err(Error::RankFailed { rank: 1, .. })), "{outcome:?}");
    // The lost message has failed its own receive, and has not let it take this one.
    assert_eq!(comm.recv_vec::<u32>(1, TAG).await?.0, [7]);
    // The thread that noticed the death unmaps.
    while rank.read_counter("shim_get_mapping_count").is_some_and(|count| count > 0) {
        comm.sleep(Duration::from_millis(1)).await;
    }
    assert_eq!(comm.acknowledge_failures().len(), 1);
    let other = 2 - comm.rank();
    device.send(comm, &rank.upload(&values).await?, other, TAG).await?;
    assert!(rank.download(device.recv::<u32>(comm, other, TAG).await?.0).await? == values);
    Ok(())
}
