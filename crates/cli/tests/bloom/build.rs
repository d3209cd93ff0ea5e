//! `build`, `merge` and `info`.

use serde_json::Value;

use crate::support::{Dir, dna, fasta, fastq, gzip, letters, stdout};

const AMINO_ACIDS: &[u8] = b"ACDEFGHIKLMNPQRSTVWY";

fn info(dir: &Dir, filter: &str) -> Value {
    serde_json::from_str(&dir.ok(&format!("info {filter} --json"))).unwrap()
}

#[test]
fn one_genome_gives_one_filter_however_it_is_stored_and_on_any_number_of_ranks() {
    let (dir, genome) = (Dir::new(), dna(2, 1_300_000));
    dir.write("ref", fasta("chr", &genome, 60));
    dir.ok("build ref -o expected -n 1");
    let wrapped = fasta("chr", &genome, 81);
    for (ranks, text) in [
        (2, fasta("chr", &genome, genome.len()).into_bytes()),
        (7, fasta("chr", &genome, 7).into_bytes()),
        (3, wrapped.replace('\n', "\r\n").trim_end().into()),
        (2, fasta("chr", &genome.replace('T', "U").to_lowercase(), 80).into_bytes()),
        (2, fastq("chr", &genome).into_bytes()),
        (2, gzip(&wrapped)),
    ] {
        dir.write("ref", text);
        dir.ok(&format!("build ref -o filter -n {ranks}"));
        assert!(dir.read("filter") == dir.read("expected"));
    }
    for text in [gzip(&wrapped), wrapped.into_bytes()] {
        stdout(dir.piped("build - -o filter", &text));
        assert!(dir.read("filter") == dir.read("expected"));
    }
}

#[test]
fn every_alphabet_finds_all_kmers_of_a_record_that_spans_batches() {
    let dir = Dir::new();
    for (options, alphabet, kmers) in [
        ("--alphabet dna-forward -k 25 -s 22 -m 15 -H 8", &b"ACGT"[..], 700_000 - 24),
        ("--alphabet protein", AMINO_ACIDS, 700_000 - 11),
        ("--alphabet triplet", b"ACGT", 700_000 / 3 - 9),
        ("--alphabet custom:01234567 -k 20", b"01234567", 700_000 - 19),
    ] {
        dir.write("ref.fa", fasta("long", &letters(3, 700_000, alphabet), 61));
        dir.ok(&format!("build ref.fa -o filter {options}"));
        dir.write("reads.fq", fastq("long", &letters(3, 700_000, alphabet)));
        dir.ok("screen filter reads.fq -o /dev/null --summary summary");
        let summary = dir.json("summary");
        assert_eq!([&summary["kmers"], &summary["kmer_hits"]], [kmers, kmers], "{options}");
    }
}

#[test]
fn the_size_follows_the_error_rate() {
    let (dir, _) = Dir::with_host();
    let mut last_size = 0;
    for wanted in [1e-2, 1e-3, 1e-4] {
        dir.ok(&format!("build host.fa -o filter --error-rate {wanted}"));
        let info = info(&dir, "filter");
        let (size, rate) = (info["bytes"].as_u64().unwrap(), info["error_rate"].as_f64().unwrap());
        assert!(size > last_size && rate > wanted / 3.0 && rate < wanted * 3.0, "{info}");
        last_size = size;
    }
}

#[test]
fn info_gives_the_parameters_and_the_fill() {
    let (dir, _) = Dir::with_host();
    dir.ok("build host.fa -o filter -k 27 -s 25 -m 17 -H 8 --size 1MiB");
    let info = info(&dir, "filter");
    assert_eq!(["k", "s", "m", "hashes", "bytes"].map(|key| info[key].as_u64().unwrap()), [27, 25, 17, 8, 1 << 20]);
    assert!((0.01..0.03).contains(&info["fill"].as_f64().unwrap()), "{info}");
    let text = dir.ok("info filter");
    assert!(["dna", "1048576 bytes", "fill", "error rate"].iter().all(|word| text.contains(word)), "{text}");
}

#[test]
fn merged_filters_equal_one_built_from_all_references() {
    let dir = Dir::new();
    for (seed, name) in (4..).zip(["a", "b", "c"]) {
        dir.write(&format!("{name}.fa"), fasta(name, &dna(seed, 5000), 60));
        dir.ok(&format!("build {name}.fa -o {name} --kmers 15k"));
    }
    dir.ok("merge a b c -o merged");
    dir.ok("build a.fa b.fa c.fa -o whole --kmers 15k");
    assert!(dir.read("merged") == dir.read("whole"));
}

#[test]
fn filters_that_do_not_fit_together_are_refused_by_name() {
    let (dir, _) = Dir::with_host();
    dir.ok("build host.fa -o first --size 64KiB");
    for (options, parameter) in [
        ("--size 64KiB -k 29", "in k "),
        ("--size 64KiB -H 8", "hash count"),
        ("--size 64KiB --alphabet dna-forward", "alphabet"),
        ("--size 65KiB", "block count"),
    ] {
        dir.ok(&format!("build host.fa -o second {options}"));
        dir.fails("merge first second -o merged", &["first and second", parameter]);
    }
}

#[test]
fn a_reference_with_no_usable_kmer_is_refused() {
    let (dir, _) = Dir::with_host();
    for text in [fasta("p", &letters(5, 900, AMINO_ACIDS), 60), fasta("n", &"N".repeat(99), 60), String::new()] {
        dir.write("useless.fa", text);
        dir.fails("build useless.fa -o filter", &["useless.fa has no usable k-mer"]);
        dir.fails("build host.fa useless.fa -o filter", &["useless.fa has no usable k-mer"]);
    }
}

#[test]
fn a_reference_that_loses_many_kmers_gets_a_warning() {
    let dir = Dir::new();
    let build = |gap: usize| {
        let pieces: Vec<_> = (0..20).map(|seed| dna(seed, gap)).collect();
        let output = dir.piped("build - -o filter --quiet", fasta("aligned", &pieces.join("-"), 60).as_bytes());
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(build(50).contains("warning: 60% of the k-mers were skipped"), "{}", build(50));
    assert_eq!(build(1000), "");
}

#[test]
fn a_filter_that_would_match_anything_is_refused() {
    let (dir, _) = Dir::with_host();
    dir.fails("build host.fa -o filter --size 2KiB", &["too full"]);
    dir.fails("build host.fa -o filter -k 5", &["larger k"]);
    let parts: Vec<_> = (0..8).map(|part| format!("part{part}")).collect();
    for (seed, part) in (10..).zip(&parts) {
        stdout(dir.piped(&format!("build - -o {part} --kmers 5000"), fasta(part, &dna(seed, 5000), 60).as_bytes()));
    }
    dir.fails(&format!("merge {} -o merged", parts.join(" ")), &["too full"]);
}

#[test]
fn bad_options_are_refused() {
    let (dir, _) = Dir::with_host();
    for (options, word) in [
        ("-k 33", "k is 33"),
        ("-H 5", "hash count"),
        ("--error-rate 0.5", "error rate"),
        ("--error-rate NaN", "error rate"),
        ("--size 0", "block"),
        ("--size 9TB", "128 GiB"),
        ("--size lots", "--size"),
        ("--alphabet klingon", "klingon"),
        ("-n 0", "--ranks"),
        ("missing.fa", "missing.fa"),
        ("- -", "standard input"),
    ] {
        dir.fails(&format!("build host.fa -o filter {options}"), &[word]);
    }
    dir.fails("build host.fa -o missing/filter", &["missing/filter"]);
    dir.fails("build host.fa -o filter.gz", &["not compressed"]);
}
