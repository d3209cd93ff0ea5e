//! `rankwire info`, `bench` and `completions`.

use std::process::{Command, Output};

use serde_json::Value;

fn rankwire(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_rankwire")).args(arguments.split(' ')).output().unwrap()
}

fn printed(arguments: &str) -> String {
    let output = rankwire(arguments);
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn info_says_what_is_there_and_why_not() {
    let info: Value = serde_json::from_str(&printed("info --json")).unwrap();
    assert_eq!(info["transports"]["threads"]["available"], true);
    assert_eq!(info["simd"], rankwire::numeric::SimdLevel::detect().to_string());
    for name in ["shm", "tcp", "ucx", "mpi"] {
        assert!(info["transports"][name]["detail"].as_str().is_some_and(|detail| !detail.is_empty()), "{name}");
        assert!(printed("info").lines().any(|line| line.starts_with(name)));
    }
}

#[test]
fn bench_prints_one_object_for_each_row() {
    let forms = [
        "latency --api blocking",
        "rate --payload owned --wildcard",
        "backlog --api host",
        "allreduce --type bf16",
        "get",
        "neighbours",
        "shuffle",
    ];
    for form in forms {
        let row: Value = serde_json::from_str(&printed(&format!("bench {form} --bytes 100 -n 3 --json"))).unwrap();
        assert_eq!(row["case"].as_str(), form.split(' ').next());
        assert_eq!((row["bytes"].as_u64(), row["ranks"].as_u64()), (Some(100), Some(3)));
        assert!(row["transport"] == "threads" && row["microseconds"].as_f64().is_some_and(|time| time > 0.0));
    }
}

#[test]
fn bench_runs_the_application_steps_in_the_given_order() {
    let steps = ["ping-pong", "halo", "allreduce", "broadcast", "allgather", "alltoallv", "uneven-arrival"];
    for (rank_count, options) in
        [(1, "--api async"), (2, "--transport shm"), (3, "--api blocking"), (3, "--api host"), (5, "--api async")]
    {
        let steps = steps.iter().filter(|&&step| rank_count > 1 || step != "ping-pong");
        let expected: Vec<_> = steps.flat_map(|step| [8, 70_008].map(|bytes| format!("app-{step}:{bytes}"))).collect();
        let stdout = printed(&format!("bench --json -n {rank_count} {options} --row {}", expected.join(" --row ")));
        let parse_row = |line| {
            let row: Value = serde_json::from_str(line).unwrap();
            let case = row["case"].as_str().unwrap();
            let min_microseconds = if case == "app-uneven-arrival" { 500.0 } else { 0.0 };
            assert!(row["ranks"] == rank_count && row["microseconds"].as_f64().unwrap() > min_microseconds, "{row}");
            format!("{case}:{}", row["bytes"])
        };
        assert_eq!(stdout.lines().map(parse_row).collect::<Vec<_>>(), expected);
    }
}

/// Checks that `arguments` fail with `expected` and no signal, in `limit_mib` MiB of address space.
#[track_caller]
fn assert_fails_under_limit(limit_mib: usize, arguments: &str, expected: &[&str]) {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"ulimit -v {} && exec "$@""#, limit_mib << 10), "sh"]);
    // An arena for each thread would make the address space depend on the number of cores.
    command.arg(env!("CARGO_BIN_EXE_rankwire")).args(arguments.split(' ')).env("MALLOC_ARENA_MAX", "1");
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let has_expected_text = expected.iter().all(|text| stderr.contains(text));
    assert!(output.status.code() == Some(1) && has_expected_text, "{arguments}: {}: {stderr}", output.status);
}

#[test]
fn bench_reports_a_size_that_exceeds_the_address_space() {
    let help = printed("bench --help");
    let cases = help.lines().take_while(|line| *line != "Options:").filter_map(|line| line.trim().strip_prefix("- "));
    let cases: Vec<_> = cases.filter_map(|line| line.split(':').next()).collect();
    assert!(cases.contains(&"latency") && cases.contains(&"app-halo"), "{help}");
    for case in cases {
        let bytes = match case {
            "barrier" | "split" => continue,
            "rate" | "bandwidth" | "backlog" => 8_000_000,
            _ => 512 << 20,
        };
        let expected = format!("not enough memory for {case} with --bytes {bytes}");
        for transport in ["threads", "shm", "tcp", "ucx"] {
            let arguments = format!("bench {case} --bytes {bytes} --transport {transport}");
            assert_fails_under_limit(512, &arguments, &[&expected]);
        }
    }
    let launched = format!("run -n 2 -- {} bench latency --bytes 1GiB", env!("CARGO_BIN_EXE_rankwire"));
    assert_fails_under_limit(1024, &launched, &["not enough memory for latency with --bytes 1073741824"]);
}

#[test]
fn bench_reports_a_size_that_exceeds_the_available_memory() {
    // The limit protects the machine if the check is missing.
    let expected =
        ["not enough memory for app-halo with --bytes 1073741824", "ranks of this host need", "is available"];
    for options in ["-n 4096", "-n 1024 --transport shm"] {
        assert_fails_under_limit(4096, &format!("bench app-halo --bytes 1GiB {options}"), &expected);
    }
}

#[test]
fn bench_refuses_what_it_cannot_run() {
    for (arguments, why) in [
        ("bench latency -n 1", "two ranks"),
        ("bench bandwidth --bytes 1TiB", "too large"),
        ("bench --row latency", "CASE:BYTES"),
        ("bench --row halo:8", "no case halo"),
    ] {
        let output = rankwire(arguments);
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(String::from_utf8_lossy(&output.stderr).contains(why), "{arguments}");
    }
}

#[test]
fn completions_know_the_subcommands() {
    assert!(printed("completions bash").contains("--deplete"));
}
