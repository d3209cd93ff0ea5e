//! `rankwire bloom` on public genomes, reads and format specimens, in the directory that `RANKWIRE_TEST_DATA` names.

#[allow(dead_code, reason = "shared with the tests that make their own input")]
#[path = "bloom/support.rs"]
mod support;

use std::path::Path;

use libtest_mimic::{Arguments, Trial};
use rankwire_bloom::SimdLevel;

use support::{BGZF_END, Dir, compress};

macro_rules! named {
    ($($test:ident),+ $(,)?) => { [$((stringify!($test), $test as fn(&Dir))),+] };
}

fn main() {
    let data = std::env::var_os("RANKWIRE_TEST_DATA").map(|data| std::path::absolute(data).unwrap());
    let tests = named![
        real_reads_match_their_genome_and_no_other,
        real_pairs_stay_together_and_a_short_mate_file_is_refused,
        real_files_have_their_known_sizes,
        a_protein_reference_needs_the_protein_alphabet,
        valid_fastq_specimens_are_written_as_they_came,
        broken_fastq_specimens_are_errors_that_name_the_record,
        fasta_specimens_have_their_records_and_letters,
        compressed_specimens_read_as_the_plain_ones,
        real_reads_as_bgzf_with_no_end_of_file_block_give_the_plain_records,
        zero_padded_gzip_is_read,
        real_plus_lines_may_lack_the_mate_suffix,
        a_short_quality_line_is_an_error_that_names_its_record,
        real_interleaved_reads_need_their_flag,
    ];
    let trials = tests.map(|(name, test)| {
        let (is_ignored, data) = (data.is_none(), data.clone());
        let trial = Trial::test(name, move || {
            let (dir, _) = Dir::with_host();
            std::os::unix::fs::symlink(data.ok_or("needs RANKWIRE_TEST_DATA")?, dir.path("data"))?;
            test(&dir);
            Ok(())
        });
        trial.with_ignored_flag(is_ignored)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}

const READS: &str = "data/reads/sars-cov-2_100_1.fastq.gz";
const MATES: &str = "data/reads/sars-cov-2_100_2.fastq.gz";

/// The specimens of one kind whose names `wanted` accepts.
fn specimens(dir: &Dir, kind: &str, wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let entries = dir.path(&format!("data/specimens/{kind}")).read_dir().unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).filter(|name| wanted(name));
    let paths: Vec<_> = names.map(|name| format!("data/specimens/{kind}/{name}")).collect();
    assert!(!paths.is_empty());
    paths
}

/// A file's text after a screening that drops nothing, and its records and letters.
fn pass_through(dir: &Dir, file: &str) -> (String, [usize; 2]) {
    let text = dir.ok(&format!("screen host.rwb {file} --deplete --summary summary"));
    (text, ["records_in", "bases_in"].map(|key| dir.json("summary")[key].as_u64().unwrap() as usize))
}

fn real_reads_match_their_genome_and_no_other(dir: &Dir) {
    let kept = [1, 2, 7].map(|ranks| {
        dir.ok(&format!("build data/genomes/sars_cov_2.fa -o virus -n {ranks}"));
        (dir.read("virus"), dir.ok(&format!("screen virus {READS} -n {ranks} --summary summary")))
    });
    assert!(kept[0] == kept[1] && kept[0] == kept[2]);
    assert!(kept[0].1.lines().count() >= 4 * 48, "{}", dir.text("summary"));
    assert_eq!(dir.json("summary")["simd"], SimdLevel::detect().to_string());
    dir.ok("build data/genomes/lambda.fa -o phage");
    assert_eq!(dir.ok(&format!("screen phage {READS}")), "");
}

fn real_pairs_stay_together_and_a_short_mate_file_is_refused(dir: &Dir) {
    dir.ok("build data/genomes/sars_cov_2.fa -o virus");
    dir.ok(&format!("screen virus {READS} {MATES} -o 1.fq -O 2.fq"));
    assert!(dir.ok("screen virus 1.fq 2.fq").lines().count() >= 8 * 48);
    let short = "data/reads/sars-cov-2_50_2.fastq.gz";
    dir.fails(&format!("screen virus {READS} {short} -o out"), &["record 26", short]);
    assert_eq!(pass_through(dir, "data/reads/tuberculosis_interleaved.fastq --interleaved").1, [2, 300]);
    assert_eq!(pass_through(dir, "data/reads/seqkit_reads_1.fq.gz data/reads/seqkit_reads_2.fq.gz").1[0], 5000);
}

fn real_files_have_their_known_sizes(dir: &Dir) {
    for (file, counts) in [
        ("genomes/ecoli_k12_U00096.2.fa.zst", [1, 4_639_675]),
        ("rna/mirbase_hairpin.fa.xz", [28_645, 2_949_871]),
        ("reads/seqkit_nanopore.fq.gz", [4000, 1_798_723]),
        ("reads/seqkit_Illimina1.8.fq.gz", [10_000, 1_500_000]),
        ("reads/PRJNA271013_head.fq --interleaved", [2000, 250_000]),
    ] {
        assert_eq!(pass_through(dir, &format!("data/{file}")).1, counts, "{file}");
    }
}

fn a_protein_reference_needs_the_protein_alphabet(dir: &Dir) {
    let proteins = "data/protein/arabidopsis_chloroplast.faa";
    dir.fails(&format!("build {proteins} -o filter"), &[proteins, "no usable k-mer"]);
    dir.ok(&format!("build {proteins} -o filter --alphabet protein"));
    assert_eq!(dir.ok(&format!("screen filter {proteins} --deplete")), "");
}

fn valid_fastq_specimens_are_written_as_they_came(dir: &Dir) {
    for file in specimens(dir, "fastq", |name| name.ends_with(".fastq") && !name.starts_with("error_")) {
        let (text, counts) = pass_through(dir, &file);
        assert_eq!(text, dir.text(&file), "{file}");
        // Each `original` has a twin with the same reads, four lines to a record.
        let twin = file.split_once("_original_").map(|(stem, _)| format!("{stem}_as_sanger.fastq"));
        let plain = dir.text(twin.as_ref().unwrap_or(&file));
        let lengths: Vec<_> = plain.lines().skip(1).step_by(4).map(str::len).collect();
        let is_tricky = Path::new(&file).ends_with("tricky.fastq");
        assert_eq!(counts, if is_tricky { [4, 144] } else { [lengths.len(), lengths.iter().sum()] }, "{file}");
    }
}

fn broken_fastq_specimens_are_errors_that_name_the_record(dir: &Dir) {
    for file in specimens(dir, "fastq", |name| name.starts_with("error_")) {
        let record = if file.contains("trunc") { "record 5 " } else { "record " };
        dir.fails(&format!("screen host.rwb {file} -o out"), &[&format!("{file}, {record}")]);
    }
}

fn fasta_specimens_have_their_records_and_letters(dir: &Dir) {
    for file in specimens(dir, "fasta", |_| true) {
        let (original, (text, counts)) = (dir.text(&file), pass_through(dir, &file));
        let (headers, rest): (Vec<_>, Vec<_>) = original.lines().partition(|line| line.starts_with('>'));
        let letters = rest.iter().filter(|line| !line.starts_with('#')).flat_map(|line| line.split_whitespace());
        assert_eq!(counts, [headers.len(), letters.map(str::len).sum()], "{file}");
        assert_eq!(text.trim_end(), original[original.find('>').unwrap()..].trim_end(), "{file}");
    }
}

fn compressed_specimens_read_as_the_plain_ones(dir: &Dir) {
    let compressed = |name: &str| name.matches('.').count() == 2;
    for file in [specimens(dir, "compressed", compressed), specimens(dir, "fastq", compressed)].concat() {
        assert_eq!(pass_through(dir, &file).0, dir.text(file.rsplit_once('.').unwrap().0), "{file}");
    }
}

/// The text of a file's first gzip member.
fn decompress_gzip(dir: &Dir, file: &str) -> String {
    std::io::read_to_string(flate2::read::GzDecoder::new(&dir.read(file)[..])).unwrap()
}

fn real_reads_as_bgzf_with_no_end_of_file_block_give_the_plain_records(dir: &Dir) {
    dir.ok("build data/genomes/sars_cov_2.fa data/genomes/human_chr20_head.fa.gz -o filter");
    let entries = dir.path("data/reads").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let files = entries.map(|name| format!("data/reads/{}", name.display())).filter(|file| file.ends_with("q.gz"));
    let mut kept_len = 0;
    for file in files {
        let text = std::io::read_to_string(flate2::read::MultiGzDecoder::new(&dir.read(&file)[..])).unwrap();
        dir.write("reads.fq", &text);
        dir.write("reads.fq.gz", compress("bgz", &text).strip_suffix(BGZF_END).unwrap());
        let [plain, bgzf] = ["reads.fq", "reads.fq.gz"]
            .map(|input| (dir.ok(&format!("screen filter {input} --hits hits")), dir.text("hits")));
        assert!(plain == bgzf, "{file}");
        assert_eq!(bgzf.1.lines().count() - 1, text.lines().count() / 4, "{file}");
        kept_len += bgzf.0.len();
    }
    assert!(kept_len > 0);
}

fn zero_padded_gzip_is_read(dir: &Dir) {
    let file = "data/screening/zero_padded.fq.gz";
    assert_eq!(pass_through(dir, file).0, decompress_gzip(dir, file));
}

fn real_plus_lines_may_lack_the_mate_suffix(dir: &Dir) {
    let file = "data/screening/plus_line_without_suffix.fq";
    let (text, [record_count, _]) = pass_through(dir, file);
    assert_eq!((text, record_count), (dir.text(file), 100));
}

fn a_short_quality_line_is_an_error_that_names_its_record(dir: &Dir) {
    dir.fails("screen host.rwb data/screening/short_quality_absorbs_record.fq -o out", &["record 1 (`r1`)", "quality"]);
}

fn real_interleaved_reads_need_their_flag(dir: &Dir) {
    for name in ["screening/interleaved.fq", "reads/tuberculosis_interleaved.fastq", "reads/PRJNA271013_head.fq"] {
        let file = format!("data/{name}");
        dir.fails(&format!("screen host.rwb {file} -o out"), &[&file, "--interleaved"]);
        assert!(pass_through(dir, &format!("{file} --interleaved")).0 == dir.text(&file));
    }
}
