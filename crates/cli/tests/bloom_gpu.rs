//! `--device` and `rankwire info`: on the host shim, on a real GPU, and with neither.

#[path = "../../gpu/tests/shim/mod.rs"]
mod shim;
#[allow(dead_code, reason = "shared with the other tests of the command")]
#[path = "bloom/support.rs"]
mod support;

use std::fs::File;
use std::process::{Command, ExitCode, Output, Stdio};
use std::sync::{Arc, LazyLock};

use libtest_mimic::{Arguments, Trial};
use rankwire_bloom::{KmerFilter, Params};
use serde_json::Value;
use shim::Shim;
use support::{Dir, Sample, dna, fasta, feed, stdout};

/// A test that runs on the shim if it is given one, and otherwise on a GPU.
type Case = fn(Option<&Shim>);

fn main() -> ExitCode {
    let has_gpu = rankwire_gpu::gpus().is_ok();
    let trial = |name: &str, can_run: bool, test: Box<dyn FnOnce() + Send>| {
        let body = move || {
            test();
            Ok(())
        };
        Trial::test(name, body).with_ignored_flag(!can_run)
    };
    let cases: [(&str, Case); _] = [
        ("the_gpu_gives_the_cpus_files", gives_the_cpus_files),
        ("filters_stream_through_files_and_pipes", filters_stream_through_files_and_pipes),
        ("bad_filters_get_the_cpus_errors", bad_filters_get_the_cpus_errors),
        ("auto_uses_a_gpu_only_for_large_inputs", auto_uses_a_gpu_only_for_large_inputs),
    ];
    let missing_gpu_test = Box::new(a_missing_gpu_is_an_error_only_if_demanded);
    let mut trials = vec![trial("a_missing_gpu_is_an_error_only_if_demanded", !has_gpu, missing_gpu_test)];
    let shim = Arc::new(LazyLock::new(Shim::build));
    for (name, case) in cases {
        let shim = Arc::clone(&shim);
        trials.push(trial(&format!("shim::{name}"), shim::can_build(), Box::new(move || case(Some(&shim)))));
        trials.push(trial(&format!("gpu::{name}"), has_gpu, Box::new(move || case(None))));
    }
    let fallback_test = Box::new(move || auto_finishes_on_the_cpu_if_the_gpu_fails(&shim));
    trials.push(trial("shim::auto_finishes_on_the_cpu_if_the_gpu_fails", shim::can_build(), fallback_test));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn messages(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// `rankwire` with the words of `line`, on the shim if there is one.
fn create_command(dir: &Dir, shim: Option<&Shim>, line: &str) -> Command {
    let mut command = dir.rankwire(line);
    command.env("RANKWIRE_CACHE_DIR", dir.path("cache"));
    shim.map(|shim| shim.apply(&mut command));
    command
}

fn gives_the_cpus_files(shim: Option<&Shim>) {
    let (dir, genome) = Dir::with_host();
    let run = |line: &str| create_command(&dir, shim, line).output().unwrap();
    let info: Value = serde_json::from_str(&stdout(run("info --json"))).unwrap();
    assert_eq!(info["gpus"]["available"], true, "{info}");

    let built = run("bloom build host.fa -o gpu.rwb --device gpu -n 2");
    assert!(messages(&built).contains("(gpu)"), "{}", messages(&built));
    assert!(dir.read("gpu.rwb") == dir.read("host.rwb"));

    // Each process has a GPU of its own, if there are two.
    let rankwire = env!("CARGO_BIN_EXE_rankwire");
    std::os::unix::fs::symlink(rankwire, dir.path("rankwire")).unwrap();
    stdout(run("run -n 2 -- ./rankwire bloom build host.fa -o launched.rwb --device gpu"));
    assert!(dir.read("launched.rwb") == dir.read("host.rwb"));

    // Enough for several batches to be in flight on each rank.
    let sample = Sample::new(&genome, 6000);
    dir.write("reads.fq", &sample.all);
    for (asked, ran) in [("gpu", "gpu"), ("cpu", "cpu"), ("auto", "cpu")] {
        let line = format!("bloom screen host.rwb reads.fq --hits {asked}.tsv --summary summary -n 2 --device {asked}");
        assert!(stdout(run(&line)) == sample.host, "on {asked}");
        assert_eq!(dir.json("summary")["device"], ran);
    }
    assert!(dir.read("gpu.tsv") == dir.read("cpu.tsv"));
    stdout(run("run -n 2 -- ./rankwire bloom screen host.rwb reads.fq -o launched.fq --device gpu"));
    assert!(dir.text("launched.fq") == sample.host);

    if shim.is_some() {
        let too_large = run("bloom build host.fa -o large.rwb --device gpu --size 300MiB");
        assert!(messages(&too_large).contains("GPU 0 is out of memory"), "{}", messages(&too_large));
        assert!(too_large.status.code() == Some(1) && !dir.path("large.rwb").exists());
    }
}

fn filters_stream_through_files_and_pipes(shim: Option<&Shim>) {
    let (dir, genome) = (Dir::in_memory(), dna(2, 1_200_000));
    let run = |line: &str, input: &[u8]| feed(create_command(&dir, shim, line).spawn().unwrap(), input);
    let (reference, sample) = (fasta("host", &genome, 60), Sample::new(&genome, 8000));
    dir.write("host.fa", &reference);
    dir.write("reads.fq", &sample.all);
    let on_cpu = messages(&run("bloom build host.fa -o cpu.rwb --device cpu -n 1", b""));
    let on_gpu = messages(&run("bloom build host.fa -o gpu.rwb --device gpu -n 5", b""));
    assert_eq!(on_gpu.split_once("): ").unwrap().1, on_cpu.split_once("): ").unwrap().1, "{on_gpu}");
    let filter = dir.read("cpu.rwb");
    assert!(dir.read("gpu.rwb") == filter);
    assert!(run("bloom build - -o - --device gpu -n 2", reference.as_bytes()).stdout == filter);

    stdout(run("bloom screen gpu.rwb reads.fq -d -o gpu.fq --device gpu -n 5", b""));
    assert!(dir.text("gpu.fq") == sample.other);
    stdout(run("bloom screen - reads.fq -o gpu.fq.gz --device gpu -n 3", &filter));
    dir.ok("screen cpu.rwb reads.fq -o cpu.fq.gz --device cpu -n 1");
    assert!(dir.read("gpu.fq.gz") == dir.read("cpu.fq.gz"));
}

fn bad_filters_get_the_cpus_errors(shim: Option<&Shim>) {
    let dir = Dir::with_host().0;
    let mut damaged = dir.read("host.rwb");
    damaged[1000] ^= 1;
    dir.write("damaged.rwb", damaged);
    KmerFilter::new(Params::default(), 1000).unwrap().save(dir.path("empty.rwb")).unwrap();
    for (line, expected) in [
        ("screen damaged.rwb host.fa -o output", "its checksum is wrong"),
        ("screen empty.rwb host.fa -o output", "is empty"),
        ("build host.fa -o output --size 4KiB", "is too full"),
        ("build host.fa -o output -k 6 --size 1MiB", "holds most of all possible 6-mers"),
    ] {
        let [on_cpu, on_gpu] = ["cpu", "gpu"]
            .map(|device| create_command(&dir, shim, &format!("bloom {line} --device {device}")).output().unwrap());
        assert!(messages(&on_gpu).contains(expected), "`{line}`: {}", messages(&on_gpu));
        assert_eq!((messages(&on_gpu), on_gpu.status), (messages(&on_cpu), on_cpu.status));
        assert!(!dir.path("output").exists());
    }
}

/// Writes `text` and then a hole of 100 GB, so that a job takes it for a large input and fails soon after `text`.
fn write_sparse_input(dir: &Dir, name: &str, text: &str) {
    dir.write(name, text);
    File::options().write(true).open(dir.path(name)).unwrap().set_len(100_000_000_000).unwrap();
}

fn auto_uses_a_gpu_only_for_large_inputs(shim: Option<&Shim>) {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 8000);
    write_sparse_input(&dir, "large.fq", &(sample.all + "@last\n"));
    // Kernels in the cache show that CUDA was started.
    let run = |line: &str| {
        let _ = std::fs::remove_dir_all(dir.path("cache"));
        let mut command = create_command(&dir, shim, &format!("bloom {line} -n 2"));
        let output = command.env("RANKWIRE_CACHE_DIR", dir.path("cache")).stdin(Stdio::null()).output().unwrap();
        (messages(&output), dir.path("cache").exists())
    };
    for line in ["build host.fa -o small.rwb", "screen host.rwb host.fa -o small.fa"] {
        let (message, has_started_cuda) = run(line);
        assert!(message.contains("(cpu, ") && !has_started_cuda, "`{line}`: {message}");
    }
    // The shim has no room for the larger filter, so the CPU takes over and reaches the same error.
    dir.ok("build host.fa -o large.rwb --size 260MiB");
    for line in [
        "build large.fq -o output --size 1MiB",
        "build large.fq -o output --size 260MiB",
        "screen host.rwb large.fq -o output",
        "screen large.rwb large.fq -o output",
    ] {
        let (message, has_started_cuda) = run(line);
        assert!(message.starts_with("rankwire: large.fq, record 8001 (`last`)"), "`{line}`: {message}");
        assert!(has_started_cuda, "`{line}`");
    }
}

/// Appends a skippable zstd frame of 700 MB, as a hole, so that a job takes the file for a large input.
fn pad_zstd_file(dir: &Dir, name: &str) {
    const PADDING_BYTES: u32 = 700_000_000;
    let bytes = [dir.read(name), [0x184d_2a50, PADDING_BYTES].map(u32::to_le_bytes).concat()].concat();
    dir.write(name, &bytes);
    let file = File::options().write(true).open(dir.path(name)).unwrap();
    file.set_len(bytes.len() as u64 + u64::from(PADDING_BYTES)).unwrap();
}

fn auto_finishes_on_the_cpu_if_the_gpu_fails(shim: &Shim) {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 8000);
    dir.write("reads.fq", &sample.all);
    dir.ok("screen host.rwb host.fa -o host.fa.zst");
    dir.ok("screen host.rwb reads.fq -o host.fq.zst");
    dir.ok("screen host.rwb reads.fq -d -o other.fq.zst");
    dir.write("reads.fq.zst", [dir.read("host.fq.zst"), dir.read("other.fq.zst")].concat());
    for name in ["host.fa.zst", "reads.fq.zst"] {
        pad_zstd_file(&dir, name);
    }
    // Each job fails once at its start, and once further on.
    for (line, allocation_counts, expected) in [
        ("build host.fa.zst", [1, 4], dir.read("host.rwb")),
        ("screen host.rwb reads.fq.zst", [1, 16], sample.host.into_bytes()),
    ] {
        for allocation_count in allocation_counts {
            let run = |device: &str| {
                let mut command =
                    create_command(&dir, Some(shim), &format!("bloom {line} -o output -n 1 --device {device}"));
                command.env("RANKWIRE_CACHE_DIR", dir.path(device));
                command.env("SHIM_POOL_ALLOCATIONS", allocation_count.to_string()).output().unwrap()
            };
            assert!(messages(&run("gpu")).contains("is out of memory"), "`{line}` with {allocation_count} allocations");
            stdout(run("auto"));
            assert!(dir.read("output") == expected, "`{line}` with {allocation_count} allocations");
            std::fs::remove_file(dir.path("output")).unwrap();
        }
        // Kernels in the cache show that `auto` had chosen the GPU.
        std::fs::remove_dir_all(dir.path("auto")).unwrap();
    }
}

fn a_missing_gpu_is_an_error_only_if_demanded() {
    let (dir, why) = (Dir::with_host().0, rankwire_gpu::gpus().unwrap_err().to_string());
    dir.fails("build host.fa -o gpu.rwb --device gpu", &[&why]);
    dir.fails("screen host.rwb host.fa -o kept.fa --device gpu", &[&why]);
    dir.fails("screen host.rwb host.fa --device tpu", &["auto, cpu or gpu"]);
    dir.ok("screen host.rwb host.fa --device auto --summary summary");
    assert_eq!(dir.json("summary")["device"], "cpu");
    write_sparse_input(&dir, "large.fa", ">last\n");
    dir.fails("build large.fa -o auto.rwb --size 1MiB -n 2", &["large.fa, record 1"]);
    dir.fails("screen host.rwb large.fa -n 2", &["large.fa, record 1"]);
    assert!(stdout(dir.rankwire("info").output().unwrap()).contains(&format!("missing: {why}")));
}
