//! The null process in point-to-point calls.

use futures::FutureExt;
use rankwire::prelude::*;
use rankwire::{Result, Status};

use super::*;
use crate::case::cases;

cases![
    a_send_succeeds_at_once,
    a_receive_succeeds_at_once,
    a_probe_succeeds_at_once,
    either_half_of_sendrecv_may_be_null
];

fn at_once<T>(operation: impl Future<Output = T>) -> T {
    operation.now_or_never().expect("an operation with the null process had to wait")
}

fn is_null(status: Status) -> bool {
    (status.source, status.tag, status.count) == (Peer::Null, ANY_TAG, 0)
}

async fn a_send_succeeds_at_once(comm: Comm) -> Result<()> {
    at_once(comm.send(&[1u8], PROC_NULL, A))?;
    at_once(comm.send_vec(vec![1u8], PROC_NULL, A))?;
    at_once(comm.send_value(&1u8, PROC_NULL, A))?;
    assert!(comm.try_send(&[1u8], PROC_NULL, A)?);
    comm.barrier().await?;
    assert_eq!(comm.try_probe(ANY_SOURCE, ANY_TAG)?, None);
    comm.barrier().await
}

async fn a_receive_succeeds_at_once(comm: Comm) -> Result<()> {
    let mut buffer = [9u8];
    assert!(is_null(at_once(comm.recv(&mut buffer, PROC_NULL, A))?));
    assert_eq!(comm.try_recv(&mut buffer, PROC_NULL, A)?, Some(Status::NULL));
    assert_eq!(buffer, [9]);
    assert_eq!(at_once(comm.recv_vec::<f32>(PROC_NULL, A))?, (vec![], Status::NULL));
    assert_eq!(at_once(comm.recv_value::<String>(PROC_NULL, A))?, (None, Status::NULL));
    Ok(())
}

async fn a_probe_succeeds_at_once(comm: Comm) -> Result<()> {
    assert!(is_null(at_once(comm.probe(PROC_NULL, A))?));
    assert_eq!(comm.try_probe(PROC_NULL, A)?, Some(Status::NULL));
    let (matched, mut buffer) = (at_once(comm.matched_probe(PROC_NULL, A))?, [9u8]);
    assert!(is_null(matched.status()) && is_null(at_once(matched.recv(&mut buffer))?));
    assert_eq!(buffer, [9]);
    Ok(())
}

async fn either_half_of_sendrecv_may_be_null(comm: Comm) -> Result<()> {
    let mut buffer = [9u8];
    assert!(is_null(at_once(comm.sendrecv(&[1u8], PROC_NULL, &mut buffer, PROC_NULL, A))?));
    if comm.rank() == 0 {
        assert!(is_null(comm.sendrecv(&[2u8], 1, &mut buffer, PROC_NULL, A).await?));
        assert_eq!(buffer, [9]);
    } else {
        assert_eq!(comm.sendrecv(&[3u8], PROC_NULL, &mut buffer, 0, A).await?.source, Peer::Rank(0));
        assert_eq!(buffer, [2]);
    }
    Ok(())
}
