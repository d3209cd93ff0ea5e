//! A shuffle's peak memory. It is the only test in its process, whose high-water mark it reads.

#![cfg(target_os = "linux")]

use rankwire::prelude::*;

const RANKS: usize = 4;

fn peak_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// The bound holds for the whole process: the owner, and the ranks that send to it as fast as they can.
#[test]
fn four_budgets_for_one_rank_take_the_budget_and_at_most_64_mib() {
    // The default budget, where the build is fast enough for gigabytes.
    let budget: usize = if cfg!(debug_assertions) { 48 << 20 } else { 256 << 20 };
    for len in [100, 20_000, 2 << 20] {
        let count = (4 * budget / RANKS).div_ceil(len);
        let run = World::threads(RANKS).run(move |comm| async move {
            let options = ShuffleOptions::new(16).ownership(Ownership::Listed(vec![0; 16])).budget(budget);
            let (shuffle, data) = (comm.shuffle(options).await?, vec![comm.rank() as u8; len]);
            for number in 0..count {
                shuffle.insert(number % 16, &[], &data).await?;
            }
            shuffle.finish().await?;
            let mut bytes = 0;
            for &partition in shuffle.owned() {
                for chunk in shuffle.extract(partition).await? {
                    let chunk = chunk?;
                    assert_eq!(chunk.data.last(), Some(&(chunk.source as u8)));
                    bytes += chunk.data.len();
                }
            }
            Ok((bytes, shuffle.stats()))
        });
        let ((bytes, stats), peak) = (run.unwrap()[0], peak_bytes());
        println!("chunks of {len} bytes: peak {} MiB so far, {stats:?}", peak >> 20);
        assert_eq!((bytes, stats.received_bytes as usize), (RANKS * count * len, bytes));
        assert!(peak <= budget + (64 << 20), "chunks of {len} bytes took {peak} bytes");
    }
}
