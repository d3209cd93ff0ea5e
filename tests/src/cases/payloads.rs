//! Slices, vectors and serde values, and the checks on their types.

use rankwire::prelude::*;
use rankwire::{Datatype, Element, Error, Result, bf16, f16};

use super::*;
use crate::Need::{OneProcess, RealTime};
use crate::case::cases;

cases![
    every_length_arrives_in_every_form { sizes: &[1, 2] },
    a_vector_moves_without_a_copy { needs: &[OneProcess] },
    a_wrong_type_loses_no_message,
    a_small_buffer_loses_no_message,
    a_value_that_cannot_be_decoded_is_in_the_error,
    a_value_is_checked_by_type,
    a_struct_is_an_element,
    lengths_pass_32_bits { needs: &[RealTime], long: true },
];

async fn every_length_arrives_in_every_form(comm: Comm) -> Result<()> {
    let peer = comm.size() - 1 - comm.rank();
    for len in LENGTHS {
        for _ in 0..2 {
            comm.send(&pattern(len, len), peer, A).await?;
            comm.send_vec(pattern(len, len), peer, A).await?;
        }
        for _ in 0..2 {
            expect_pattern(&comm, peer, A, len, len).await?;
        }
        for _ in 0..2 {
            assert!(comm.recv_vec::<u8>(peer, A).await?.0 == pattern(len, len));
        }
        let mut buffer = vec![0; len];
        comm.sendrecv(&pattern(comm.rank(), len), peer, &mut buffer, peer, B).await?;
        assert!(buffer == pattern(peer, len));
    }
    Ok(())
}

async fn a_vector_moves_without_a_copy(comm: Comm) -> Result<()> {
    for len in [1, 1 << 20] {
        if comm.rank() == 0 {
            let data = vec![[1.0f64; 3]; len];
            comm.send(&[data.as_ptr().addr()], 1, A).await?;
            comm.send_vec(data, 1, B).await?;
        } else {
            let (data, _) = comm.recv_vec::<[f64; 3]>(0, B).await?;
            assert_eq!(comm.recv_vec::<usize>(0, A).await?.0, [data.as_ptr().addr()]);
        }
    }
    Ok(())
}

async fn a_wrong_type_loses_no_message(comm: Comm) -> Result<()> {
    for len in [1, 100_000] {
        if comm.rank() == 0 {
            await_signal(&comm, 1).await?;
            comm.send(&vec![f16::ONE; len], 1, A).await?;
            continue;
        }
        let mut wrong = vec![bf16::ZERO; len];
        let early = comm.recv(&mut wrong, 0, A);
        signal(&comm, 0).await?;
        let text = "the message from rank 0 with Tag(1, 0) holds f16, not bf16; it is still in the mailbox";
        assert_eq!(early.await.unwrap_err().to_string(), text);
        assert_eq!(comm.recv_vec::<bf16>(0, A).await.unwrap_err().to_string(), text);
        assert!(comm.recv_vec::<f16>(0, A).await?.0 == vec![f16::ONE; len]);
    }
    Ok(())
}

async fn a_small_buffer_loses_no_message(comm: Comm) -> Result<()> {
    for len in [1, 100_000] {
        if comm.rank() == 0 {
            comm.send(&vec![7u32; len], 1, A).await?;
            continue;
        }
        let error = comm.recv(&mut vec![0u32; len - 1], 0, A).await.unwrap_err();
        assert!(matches!(error, Error::BufferTooSmall { count, capacity, .. } if (count, capacity) == (len, len - 1)));
        assert!(comm.recv_vec::<u32>(0, A).await?.0 == vec![7; len]);
    }
    Ok(())
}

#[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
enum Job {
    Stop,
    Work { name: String, items: Vec<u32> },
}

async fn a_value_is_checked_by_type(comm: Comm) -> Result<()> {
    let jobs = [Job::Work { name: "αβγ".into(), items: (0..50_000).collect() }, Job::Stop];
    for job in jobs {
        if comm.rank() == 0 {
            comm.send_value(&job, 1, A).await?;
            continue;
        }
        // Both of these would decode the one byte of `Job::Stop`.
        assert!(matches!(comm.recv_value::<u8>(0, A).await, Err(Error::TypeMismatch { .. })));
        assert!(matches!(comm.recv_vec::<u8>(0, A).await, Err(Error::TypeMismatch { .. })));
        assert_eq!(comm.recv_value::<Job>(0, A).await?.0, Some(job));
    }
    Ok(())
}

/// Its size divides no chunk, and no word type has its alignment.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(32))]
struct Cell([u64; 12]);

impl Element for Cell {
    const DATATYPE: Datatype = Datatype::named::<Self>("Cell");
}

async fn a_struct_is_an_element(comm: Comm) -> Result<()> {
    let peer = 1 - comm.rank();
    for len in [0, 1, 200, 5000] {
        let cells: Vec<_> = (0..len).map(|number| Cell([number; 12])).collect();
        comm.send(&cells, peer, A).await?;
        comm.send_vec(cells.clone(), peer, A).await?;
        for _ in 0..2 {
            assert!(comm.recv_vec::<Cell>(peer, A).await?.0 == cells);
        }
    }
    Ok(())
}

async fn lengths_pass_32_bits(comm: Comm) -> Result<()> {
    let checksum = |bytes: &[u8]| bytes.iter().fold(0u64, |sum, &byte| sum.rotate_left(5) ^ u64::from(byte));
    for (len, owned) in [((1 << 31) - 1, false), (1 << 31, true), ((1 << 32) + 1, false), ((1 << 32) + 1, true)] {
        if comm.rank() == 0 {
            let data = pattern(len, len);
            comm.send(&[checksum(&data)], 1, B).await?;
            if owned { comm.send_vec(data, 1, A).await? } else { comm.send(&data, 1, A).await? }
        } else {
            let (data, status) = comm.recv_vec::<u8>(0, A).await?;
            assert_eq!((status.count, vec![checksum(&data)]), (len, comm.recv_vec(0, B).await?.0));
        }
        comm.barrier().await?;
    }
    Ok(())
}

#[derive(Debug, serde::Serialize, serde::Deserialize)]
struct Undecodable(#[serde(deserialize_with = "refuse_to_decode")] u8);

fn refuse_to_decode<'de, D: serde::Deserializer<'de>>(_: D) -> Result<u8, D::Error> {
    Err(serde::de::Error::custom("on purpose"))
}

async fn a_value_that_cannot_be_decoded_is_in_the_error(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        comm.send_value(&Undecodable(42), 1, A).await?;
        return comm.broadcast_value(&mut Undecodable(42), 0).await;
    }
    let received = comm.recv_value::<Undecodable>(0, A).await.map(drop);
    for (result, expected_tag) in [(received, Some(A)), (comm.broadcast_value(&mut Undecodable(0), 0).await, None)] {
        let Err(Error::Decoding { rank, tag, bytes, .. }) = result else { panic!("{result:?}") };
        assert_eq!((rank, tag, &*bytes), (0, expected_tag, &[42][..]));
    }
    Ok(())
}
