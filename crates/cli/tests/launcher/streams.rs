//! Standard input, output and error.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use libtest_mimic::Trial;

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![
        lines_stay_whole,
        lines_can_be_tagged,
        one_ranks_bytes_pass_unchanged,
        only_rank_zero_gets_the_input,
        a_closed_reader_ends_the_job,
        output_that_cannot_be_written_is_a_failure,
    ];
    let missing = Command::new("script").arg("--version").output().is_err();
    let terminal = trials![a_terminal_is_relayed_to_rank_zero].into_iter();
    trials.extend(terminal.map(|trial| trial.with_ignored_flag(missing).with_kind("needs script")));
    trials
}

fn lines_stay_whole() {
    let text =
        r#"for i in 1 2 3; do for j in 1 2 3; do head -c 50000 /dev/zero | tr '\0' $RANKWIRE_RANK; done; echo; done"#;
    let expected: Vec<_> = (0..12).map(|line| (line / 3).to_string().repeat(150_000)).collect();
    assert!(run(&mut script("-n 4", text)).lines() == expected);
}

fn lines_can_be_tagged() {
    let ended = run(&mut script("-n 2 --tag-output", r#"printf 'a\n\nof %s' $RANKWIRE_SIZE; echo b >&2"#));
    assert_eq!(ended.lines(), ["[0] ", "[0] a", "[0] of 2", "[1] ", "[1] a", "[1] of 2"]);
    assert!(["[0] b\n[1] b\n", "[1] b\n[0] b\n"].contains(&&*ended.err), "{ended:?}");
}

fn one_ranks_bytes_pass_unchanged() {
    let scratch = tempfile::tempdir().unwrap();
    let [input, output] = ["in", "out"].map(|name| scratch.path().join(name));
    let bytes = [(0..=255).collect(), vec![0xff; 20 << 20], b"\r\nend".to_vec()].concat();
    std::fs::write(&input, &bytes).unwrap();
    let mut job = rankwire("run -n 2 -- cat");
    assert_eq!(run(job.stdin(File::open(input).unwrap()).stdout(File::create(&output).unwrap())).code, Some(0));
    assert!(std::fs::read(output).unwrap() == bytes);
}

fn only_rank_zero_gets_the_input() {
    let mut launcher = rankwire("run -n 3 --tag-output -- cat").stdin(Stdio::piped()).spawn().unwrap();
    launcher.stdin.take().unwrap().write_all(b"one\ntwo\n").unwrap();
    assert_eq!(finish(launcher).lines(), ["[0] one", "[0] two"]);
}

fn a_terminal_is_relayed_to_rank_zero() {
    let mut terminal = Command::new("script");
    terminal.args(["-qec", r#""$LAUNCHER" run -n 2 --tag-output -- head -n 1"#, "/dev/null"]);
    terminal.env("LAUNCHER", RANKWIRE).env("SHELL", "/bin/sh");
    let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut keyboard = terminal.stdin.take().unwrap();
    keyboard.write_all(b"typed\n").unwrap();
    assert!(finish(terminal).lines().contains(&"[0] typed"));
}

fn a_closed_reader_ends_the_job() {
    let (mut launcher, _) = start(&mut rankwire("run -n 2 -- yes 1"), 1);
    launcher.stdout = None;
    assert_eq!(finish(launcher).code, Some(141));
}

fn output_that_cannot_be_written_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    run(rankwire("run -n 1 -- echo lost").stdout(full)).failed_with(1, "cannot write the job's output: No space");
}
