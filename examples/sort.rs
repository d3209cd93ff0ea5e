//! A sample sort on the shuffle, of more keys than its memory budget holds.
//!
//! `cargo run --release --example sort [KEYS]` sorts that many skewed keys, 20 million by default, and checks the order.

use std::process::ExitCode;

use rankwire::prelude::*;
use rankwire::{Error, Result};

/// A rank sorts one partition at a time, so that is all that must fit in memory besides the budget.
const PARTITIONS_PER_RANK: usize = 16;
const SAMPLES_PER_PARTITION: u64 = 32;
/// The keys in a chunk.
const CHUNK: usize = 4096;

/// The input's key at `index`. Most are small, so equal ranges of keys would make very unequal partitions.
fn key(index: u64) -> u64 {
    let mixed = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed >> (mixed >> 20 & 31)
}

/// Changes if a key is lost, repeated or damaged, whatever the order.
fn checksum(keys: &[u64]) -> u64 {
    keys.iter().fold(0, |sum, &it| sum.wrapping_add(key(it) | 1))
}

/// Returns the number of bytes that all ranks spilled.
async fn sort(comm: &Comm, count: u64, budget: usize) -> Result<u64> {
    let partitions = PARTITIONS_PER_RANK * comm.size();
    let input = (comm.rank() as u64..count).step_by(comm.size()).map(key);

    let sample = input.clone().take(PARTITIONS_PER_RANK * SAMPLES_PER_PARTITION as usize).collect();
    let mut samples: Vec<u64> = comm.allgatherv(sample).await?.concat();
    samples.sort_unstable();
    let splitters: Vec<u64> =
        (1..partitions).filter_map(|partition| samples.get(partition * samples.len() / partitions).copied()).collect();

    let shuffle = comm.shuffle(ShuffleOptions::new(partitions).ownership(Ownership::Contiguous).budget(budget)).await?;
    let (mut chunks, mut before) = (vec![Vec::new(); partitions], 0u64);
    for key in input {
        let partition = splitters.partition_point(|&splitter| splitter <= key);
        before = before.wrapping_add(checksum(&[key]));
        chunks[partition].push(key);
        if chunks[partition].len() == CHUNK {
            shuffle.insert(partition, &[], std::mem::take(&mut chunks[partition])).await?;
        }
    }
    for (partition, rest) in chunks.into_iter().enumerate() {
        shuffle.insert(partition, &[], rest).await?;
    }
    shuffle.finish().await?;

    let (mut after, mut ends) = (0u64, Vec::new());
    for &partition in shuffle.owned() {
        let mut keys = shuffle.extract(partition).await?.concat()?;
        keys.sort_unstable();
        // A real program would write the keys out here.
        after = after.wrapping_add(checksum(&keys));
        ends.extend(keys.first().into_iter().chain(keys.last()));
    }

    let in_order = comm.allgatherv::<u64>(ends).await?.concat().is_sorted();
    let totals = comm.allreduce(vec![before, after, shuffle.stats().spilled_bytes], Sum).await?;
    if in_order && totals[0] == totals[1] {
        Ok(totals[2])
    } else {
        Err(Error::other("the keys are not the input, sorted"))
    }
}

fn run() -> Result<()> {
    let count = std::env::args().nth(1).map_or(Ok(20_000_000), |text| {
        text.parse().map_err(|error| Error::other(format!("{text:?} is not a number of keys: {error}")))
    })?;
    let world = World::from_env()?.run(move |comm| async move {
        let spilled = sort(&comm, count, 32 << 20).await?;
        if comm.rank() == 0 {
            println!("{} ranks sorted {count} keys, and spilled {} MiB", comm.size(), spilled >> 20);
        }
        Ok(())
    });
    world.map(drop)
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("sort: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[test]
fn keys_come_out_sorted_whether_or_not_they_spill() {
    for (ranks, count, spills) in
        [(1, 0, false), (5, 3, false), (2, 5000, false), (1, 300_000, true), (3, 300_000, true)]
    {
        let spilled =
            World::threads(ranks).run(move |comm| async move { sort(&comm, count, 256 << 10).await }).unwrap();
        assert_eq!(spilled[0] > 0, spills);
    }
}
