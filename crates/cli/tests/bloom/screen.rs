//! What `screen` keeps and reports.

use rankwire_bloom::SimdLevel;

use crate::support::{Dir, Sample, dna, fasta, fastq, stdout};

#[test]
fn matching_or_other_reads_come_out_in_order_on_any_number_of_ranks() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 12_000);
    dir.write("reads.fq", &sample.all);
    for ranks in [1, 2, 7] {
        assert!(dir.ok(&format!("screen host.rwb reads.fq -n {ranks}")) == sample.host);
        dir.ok(&format!("screen host.rwb reads.fq -n {ranks} --deplete -o {ranks}.fq --hits {ranks}.tsv.gz"));
        assert!(dir.text(&format!("{ranks}.fq")) == sample.other);
        assert!(dir.read(&format!("{ranks}.tsv.gz")) == dir.read("1.tsv.gz"));
    }
}

#[test]
fn the_summary_and_the_table_count_every_read() {
    let (dir, genome) = Dir::with_host();
    let gapped = format!("{}N{}", &genome[..60], &genome[61..100]);
    dir.write("reads.fq", fastq("gap x", &gapped) + &fastq("other", &dna(9, 40)) + &fastq("short", "ACGT"));
    dir.ok("screen host.rwb reads.fq -n 3 --summary summary --hits hits");
    let summary = dir.json("summary");
    let counts = ["records_in", "records_out", "bases_in", "bases_out", "kmers", "kmer_hits", "ranks"];
    assert_eq!(counts.map(|key| summary[key].as_u64().unwrap()), [3, 1, 144, 100, 49, 39, 3]);
    assert_eq!(summary["parameters"]["k"], 31);
    assert_eq!(summary["simd"], SimdLevel::detect().to_string());
    assert!(summary["seconds"].as_f64().unwrap() > 0.0);
    let rows =
        "name mate length kmers hits matched kept\ngap 1 100 39 39 1 1\nother 1 40 10 0 0 0\nshort 1 4 0 0 0 0\n";
    assert_eq!(dir.text("hits"), rows.replace(' ', "\t"));
}

#[test]
fn names_stay_text_in_the_table_and_unchanged_in_the_reads() {
    let (dir, genome) = Dir::with_host();
    let names = ["=1+1", "+1", "-1", "@SUM(A1)", "\"open", "'own", "a=b", "caf\u{e9}"];
    let reads: String = names.iter().map(|name| fastq(&format!("{name}\t=2"), &genome[..80])).collect();
    dir.write("reads.fq", &reads);
    assert_eq!(dir.ok("screen host.rwb reads.fq --hits hits"), reads);
    let table = dir.text("hits");
    let written: Vec<_> = table.lines().skip(1).map(|row| row.split_once("\t1\t80\t").unwrap().0).collect();
    assert_eq!(written, ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "'\"open", "''own", "a=b", "caf\u{e9}"]);
}

#[test]
fn thresholds_are_absolute_relative_or_both() {
    let (dir, genome) = Dir::with_host();
    // The N keeps k-mers from crossing the join, so each read has exactly 100 of them.
    let read = |hits: usize| fastq(&hits.to_string(), &format!("{}N{}", &genome[..30 + hits], dna(8, 130 - hits)));
    dir.write("reads.fq", [0, 2, 7, 50, 100].map(read).concat());
    for (options, kept) in [
        ("", &[50, 100][..]),
        ("--min-hits 2", &[2, 7, 50, 100]),
        ("--min-hits 3", &[7, 50, 100]),
        ("--min-fraction 0.07", &[7, 50, 100]),
        ("--min-fraction 1", &[100]),
        ("-a 60 -r 0.5", &[100]),
        ("-a 3 -r 0.5 --deplete", &[0, 2, 7]),
    ] {
        let expected: String = kept.iter().copied().map(read).collect();
        assert_eq!(dir.ok(&format!("screen host.rwb reads.fq {options}")), expected, "{options}");
    }
    dir.fails("screen host.rwb reads.fq --min-fraction 50", &["from 0 to 1"]);
    dir.fails("screen host.rwb reads.fq --min-hits 0", &["1 or more"]);
}

#[test]
fn u_and_lower_case_hit_as_t_does_and_n_matches_nothing() {
    let (dir, genome) = (Dir::new(), dna(1, 500));
    dir.write("ref.fa", fasta("gapped", &format!("{genome}{}", "N".repeat(200)), 60));
    dir.ok("build ref.fa -o filter");
    let forms = [genome.clone(), genome.to_lowercase(), genome.replace('T', "U"), "N".repeat(500)];
    dir.write("reads.fq", forms.map(|bases| fastq("r", &bases)).concat());
    dir.ok("screen filter reads.fq --hits hits -a 1");
    let (found, skipped) = ("r\t1\t500\t470\t470\t1\t1", "r\t1\t500\t0\t0\t0\t0");
    assert_eq!(dir.text("hits").lines().skip(1).collect::<Vec<_>>(), [found, found, found, skipped]);
}

#[test]
fn a_pair_stays_together_when_only_one_mate_matches() {
    let (dir, genome) = Dir::with_host();
    let mate = |pair: usize, mate: usize| {
        let bases = if pair >> mate & 1 == 1 { genome[pair..][..100 + 50 * mate].to_owned() } else { dna(77, 90) };
        fastq(&format!("pair{pair}/{}", mate + 1), &bases)
    };
    let select = |mates: &[usize], wanted: fn(&usize) -> bool| -> String {
        (0..4000).filter(wanted).flat_map(|pair| mates.iter().map(move |&which| mate(pair, which))).collect()
    };
    dir.write("1.fq", select(&[0], |_| true));
    dir.write("2.fq", select(&[1], |_| true));
    dir.write("both.fq", select(&[0, 1], |_| true));
    for input in ["1.fq 2.fq", "both.fq --interleaved"] {
        assert!(dir.ok(&format!("screen host.rwb {input}")) == select(&[0, 1], |pair| pair % 4 != 0));
        dir.ok(&format!("screen host.rwb {input} --deplete -o out1 -O out2 --summary summary"));
        assert!(dir.text("out1") == select(&[0], |pair| pair % 4 == 0));
        assert!(dir.text("out2") == select(&[1], |pair| pair % 4 == 0));
        assert_eq!(dir.json("summary")["records_out"], 2000);
    }
    dir.fails("screen host.rwb 1.fq -O out3", &["paired"]);
}

#[test]
fn interleaved_pairs_without_their_flag_are_refused_before_any_output() {
    let (dir, genome) = Dir::with_host();
    for suffixes in [["/1", "/2"], ["/1_ACGT", "/2_ACGT"], [".1", ".2"], [" 1:N:0:7", " 2:N:0:7"], ["", ""]] {
        let format_read = |index: usize, mate: usize| {
            let bases = if mate == 0 { &genome[..100] } else { "ACGT" };
            fastq(&format!("pair{index}{}", suffixes[mate]), bases)
        };
        let first_reads: String = (0..3000).map(|index| format_read(index, 0)).collect();
        let pairs: String = (0..6000).map(|index| format_read(index / 2, index % 2)).collect();
        dir.write("pairs.fq", &pairs);
        for input in ["pairs.fq -n 1", "pairs.fq -n 4", "-"] {
            let output = dir.piped(&format!("screen host.rwb {input}"), pairs.as_bytes());
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success() && message.contains("pass --interleaved"), "{suffixes:?}: {message}");
            assert!(output.stdout.is_empty());
        }
        assert!(stdout(dir.piped("screen host.rwb - --interleaved", pairs.as_bytes())) == pairs);
        assert!(dir.ok("screen host.rwb pairs.fq --ignore-mate-names") == first_reads);
    }
}

#[test]
fn single_reads_may_have_duplicate_or_numbered_names() {
    let (dir, genome) = Dir::with_host();
    for names in ["a a", "a a a a", "a a b c c d", "SRR1.1 SRR1.2 SRR1.3 SRR1.4", "a/1 a/1 b/1 b/1"] {
        let reads: String = names.split(' ').map(|name| fastq(name, &genome[..100])).collect();
        assert_eq!(stdout(dir.piped("screen host.rwb -", reads.as_bytes())), reads);
    }
}

#[test]
fn mates_with_a_umi_after_their_suffix_are_paired() {
    let (dir, genome) = Dir::with_host();
    let format_reads = |mate, bases| (0..3000).map(move |index| fastq(&format!("x{index}/{mate}_ACGT"), bases));
    let [reads, mates] =
        [(1, &genome[..100]), (2, "ACGT")].map(|(mate, bases)| format_reads(mate, bases).collect::<String>());
    dir.write("1.fq", &reads);
    dir.write("2.fq", &mates);
    for rank_count in [1, 4] {
        dir.ok(&format!("screen host.rwb 1.fq 2.fq -o out1 -O out2 -n {rank_count}"));
        assert!(dir.text("out1") == reads && dir.text("out2") == mates);
    }
}

#[test]
fn mates_of_unequal_number_or_out_of_step_are_named() {
    let (dir, genome) = Dir::with_host();
    let reads = |names: &str| names.split(' ').map(|name| fastq(name, &genome[..50])).collect::<String>();
    dir.write("all.fq", reads("a b c"));
    dir.write("short.fq", reads("a b"));
    dir.write("shuffled.fq", reads("a c b"));
    dir.fails("screen host.rwb all.fq short.fq -o 1 -O 2", &["all.fq, record 3 (`c`)", "short.fq"]);
    dir.fails("screen host.rwb short.fq all.fq -o 1 -O 2", &["all.fq, record 3 (`c`)", "short.fq"]);
    dir.fails("screen host.rwb all.fq shuffled.fq -o 1 -O 2", &["shuffled.fq, record 2 (`c`)", "out of step"]);
    dir.fails("screen host.rwb all.fq --interleaved -o 1", &["all.fq, record 2 (`b`)", "out of step"]);
    dir.fails("screen host.rwb all.fq ./all.fq -o 1 -O 2", &["the same file"]);
    assert_eq!(dir.ok("screen host.rwb all.fq shuffled.fq --ignore-mate-names"), reads("a a b c c b"));
}

#[test]
fn records_longer_than_a_batch_are_judged_whole_and_written_as_they_came() {
    let (dir, genome) = Dir::with_host();
    // The hits are all at the end, far from the header.
    let late = fasta("a late", &format!("{}N{genome}", dna(20, 1_200_000)), 80);
    let (short, never) = (fasta("a", &dna(21, 100), 80), fasta("a never", &dna(22, 900_000), 900_000));
    dir.write("reads.fa", [&short, &late, &never, &short].map(String::as_str).concat());
    assert!(dir.ok("screen host.rwb reads.fa -a 19970 -n 3 --hits hits") == late);
    assert!(dir.text("hits").lines().nth(2).unwrap().starts_with("a\t1\t1220001\t1219940\t"));
    assert!(dir.ok("screen host.rwb reads.fa -a 19970 --interleaved") == short.clone() + &late);
    dir.ok("screen host.rwb reads.fa -a 19970 --interleaved --deplete -o 1 -O 2");
    assert!(dir.text("1") == never && dir.text("2") == short);
}
