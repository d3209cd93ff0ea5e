//! The cases, by subject, and what they share.

mod algorithms;
mod cancellation;
mod collective_kinds;
mod collective_results;
mod collective_rules;
mod communicators;
mod failure;
mod flow;
mod matching;
mod mismatch_reports;
mod null;
mod payloads;
mod progress;
mod random_programs;
mod recovery;
mod scheduling;
mod shuffle;
mod soak;
mod threads;
mod topologies;
mod values;
mod windows;

use std::time::Duration;

use rankwire::{Comm, Rank, Result, Tag};

use crate::Case;

/// Every case.
pub fn all() -> Vec<Case> {
    [
        algorithms::all(),
        cancellation::all(),
        collective_kinds::all(),
        collective_results::all(),
        collective_rules::all(),
        communicators::all(),
        failure::all(),
        flow::all(),
        matching::all(),
        mismatch_reports::all(),
        null::all(),
        payloads::all(),
        random_programs::all(),
        progress::all(),
        recovery::all(),
        scheduling::all(),
        shuffle::all(),
        soak::all(),
        threads::all(),
        topologies::all(),
        values::all(),
        windows::all(),
    ]
    .concat()
}

const A: Tag = Tag::new(1, 0);
const B: Tag = Tag::new(2, 0);
const SIGNAL: Tag = Tag::new(999_999, 7);

/// Lengths on both sides of every size at which a transport may change its method.
const LENGTHS: [usize; 14] = [0, 1, 24, 25, 100, 1024, 4097, 8192, 8193, 32_768, 32_769, 70_000, 300_001, 1 << 21];

/// Bytes that differ with the `seed` and do not repeat at any chunk size.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let word = |at: usize| ((at + 1) as u64).wrapping_mul((2 * seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mut bytes = Vec::with_capacity(len + 8);
    (0..len.div_ceil(8)).for_each(|at| bytes.extend_from_slice(&word(at).to_be_bytes()));
    bytes.truncate(len);
    bytes
}

/// Waits on the world's clock, which may be virtual.
async fn pause(comm: &Comm, milliseconds: u64) {
    comm.endpoint().settings().clock.sleep(Duration::from_millis(milliseconds)).await;
}

async fn signal(comm: &Comm, to: Rank) -> Result<()> {
    comm.send::<u8>(&[], to, SIGNAL).await
}

async fn await_signal(comm: &Comm, from: Rank) -> Result<()> {
    comm.recv::<u8>(&mut [], from, SIGNAL).await.map(drop)
}

/// Receives a message and checks that it is `pattern(seed, len)`.
async fn expect_pattern(comm: &Comm, from: Rank, tag: Tag, seed: usize, len: usize) -> Result<()> {
    let mut buffer = vec![0; len];
    assert_eq!(comm.recv(&mut buffer, from, tag).await?.count, len);
    assert!(buffer == pattern(seed, len), "message {seed} of {len} bytes is damaged or out of order");
    Ok(())
}
