//! Pipes and FIFOs.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Child;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::support::{Dir, Sample, gzip, stdout};

fn make_fifos(dir: &Dir, names: [&str; 2]) {
    names.iter().for_each(|name| mknodat(CWD, dir.path(name), FileType::Fifo, Mode::RWXU, 0).unwrap());
}

/// Plays the other end of the command's FIFOs. If the two deadlock, the test fails rather than hangs.
fn beside<T: Send + 'static>(mut child: Child, other_end: impl FnOnce() -> T + Send + 'static) -> T {
    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send(other_end()));
    let result = result.recv_timeout(Duration::from_secs(120)).inspect_err(|_| child.kill().unwrap()).unwrap();
    stdout(child.wait_with_output().unwrap());
    result
}

#[test]
fn one_program_may_write_both_mates_to_fifos_in_step() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 6000);
    make_fifos(&dir, ["1", "2"]);
    for bytes in [sample.all.clone().into_bytes(), gzip(&sample.all)] {
        let paths = [dir.path("2"), dir.path("1")];
        beside(dir.spawn("screen host.rwb 1 2 -o out1 -O out2"), move || {
            let mut fifos = paths.map(|path| File::create(path).unwrap());
            for chunk in bytes.chunks(1000) {
                fifos.iter_mut().for_each(|fifo| fifo.write_all(chunk).unwrap());
            }
        });
        assert!(dir.text("out1") == sample.host && dir.text("out2") == sample.host);
    }
}

#[test]
fn one_program_may_read_both_mates_from_fifos_in_step() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 6000);
    dir.write("reads.fq", &sample.all);
    dir.write("mates.fq", &sample.all);
    make_fifos(&dir, ["1", "2"]);
    let paths = [dir.path("2"), dir.path("1")];
    let lines = beside(dir.spawn("screen host.rwb reads.fq mates.fq --deplete -o 1 -O 2"), move || {
        let [mates, reads] = paths.map(|path| BufReader::new(File::open(path).unwrap()).lines().map(Result::unwrap));
        reads.zip(mates).collect::<Vec<_>>()
    });
    assert!(lines.iter().map(|(read, mate)| (&read[..], &mate[..])).eq(sample.other.lines().zip(sample.other.lines())));
}

#[test]
fn a_filter_may_go_through_a_pipe() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 10);
    dir.write("reads.fq", &sample.all);
    let filter = dir.piped("build host.fa -o -", b"").stdout;
    assert_eq!(stdout(dir.piped("screen - reads.fq", &filter)), sample.host);
}

#[test]
fn a_reader_that_leaves_early_ends_the_run_quietly() {
    let (dir, genome) = Dir::with_host();
    dir.write("reads.fq", Sample::new(&genome, 6000).all);
    let mut child = dir.spawn("screen host.rwb reads.fq --summary summary");
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &b""[..]));
    assert!(!dir.path("summary").exists());
}
