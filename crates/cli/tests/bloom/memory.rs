//! Memory is the filter and at most 256 MiB more, whatever the input.

use std::io::Write;
use std::thread;
use std::time::Duration;

use crate::support::{Dir, Sample, dna, stdout};

const ALLOWANCE: u64 = 256 << 20;
const CHROMOSOME: usize = 250_000_000;

/// Runs a command on two ranks with `pieces` as standard input, and checks its peak memory against `filter`'s size.
fn run_within_bound<'a>(dir: &Dir, line: &str, filter: &str, pieces: impl Iterator<Item = &'a str> + Send) {
    let mut child = dir.command(line).env("RANKWIRE_RANKS", "2").spawn().unwrap();
    let (mut stdin, status) = (child.stdin.take().unwrap(), format!("/proc/{}/status", child.id()));
    let peak_so_far = || -> Option<u64> {
        let status = std::fs::read_to_string(&status).ok()?;
        status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
    };
    let mut peak = 0;
    thread::scope(|scope| {
        scope.spawn(move || pieces.into_iter().try_for_each(|piece| stdin.write_all(piece.as_bytes())));
        while let Some(kibibytes) = peak_so_far() {
            peak = kibibytes << 10;
            thread::sleep(Duration::from_millis(2));
        }
    });
    stdout(child.wait_with_output().unwrap());
    let filter = dir.path(filter).metadata().unwrap().len();
    assert!(peak > filter && peak <= filter + ALLOWANCE, "`{line}` took {peak} bytes with a filter of {filter}");
}

#[test]
#[ignore = "long: a record of 250 million bases"]
fn a_single_chromosome_is_never_held_whole() {
    let (dir, bases, scores) = (Dir::new(), dna(1, CHROMOSOME), "I".repeat(CHROMOSOME));
    run_within_bound(&dir, "build - -o filter", "filter", [">chr1\n", &bases, "\n"].into_iter());
    let record = ["@chr1\n", &bases, "\n+\n", &scores, "\n"];
    run_within_bound(&dir, "screen filter - -o out --summary summary", "filter", record.into_iter());
    assert_eq!(dir.json("summary")["kmer_hits"], CHROMOSOME - 30);
    assert!(dir.text("out") == record.concat());
}

#[test]
#[ignore = "long: filters of 400 MB"]
fn merging_holds_one_filter() {
    let (dir, _) = Dir::with_host();
    dir.ok("build host.fa -o large --size 400MB");
    run_within_bound(&dir, "merge large large -o merged", "merged", std::iter::empty());
}

#[test]
#[ignore = "long: 20 million reads"]
fn many_reads_take_no_more_than_few() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 20_000);
    let line = "screen host.rwb - --deplete -o /dev/null --hits /dev/null --summary summary";
    run_within_bound(&dir, line, "host.rwb", std::iter::repeat_n(&sample.all[..], 1000));
    assert_eq!(dir.json("summary")["records_in"], 20_000_000);
}
