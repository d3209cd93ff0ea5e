//! The shell commands of docs/bloom.md, read from the page.

use std::env;
use std::io::read_to_string;
use std::path::Path;
use std::process::Command;

use flate2::read::MultiGzDecoder;

use crate::support::{Dir, Sample, dna, fasta, gzip, stdout};

const PAGE: &str = include_str!("../../../../docs/bloom.md");

#[test]
fn the_commands_on_the_page_do_what_it_says() {
    let (dir, genome) = (Dir::new(), dna(1, 20_000));
    let sample = Sample::new(&genome, 300);
    dir.write("host.fa.gz", gzip(fasta("host", &genome, 70)));
    dir.write("reads_1.fq.gz", gzip(&sample.all));
    dir.write("reads_2.fq.gz", gzip(&sample.all));
    dir.write("phix.fa", fasta("phix", &dna(2, 5000), 70));
    dir.write("ecoli.fa", fasta("ecoli", &dna(3, 50_000), 70));

    let script: String = PAGE.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
    let programs = Path::new(env!("CARGO_BIN_EXE_rankwire")).parent().unwrap();
    let path = format!("{}:{}", programs.display(), env::var("PATH").unwrap());
    let shell = Command::new("sh").args(["-exc", &script]).env("PATH", path).current_dir(dir.path("")).output();
    assert!(stdout(shell.unwrap()).contains("error rate"));

    for clean in ["clean_1.fq.gz", "clean_2.fq.gz"] {
        assert!(read_to_string(MultiGzDecoder::new(&dir.read(clean)[..])).unwrap() == sample.other);
    }
    for reference in ["phix.fa", "ecoli.fa"] {
        assert!(dir.ok(&format!("screen contaminants.rwb {reference}")) == dir.text(reference));
    }
    assert!(dir.read("spread.rwb") == dir.read("host.rwb"));
}
