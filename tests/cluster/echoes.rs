//! Bodies for three ranks, in which rank 1's end would reach rank 0 before the trouble that caused it.
//!
//! The trouble starts on rank 2, whose news to rank 0 travels behind a long message.

use rankwire::prelude::*;
use rankwire::{Error, Result};

const TAG: Tag = Tag::new(1, 0);

/// Rank 2 sends the long message. The others wait for the rank above them, and return how that ends.
async fn wait_in_line(comm: &Comm) -> Result<Option<Error>> {
    if comm.rank() < 2 {
        let receive = comm.probe(comm.rank() + 1, TAG);
        comm.send::<u8>(&[], 2, TAG).await?;
        return Ok(Some(receive.await.unwrap_err()));
    }
    for from in 0..2 {
        comm.recv::<u8>(&mut [], from, TAG).await?;
    }
    comm.send_vec(vec![1u8; 8 << 20], 0, TAG).await?;
    Ok(None)
}

pub async fn failure(comm: Comm) -> Result<()> {
    let error = wait_in_line(&comm).await?.ok_or(Error::other("on purpose"))?;
    let failed: Vec<_> = comm.acknowledge_failures().into_iter().map(|(rank, _)| rank).collect();
    assert_eq!(failed, [2], "{error}");
    Ok(())
}

pub async fn poison(comm: Comm) -> Result<()> {
    match wait_in_line(&comm).await? {
        Some(error) => assert!(matches!(error, Error::Poisoned { rank: 2, .. }), "{error}"),
        None => comm.revoke(),
    }
    Ok(())
}

/// Takes rank 2's own failure for a pass.
pub fn excuse<T>(outcome: Result<T>) -> Result<()> {
    match outcome {
        Err(Error::RankFailed { rank: 2, cause }) if &*cause.detail == "on purpose" => Ok(()),
        outcome => outcome.map(drop),
    }
}
