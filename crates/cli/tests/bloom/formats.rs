//! Compressed and untidy files.

use std::io::Read;

use crate::support::{BGZF_END, Dir, Sample, compress, fastq, stdout};

const EXTENSIONS: [&str; 5] = ["gz", "bgz", "zst", "xz", "bz2"];

fn decompress(extension: &str, bytes: &[u8]) -> String {
    assert!(!bytes.is_empty(), "an empty .{extension} file is not valid");
    let decoder: Box<dyn Read> = match extension {
        "gz" | "bgz" => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
        "zst" => Box::new(zstd::Decoder::new(bytes).unwrap()),
        "xz" => Box::new(liblzma::read::XzDecoder::new_multi_decoder(bytes)),
        _ => Box::new(bzip2::read::MultiBzDecoder::new(bytes)),
    };
    std::io::read_to_string(decoder).unwrap()
}

#[test]
fn joined_compressed_files_give_every_read_from_a_file_or_a_pipe() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 1500);
    for extension in EXTENSIONS {
        let (first, second) = sample.all.split_at(300_001);
        let joined = [first, "", second].map(|text| compress(extension, text)).concat();
        dir.write("reads", &joined);
        assert!(dir.ok("screen host.rwb reads") == sample.host, "{extension}");
        assert!(stdout(dir.piped("screen host.rwb -", &joined)) == sample.host, "{extension}");
    }
}

#[test]
fn bgzf_needs_no_end_of_file_block_but_its_blocks_must_be_whole() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 600);
    let compress_blocks = |text| compress("bgz", text).strip_suffix(BGZF_END).unwrap().to_vec();
    let blocks = compress_blocks(&sample.all);
    dir.write("reads.fq.gz", &blocks);
    assert!(dir.ok("screen host.rwb reads.fq.gz") == sample.host);
    assert!(stdout(dir.piped("screen host.rwb -", &blocks.repeat(2))) == sample.host.repeat(2));
    // The text before each cut ends with a whole record, so only the decoder can notice.
    let last_block = compress_blocks("@last\nACGT\n+\nIIII\n");
    for len in [1, 2, 12, 18, 22, last_block.len() - 8, last_block.len() - 1] {
        dir.write("cut.fq.gz", [&blocks, &last_block[..len]].concat());
        dir.fails("screen host.rwb cut.fq.gz -o out", &["cut.fq.gz", "cut short"]);
    }
}

#[test]
fn zero_padding_after_a_member_is_skipped_and_other_bytes_are_errors() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 20);
    for extension in EXTENSIONS {
        let member = compress(extension, &sample.all);
        for zero_count in [1, 512, 300_001] {
            let padded = [member.clone(), vec![0; zero_count]].concat();
            dir.write("reads", &padded);
            assert_eq!(dir.ok("screen host.rwb reads"), sample.host, "{extension}");
            assert_eq!(stdout(dir.piped("screen host.rwb -", &padded.repeat(2))), sample.host.repeat(2), "{extension}");
        }
        for damaged in [[&member[..], b"\0\0\0\0x"], [&member, b"@x\n"], [&member[..member.len() / 2], &[0; 4096]]] {
            dir.write("reads", damaged.concat());
            dir.fails("screen host.rwb reads -o out", &["reads", "damaged"]);
        }
    }
}

#[test]
fn zstd_skippable_frames_are_skipped() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 10);
    dir.write("reads", [&b"\x50\x2a\x4d\x18\x04\0\0\0size"[..], &compress("zst", &sample.all)].concat().repeat(2));
    assert_eq!(dir.ok("screen host.rwb reads"), sample.host.repeat(2));
}

#[test]
fn an_output_name_that_promises_another_format_is_refused() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 3000);
    dir.write("reads.fq", &sample.all);
    dir.write("mates.fq", &sample.all);
    for (arguments, expected) in [
        ("host.fa -o out.fastq.gz", "is FASTA"),
        ("reads.fq -n 4 -o out.FA", "is FASTQ"),
        ("reads.fq mates.fq -O out.fasta.zst", "is FASTQ"),
        ("reads.fq -o out.bam", ".bam"),
        ("reads.fq -o out.sam.gz", ".sam"),
        ("reads.fq -o out.fq.zip", ".zip"),
        ("reads.fq -o out.tar.gz", ".tar"),
        ("reads.fq -o out.fq.gz.zst", ".gz"),
        ("reads.fq --hits hits.csv", ".tsv"),
        ("reads.fq --hits hits.fq", ".tsv"),
        ("reads.fq --summary summary.tsv", ".json"),
    ] {
        dir.fails(&format!("screen host.rwb {arguments}"), &["would be misnamed", expected]);
    }
    for line in ["build host.fa -o out.bam", "merge host.rwb host.rwb -o out.json", "build host.fa -o out.rwb.gz"] {
        dir.fails(line, &["would be misnamed", ".rwb"]);
    }
    let piped = dir.piped("screen host.rwb - -o out.fq", &dir.read("host.fa"));
    assert!(String::from_utf8_lossy(&piped.stderr).contains("is FASTA") && !dir.path("out.fq").exists());
    for name in ["out.FASTQ", "out.txt", "out.fa.fq", "out.bam.unmapped"] {
        dir.ok(&format!("screen host.rwb reads.fq -o {name}"));
        assert!(dir.text(name) == sample.host, "{name}");
    }
}

#[test]
fn a_plus_line_may_lack_the_mate_suffix() {
    let (dir, genome) = Dir::with_host();
    let reads = fastq("x/1", &genome[..100]).replace("\n+\n", "\n+x\n").repeat(5000);
    dir.write("reads.fq", &reads);
    for rank_count in [1, 4] {
        assert!(dir.ok(&format!("screen host.rwb reads.fq -n {rank_count}")) == reads);
    }
}

#[test]
fn a_short_quality_line_does_not_absorb_the_next_record() {
    let (dir, genome) = Dir::with_host();
    let (reads, next) = (Sample::new(&genome, 2000).all, fastq("next", &genome[..40]));
    let scores = "I".repeat(100 - next.lines().map(str::len).sum::<usize>());
    dir.write("reads.fq", format!("{reads}@short\n{}\n+\n{scores}\n{next}{reads}", &genome[..100]));
    for command in ["screen host.rwb", "build"] {
        for rank_count in [1, 4] {
            let line = format!("{command} reads.fq -o out -n {rank_count}");
            dir.fails(&line, &["reads.fq, record 2001 (`short`)", "quality string is not as long"]);
        }
    }
}

#[test]
fn zstd_with_a_long_window_is_read() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 10);
    let mut frame = compress("zst", &sample.all);
    // The frame's window descriptor, as `zstd --long=28` writes it.
    frame[5] = (28 - 10) << 3;
    dir.write("reads", frame);
    assert_eq!(dir.ok("screen host.rwb reads"), sample.host);
}

#[test]
fn output_is_compressed_by_its_extension() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 2000);
    dir.write("reads.fq", &sample.all);
    for extension in EXTENSIONS {
        dir.ok(&format!("screen host.rwb reads.fq --deplete -o out.{extension}"));
        assert!(decompress(extension, &dir.read(&format!("out.{extension}"))) == sample.other, "{extension}");
    }
    let bgzf = dir.read("out.bgz");
    let mut blocks = &bgzf[..];
    while blocks != BGZF_END {
        assert_eq!(blocks[..16], BGZF_END[..16]);
        blocks = &blocks[usize::from(u16::from_le_bytes([blocks[16], blocks[17]])) + 1..];
    }
}

#[test]
fn compressed_files_that_are_cut_short_or_altered_are_errors() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 50);
    for extension in EXTENSIONS {
        let whole = compress(extension, &sample.all);
        let mut altered = whole.clone();
        // For gzip this is the checksum.
        altered[whole.len() - if extension == "bgz" { 36 } else { 8 }] ^= 1;
        for damaged in [&whole[..8], &whole[..whole.len() / 2], &whole[..whole.len() - 1], &altered] {
            dir.write("damaged", damaged);
            dir.fails("screen host.rwb damaged -o out", &["damaged"]);
            dir.fails("build damaged -o out", &["damaged"]);
        }
    }
}

#[test]
fn an_empty_file_gives_valid_empty_output_and_a_zero_summary() {
    let (dir, _) = Dir::with_host();
    dir.write("empty", "");
    dir.write("mates", "");
    assert_eq!(dir.ok("screen host.rwb empty mates --deplete"), "");
    for extension in EXTENSIONS {
        dir.write("empty", compress(extension, ""));
        dir.ok(&format!("screen host.rwb empty -o out.{extension} --summary summary"));
        assert_eq!(decompress(extension, &dir.read(&format!("out.{extension}"))), "");
        for key in ["records_in", "records_out", "bases_in", "bases_out", "kmers", "kmer_hits"] {
            assert_eq!(dir.json("summary")[key], 0);
        }
    }
}

#[test]
fn crlf_and_a_missing_final_newline_change_no_result() {
    let (dir, genome) = Dir::with_host();
    let sample = Sample::new(&genome, 10);
    dir.write("reads.fq", &sample.all);
    dir.ok("screen host.rwb reads.fq --hits clean");
    for (text, expected) in [
        (sample.all.replace('\n', "\r\n"), sample.host.replace('\n', "\r\n")),
        (sample.all.trim_end().to_owned(), sample.host.clone()),
    ] {
        dir.write("reads.fq", text);
        assert_eq!(dir.ok("screen host.rwb reads.fq --hits hits"), expected);
        assert_eq!(dir.text("hits"), dir.text("clean"));
    }
}

#[test]
fn reads_after_one_of_length_zero_are_still_read() {
    let (dir, genome) = Dir::with_host();
    let (host, empty) = (fastq("host", &genome[..70]), fastq("empty", ""));
    dir.write("reads.fq", format!("{host}{empty}{host}"));
    assert_eq!(dir.ok("screen host.rwb reads.fq"), host.repeat(2));
    assert_eq!(dir.ok("screen host.rwb reads.fq --deplete"), empty);
}
