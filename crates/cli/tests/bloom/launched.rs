//! Under `rankwire run`, with a process for each rank.

use std::process::Output;

use crate::support::{Dir, Sample, dna, fasta, feed, stdout};

fn launch(dir: &Dir, processes: usize, line: &str, input: &[u8]) -> Output {
    let mut command = dir.rankwire(&format!("run -n {processes} --"));
    command.arg(env!("CARGO_BIN_EXE_rankwire")).arg("bloom").args(line.split(' '));
    feed(command.spawn().unwrap(), input)
}

#[test]
fn processes_build_and_screen_as_a_single_rank_does() {
    let (dir, genome) = (Dir::new(), dna(3, 3_000_000));
    let (reference, sample) = (fasta("chr", &genome, 80), Sample::new(&genome, 12_000));
    dir.write("ref.fa", &reference);
    dir.write("reads.fq", &sample.all);
    dir.ok("build ref.fa -o alone -n 1");
    dir.ok("screen alone reads.fq -n 1 -d -o /dev/null --hits alone.tsv");
    for processes in [2, 3] {
        stdout(launch(&dir, processes, "build - -o shared", reference.as_bytes()));
        assert!(dir.read("shared") == dir.read("alone"));
        assert!(stdout(launch(&dir, processes, "screen shared -", sample.all.as_bytes())) == sample.host);
        stdout(launch(&dir, processes, "screen shared reads.fq -d -o out --hits shared.tsv --summary summary", b""));
        assert!(dir.text("out") == sample.other);
        assert!(dir.read("shared.tsv") == dir.read("alone.tsv"));
        assert_eq!(dir.json("summary")["ranks"], processes);
    }
}

#[test]
fn one_process_merges_and_describes() {
    let (dir, _) = Dir::with_host();
    assert_eq!(stdout(launch(&dir, 3, "info host.rwb", b"")), dir.ok("info host.rwb"));
    let merged = launch(&dir, 3, "merge host.rwb - -o -", &dir.read("host.rwb"));
    assert!(merged.status.success() && merged.stdout == dir.read("host.rwb"));
    let failed = launch(&dir, 3, "info host.fa", b"");
    assert!(!failed.status.success() && String::from_utf8_lossy(&failed.stderr).contains("not a rankwire filter"));
}

#[test]
fn bad_input_fails_the_launch_with_its_cause() {
    let (dir, genome) = Dir::with_host();
    dir.write("broken.fq", Sample::new(&genome, 5000).all + "@last\nACGT");
    let output = launch(&dir, 3, "screen host.rwb broken.fq -o out", b"");
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains("broken.fq, record 5001"), "{message}");
    assert!(!dir.path("out").exists());
}
