//! No run loses a file, or leaves one that is not what it seems.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::support::{Dir, Sample, stdout};

#[test]
fn a_failed_run_names_the_record_and_replaces_nothing() {
    let (dir, genome) = Dir::with_host();
    dir.write("broken.fq", Sample::new(&genome, 5000).all + "@last\nACGT\n+\nII");
    dir.write("old", "old");
    for ranks in [1, 2, 7] {
        let words = ["broken.fq, record 5001 (`last`), line 20004"];
        dir.fails(&format!("screen host.rwb broken.fq -o old --hits new --summary new.json -n {ranks}"), &words);
        dir.fails(&format!("build broken.fq -o old --size 4MB -n {ranks}"), &words);
    }
    assert_eq!(dir.text("old"), "old");
}

#[test]
fn one_output_that_cannot_be_written_holds_back_the_others() {
    let (dir, genome) = Dir::with_host();
    dir.write("reads.fq", Sample::new(&genome, 5000).all);
    dir.fails("screen host.rwb reads.fq -o /dev/full --hits hits", &["cannot write /dev/full"]);
    dir.fails("screen host.rwb reads.fq -o out --summary /dev/full", &["cannot write /dev/full"]);
    dir.fails("screen host.rwb reads.fq -o out --hits .", &["cannot write ."]);
}

#[test]
fn a_killed_run_leaves_nothing_that_looks_like_its_output() {
    let (dir, genome) = Dir::with_host();
    let reads = Sample::new(&genome, 1000).all;
    dir.write("old", "old");
    let before = dir.listing();
    for line in ["screen host.rwb - -o old --hits new", "build - -o old --size 4MB"] {
        let mut child = dir.spawn(line);
        // More than is ever read ahead, so the work is under way.
        (0..80).for_each(|_| child.stdin.as_mut().unwrap().write_all(reads.as_bytes()).unwrap());
        child.kill().unwrap();
        child.wait().unwrap();
        // Where the file system has no nameless files, a hidden one is left.
        assert_eq!(dir.listing().into_iter().filter(|name| !name.starts_with('.')).collect::<Vec<_>>(), before);
        assert_eq!(dir.text("old"), "old");
    }
}

#[test]
fn an_output_that_is_also_an_input_is_refused_under_any_name() {
    let (dir, genome) = Dir::with_host();
    let reads = Sample::new(&genome, 10).all;
    dir.write("reads.fq", &reads);
    symlink("reads.fq", dir.path("soft")).unwrap();
    fs::hard_link(dir.path("reads.fq"), dir.path("hard")).unwrap();
    for output in ["-o reads.fq", "-o ./soft", "-o hard", "--hits reads.fq", "--summary host.rwb"] {
        dir.fails(&format!("screen host.rwb reads.fq {output}"), &["also the input"]);
    }
    dir.fails("build host.fa -o host.fa", &["also the input"]);
    dir.fails("merge host.rwb host.rwb -o host.rwb", &["also the input"]);
    dir.fails("screen host.rwb reads.fq host.fa -o new -O ./new", &["two outputs"]);
    dir.fails("screen host.rwb reads.fq --hits -", &["two outputs"]);

    let open = || File::options().read(true).append(true).open(dir.path("reads.fq")).unwrap();
    assert!(!dir.command("screen host.rwb reads.fq").stdout(open()).output().unwrap().status.success());
    assert!(!dir.command("screen host.rwb - -o reads.fq").stdin(open()).output().unwrap().status.success());
    assert_eq!(dir.text("reads.fq"), reads);
}

#[test]
fn a_forgotten_output_name_does_not_replace_a_reference() {
    let (dir, _) = Dir::with_host();
    dir.write("first.FA", ">kept\n");
    // What the shell makes of `build -o *`.
    dir.fails("build -o first.FA host.fa", &["first.FA would be misnamed"]);
    assert_eq!(dir.text("first.FA"), ">kept\n");
}

#[test]
fn links_permissions_and_open_descriptors_are_kept() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 10);
    dir.write("reads.fq", &sample.all);
    dir.write("private", "old");
    fs::set_permissions(dir.path("private"), PermissionsExt::from_mode(0o600)).unwrap();
    symlink("private", dir.path("link")).unwrap();
    dir.ok("screen host.rwb reads.fq -o link");
    assert!(dir.path("link").is_symlink());
    assert_eq!(dir.path("private").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let appending = File::options().append(true).open(dir.path("private")).unwrap();
    stdout(dir.command("screen host.rwb reads.fq -o /dev/stdout").stdout(appending).output().unwrap());
    assert_eq!(dir.text("private"), sample.host.repeat(2));
}

#[test]
fn a_damaged_truncated_or_newer_filter_is_refused() {
    let (dir, _) = Dir::with_host();
    let whole = dir.read("host.rwb");
    let altered = |at: usize| [&whole[..at], &[whole[at] ^ 0x40], &whole[at + 1..]].concat();
    for (bytes, word) in [
        (altered(whole.len() / 2), "checksum"),
        (altered(8), "newer"),
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (dir.read("host.fa"), "not a rankwire filter"),
    ] {
        dir.write("bad.rwb", bytes);
        for line in ["screen bad.rwb host.fa -o out", "merge host.rwb bad.rwb -o out", "info bad.rwb"] {
            dir.fails(line, &["bad.rwb", word]);
        }
    }
}
