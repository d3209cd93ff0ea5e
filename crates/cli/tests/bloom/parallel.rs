//! Ranks parse plain files, and write files in memory, in parallel. A pipe into one rank gives the expected results.

use crate::support::{Dir, Sample, dna, fasta, fastq, stdout};

#[test]
fn parallel_runs_write_the_bytes_of_a_sequential_one() {
    let (dir, genome) = (Dir::in_memory(), dna(3, 2_000_000));
    let reference = fasta("first", &genome[..1_500_000], 60) + &fasta("second", &genome[1_500_000..], 80);
    dir.write("host.fa", &reference);
    stdout(dir.piped("build - -o expected.rwb -n 1", reference.as_bytes()));
    dir.ok("build host.fa -o host.rwb -n 6");
    assert!(dir.read("host.rwb") == dir.read("expected.rwb"));

    let sample = Sample::new(&genome, 10_000);
    let reads = [&sample.all[..], &fastq("long", &genome[..700_000]), &sample.all].concat();
    dir.write("reads.fq", &reads);
    let shorten = |record: &[&str]| fastq(&record[0][1..], &record[1][..40 + record[0].len()]);
    dir.write("mates.fq", reads.lines().collect::<Vec<_>>().chunks(4).map(shorten).collect::<String>());
    for (mates, extension) in [("", "fq"), ("", "fq.gz"), ("mates.fq", "fq.gz"), ("mates.fq", "fq")] {
        let format_line = |input: &str, stem: &str, rank_count: usize| {
            format!("screen host.rwb {input} {mates} -o {stem}.{extension} --hits {stem}.tsv -n {rank_count}")
        };
        stdout(dir.piped(&format_line("-", "expected", 1), reads.as_bytes()));
        dir.ok(&format_line("reads.fq", "actual", 6));
        for extension in [extension, "tsv"] {
            let [actual, expected] = ["actual", "expected"].map(|stem| dir.read(&format!("{stem}.{extension}")));
            assert!(actual == expected && actual.len() > 100_000, "{extension} with mates `{mates}`");
        }
    }
}

#[test]
fn the_first_of_several_errors_is_reported_with_its_record_and_line() {
    let (dir, genome) = Dir::with_host();
    let reads = Sample::new(&genome, 5000).all;
    dir.write("reads.fq", [&reads, "@first\nAC\n+\nIII\n", &reads, "@second\nA\0\n", &reads].concat());
    for line in ["screen host.rwb reads.fq -o output -n 6", "build reads.fq -o output -n 6"] {
        dir.fails(line, &["reads.fq, record 5001 (`first`), line 20004: the quality string is not as long"]);
    }
}
