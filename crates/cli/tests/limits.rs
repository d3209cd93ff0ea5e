//! One step past each limit that the manual states. The refusal must name the limit, and come before the memory is
//! taken.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use rankwire::prelude::*;
use rankwire::{Error, Result};
use rankwire_cluster::{LoopbackPort, Token};
use tempfile::TempDir;

/// 256 MiB of address space, and a time that only a hang reaches.
const CAPS: &str = r#"ulimit -v 262144 && exec timeout 120 "$@""#;
const RECORD: &str = ">a\nGATTACAGGCTTAACCGGTATCGATCGGATTTACGCGATAGCTAGCTTAGGCATCGA\n";

fn capped(program: impl AsRef<Path>, line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", CAPS, "sh"]).arg(program.as_ref()).args(line.split(' '));
    // Each thread would reserve a stack and a heap, so the cap would depend on the number of cores.
    command.env("RANKWIRE_RANKS", "2").env("MALLOC_ARENA_MAX", "1");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn rankwire(line: &str) -> Command {
    capped(env!("CARGO_BIN_EXE_rankwire"), line)
}

#[track_caller]
fn assert_refuses(child: Child, limit: &str) {
    let output = child.wait_with_output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(limit), "{limit}: {}: {message}", output.status);
}

/// Checks that `line` is refused in a directory where the file `input` has these bytes, and that it writes nothing.
#[track_caller]
fn assert_refused(line: &str, input: impl AsRef<[u8]>, limit: &str) {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("input"), input).unwrap();
    assert_refuses(rankwire(line).current_dir(&dir).spawn().unwrap(), limit);
    assert_eq!(dir.path().read_dir().unwrap().count(), 1, "after `{line}`");
}

#[test]
fn ranks_and_message_sizes() {
    for (line, limit) in [
        ("bench barrier -n 1048577", "1..=1048576"),
        ("bloom build input -o filter -n 1048577", "1..=1048576"),
        ("run -n 1025 -- true", "1 to 1024"),
        ("bench barrier -n 1025 --transport shm", "1 to 1024"),
        ("bench latency --bytes 1073741825", "up to 1073741824"),
    ] {
        assert_refused(line, RECORD, limit);
    }
}

#[test]
fn every_process_of_a_job_that_is_too_large_says_so() {
    // The processes that are started, the job's size, and the ranks in each.
    for (started, size, ranks, limit) in [
        (1, 65_537, 1, "1..=65536"),
        (2, 2, (1 << 20) + 1, "1..=1048576"),
        (17, 17, 986_896, "at most 16777216"),
        (5, 5, 205, "1 to 1024"),
    ] {
        let (root, token) = (LoopbackPort::reserve().unwrap(), Token::generate().unwrap());
        let start = |rank: usize| {
            let numbers = [("RANKWIRE_RANK", rank), ("RANKWIRE_SIZE", size), ("RANKWIRE_RANKS_PER_PROCESS", ranks)];
            let mut command = rankwire("bench barrier");
            command.env("RANKWIRE_ROOT", root.address().to_string()).env("RANKWIRE_TOKEN", &token);
            command.envs(numbers.map(|(name, number)| (name, number.to_string()))).spawn().unwrap()
        };
        let processes: Vec<_> = (0..started).map(start).collect();
        processes.into_iter().for_each(|process| assert_refuses(process, limit));
    }
}

#[test]
fn filter_parameters_and_sizes() {
    for (options, limit) in [
        ("-k 33", "1 to 32"),
        ("-k 13 --alphabet protein", "1 to 12"),
        ("-k 11 --alphabet triplet", "1 to 10"),
        ("-s 32", "1 to k, which is 31"),
        ("-m 32", "1 to k, which is 31"),
        ("-H 20", "4, 8, 12 or 16"),
        ("-e 0.0101", "at most 0.01"),
        ("-e 1e-300", "1e-300 need a filter over 128 GiB"),
        ("--kmers 64G", "over 128 GiB"),
        ("--size 128GiB", "under 128 GiB"),
        ("--size 127GiB", "no memory for a filter"),
    ] {
        assert_refused(&format!("bloom build input -o filter {options}"), RECORD, limit);
    }
}

#[test]
fn headers_and_compression_windows() {
    // A frame with this window and one empty block.
    let zstd = |window_log: u8| vec![0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3, 1, 0, 0];
    // The block header's dictionary size becomes 4 GiB, and its checksum follows suit.
    let (mut xz, mut checksum) = (liblzma::encode_all(RECORD.as_bytes(), 1).unwrap(), flate2::Crc::new());
    xz[16] = 40;
    checksum.update(&xz[12..20]);
    xz[20..24].copy_from_slice(&checksum.sum().to_le_bytes());
    for (input, limit) in [
        (RECORD.replace('a', &"a".repeat(16 << 20)).into_bytes(), "longer than 16 MiB"),
        (zstd(32), "window is over 2 GiB"),
        (zstd(31), "no memory for its compression window"),
        (xz, "no memory for its compression window"),
    ] {
        assert_refused("bloom build input -o filter", input, limit);
    }
}

async fn pass_the_librarys_limits(comm: Comm) -> Result<()> {
    let shuffle = comm.shuffle::<u8>(1).await?;
    let refusals = [
        (Tag::from_i32(8_388_608).err().map(Error::from), "0..=8388607"),
        (shuffle.insert(0, &vec![0; (1 << 20) + 1], vec![0]).await.err(), "at most 1048576 bytes"),
        (comm.duplicate().await?.with_id(1_048_576).barrier().await.err(), "0..=1048575"),
        (comm.shuffle::<u8>((1 << 24) + 1).await.err(), "at most 16777216 partitions"),
    ];
    for (refusal, limit) in refusals {
        assert!(refusal.as_ref().is_some_and(|error| error.to_string().contains(limit)), "{limit}: {refusal:?}");
    }
    Ok(())
}

#[test]
fn tags_and_shuffles() {
    const CAPPED: &str = "LIMITS_CAPPED";
    if std::env::var_os(CAPPED).is_some() {
        World::threads(1).run(pass_the_librarys_limits).unwrap();
        return;
    }
    let this = std::env::current_exe().unwrap();
    let output = capped(this, "--exact tags_and_shuffles").env(CAPPED, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}", output.status);
}
