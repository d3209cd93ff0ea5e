use std::io::{Cursor, Read};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rankwire_bloom::{Alphabet, Params};

use super::batch::BatchReader;
use super::mates::{are_mates, detect_interleaving};
use super::{Batch, BatchLayout, Pairing, record_name};

/// A record, put together again from its parts.
#[derive(Debug, Default, PartialEq)]
struct Record {
    text: String,
    letters: String,
    kmers: Vec<String>,
}

pub(super) fn params(alphabet: Alphabet) -> Params {
    Params::with_defaults(alphabet, Some(4), None, None, None).unwrap()
}

fn kmers(letters: &str, params: &Params) -> Vec<String> {
    params.pieces(0..letters.len(), 1).map(|kmer| letters[kmer].to_owned()).collect()
}

fn read_with(files: &[&[u8]], pairing: Pairing, params: Params, size: usize) -> Result<Vec<Record>, String> {
    let source = |(number, text): (usize, &&[u8])| {
        (format!("file{number}"), Box::new(Cursor::new(text.to_vec())) as Box<dyn Read + Send>)
    };
    let mut reader =
        BatchReader::new(files.iter().enumerate().map(source).collect(), BatchLayout { params, pairing, size });
    let (mut batch, mut records, mut unit) = (Batch::default(), Vec::new(), <[Record; 2]>::default());
    while reader.fill(&mut batch).map_err(|error| error.to_string())? {
        for (index, (part, span)) in batch.parts.iter().zip(&batch.spans).enumerate() {
            let (record, letters) = (&mut unit[part.mate], str::from_utf8(&batch.letters[span.clone()]).unwrap());
            record.text += str::from_utf8(batch.text(part)).unwrap();
            record.letters += &letters[letters.len() - part.letters..];
            record.kmers.extend(kmers(letters, &params));
            let ends_whole_unit = index < batch.whole && part.mate + 1 == pairing.mates();
            if ends_whole_unit || (batch.closes && index + 1 == batch.parts.len()) {
                records.extend(std::mem::take(&mut unit).into_iter().take(pairing.mates()));
            }
        }
    }
    assert_eq!(unit, <[Record; 2]>::default(), "the last unit was never closed");
    Ok(records)
}

/// Reads at several batch sizes, which must agree.
fn read(files: &[&str], pairing: Pairing) -> Result<Vec<Record>, String> {
    let files: Vec<_> = files.iter().map(|file| file.as_bytes()).collect();
    let outcome = read_with(&files, pairing, params(Alphabet::Dna), 1 << 16);
    for size in [1, 7, 20] {
        let small = read_with(&files, pairing, params(Alphabet::Dna), size);
        assert_eq!(small.as_ref().ok(), outcome.as_ref().ok(), "at batch size {size}");
    }
    outcome
}

fn letters(text: &str) -> Vec<String> {
    read(&[text], Pairing::Single).unwrap().into_iter().map(|record| record.letters).collect()
}

pub(super) fn wrap(text: &str, width: usize, newline: &str) -> String {
    let lines: Vec<_> = text.as_bytes().chunks(width).map(|line| str::from_utf8(line).unwrap()).collect();
    lines.join(newline) + newline
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(600) })]

    #[test]
    fn records_and_kmers_survive_any_wrapping_pairing_and_batch_size(
        pairs in vec([("[ACGTNacgu*-]{0,150}", "[@+>#I]{150}"), ("[ACGT]{0,40}", "[@+>#I]{150}")], 0..6),
        (fastq, crlf, triplets, layout) in (any::<bool>(), any::<bool>(), any::<bool>(), 0..3),
        width in 1..200usize,
        size in 1..400usize,
    ) {
        let params = params(if triplets { Alphabet::Triplet } else { Alphabet::Dna });
        let newline = if crlf { "\r\n" } else { "\n" };
        let (mut files, mut expected) = (vec![String::new(); if layout == 2 { 2 } else { 1 }], Vec::new());
        for (number, pair) in pairs.iter().enumerate() {
            for (mate, (letters, scores)) in pair.iter().enumerate() {
                let (title, lines) = (format!("r{number}/{} x{newline}", mate + 1), wrap(letters, width, newline));
                let text = match fastq {
                    true => format!("@{title}{lines}+{newline}{}", wrap(&scores[..letters.len()], width, newline)),
                    false => format!(">{title}{lines}"),
                };
                files[if layout == 2 { mate } else { 0 }] += &text;
                expected.push(Record { text, letters: letters.clone(), kmers: kmers(letters, &params) });
            }
        }
        let files: Vec<_> = files.iter().map(String::as_bytes).collect();
        let pairing = if layout == 0 { Pairing::Single } else { Pairing::Named };
        prop_assert_eq!(read_with(&files, pairing, params, size), Ok(expected));
    }

    #[test]
    fn any_text_is_read_or_refused_alike_at_every_batch_size(text in "(>|@|@a\nA\n\\+\nI\n@)(\n|\n|\r\n|\n\\+\n|\n[>@]|[AAAC #]){0,30}") {
        let outcome = read(&[&text], Pairing::Single);
        prop_assert!(outcome.err().is_none_or(|message| message.starts_with("file0, record ")));
    }
}

#[test]
fn untidy_files_read_as_clean_ones() {
    for text in [
        ">a\nACGTAC\n>b\nGG",
        "\u{feff}>a\r\nACG\r\nTAC\r\n\u{feff}>b\r\nGG\r\n",
        "\n# note\n>a\nACG \n\n; note\n TA C\t\n\n>b\nGG\n# note\n\n",
        "@a\nACGTAC\n+\nIIIIII\n@b\nGG\n+\nII",
        "\u{feff}@a 1\nACGTAC \n+a 1\nIIIIII \n\n@b\r\nGG\r\n+\r\nII\r\n\r\n",
    ] {
        assert_eq!(letters(text), ["ACGTAC", "GG"], "{text:?}");
    }
}

#[test]
fn a_name_is_the_first_word() {
    for header in [">caf\u{e9}\r\n", "> caf\u{e9} x", "@caf\u{e9}\tx", ">caf\u{e9}\u{a0}x y"] {
        assert_eq!(record_name(header.as_bytes()), "caf\u{e9}".as_bytes());
    }
}

#[test]
fn empty_reads_are_records() {
    assert_eq!(letters("@a\n\n+\n\n@b\nAC\n+\nII\n@c\n\n+\n"), ["", "AC", ""]);
    assert_eq!(letters(">a\n>b\nAC\n>c"), ["", "AC", ""]);
}

#[test]
fn broken_structure_names_the_record_the_line_and_the_cause() {
    let good = "@a\nAC\n+\nII\n";
    for (text, expected) in [
        (format!("{good}@b\nAC\n+\nI\n@cc\nAC\n+\nII\n"), "record 2 (`b`), line 9: the quality string is not as long"),
        (format!("{good}@b\nAC\n+\nIII\n"), "record 2 (`b`), line 8: the quality string is not as long"),
        (format!("{good}@b\nAC\n+\nI"), "record 2 (`b`), line 8: the file ends in the middle"),
        (format!("{good}@b"), "record 2 (`b`), line 5: the file ends in the middle"),
        (format!("{good}@b\nAC\n+c\nII\n"), "record 2 (`b`), line 7: the `+` line names another read, `c`"),
        (format!("{good}@b\nAC\n+\nI I\n"), "record 2 (`b`), line 8: the quality string holds the byte 0x20"),
        (format!("{good}@b\nAC\n@c\nAC\n+\nII\n"), "record 2 (`b`), line 7: `@` cannot be part of a sequence"),
        (format!("{good}>b\nAC\n"), "record 2, line 5: expected a header that starts with `@`"),
        (">a\nAC>b\nAC\n".to_owned(), "record 1 (`a`), line 2: `>` cannot be part of a sequence"),
        (">a\nAC\0\0\0".to_owned(), "record 1 (`a`), line 2: the sequence holds the byte 0x00"),
        (">a\n  1 acgt\n  5 acgt\n".to_owned(), "record 1 (`a`), line 2: the sequence holds the digit `1`"),
        (">a\rAC\r".to_owned(), "record 1, line 1: a line ends in a carriage return alone"),
        (">\0a\0\n\0".to_owned(), "record 1, line 1: this is UTF-16"),
        ("ACGT\n".to_owned(), "record 1, line 1: this is not FASTA or FASTQ"),
    ] {
        let message = read(&[&text], Pairing::Single).unwrap_err();
        assert!(message.starts_with(&format!("file0, {expected}")), "{text:?} gave {message}");
    }
}

#[test]
fn archives_are_named() {
    let tar = [b"reads.fq".as_slice(), &[0; 249], b"ustar\0"].concat();
    for (bytes, expected) in [(&tar[..], "a tar archive"), (b"\x1f\x8b\x08\0", "compressed twice")] {
        let message = read_with(&[bytes], Pairing::Single, Params::default(), 1 << 16).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_endless_header_is_refused() {
    let text = [b">".as_slice(), &vec![b'x'; 17 << 20]].concat();
    let message = read_with(&[&text], Pairing::Single, Params::default(), 8 << 20).unwrap_err();
    assert!(message.contains("longer than 16 MiB"), "{message}");
}

#[test]
fn a_read_without_its_mate_is_named() {
    let (one, two) = (">a\nAC\n", ">a\nAC\n>b\nAC\n");
    for (files, expected) in [
        (&[two, one][..], "file0, record 2 (`b`) has no mate: file1 ends after record 1"),
        (&[one, two], "file1, record 2 (`b`) has no mate: file0 ends after record 1"),
        (&["", one], "file1, record 1 (`a`) has no mate: file0 ends after record 0"),
        (&[one], "file0, record 1 (`a`) has no mate: file0 ends after record 1"),
        (&[two], "file0, record 2 (`b`) is not the mate of `a` in file0"),
        (&[one, "@a\nAC\n+\nII\n"], "file1, record 1 (`a`) is not in the format of its mate"),
    ] {
        let message = read(files, Pairing::Named).unwrap_err();
        assert!(message.starts_with(expected), "{files:?} gave {message}");
    }
    assert_eq!(read(&[two], Pairing::Unchecked).unwrap().len(), 2);
}

#[test]
fn mate_endings_are_not_confused_with_read_numbers() {
    for (first, second) in [("r", "r"), ("r/1", "r/2"), ("r/1", "r/3"), ("S.7.1", "S.7.2"), ("r_R1", "r_R2")] {
        assert!(are_mates(first.as_bytes(), second.as_bytes()), "{first} {second}");
    }
    for (first, second) in [("r1", "r2"), ("S.2", "S.3"), ("S.11", "S.12"), ("a/1", "b/2"), ("r", "")] {
        assert!(!are_mates(first.as_bytes(), second.as_bytes()), "{first} {second}");
    }
}

#[test]
fn a_tag_may_follow_the_mate_suffix() {
    for (first, second) in [
        ("x/1_ACGT", "x/2_ACGT"),
        ("x/1_ACGT", "x/2_TTGA"),
        ("x/1:ACGT+GGTA", "x/3:ACGT+GGTA"),
        ("x/1;size=3", "x/2;size=3"),
        ("x_R1:UMI_ACGT", "x_R2:UMI_ACGT"),
        ("S.7.1_ACGT_TTGA", "S.7.2_ACGT_TTGA"),
    ] {
        assert!(are_mates(first.as_bytes(), second.as_bytes()), "{first} {second}");
    }
    for (first, second) in [
        ("x/1_ACGT", "y/2_ACGT"),
        ("x/1_ACGT", "x/1_ACGA"),
        ("x/1_7", "x/2_8"),
        ("x/10", "x/20"),
        ("S.1_ACGT", "S.2_TTGA"),
        ("M:1:1101:5:6", "M:2:1101:5:6"),
        ("movie/1/ccs", "movie/2/ccs"),
    ] {
        assert!(!are_mates(first.as_bytes(), second.as_bytes()), "{first} {second}");
    }
}

#[test]
fn a_plus_line_may_differ_from_its_header_by_a_suffix() {
    let read_record = |name, repeated| read(&[&format!("@{name}\nAC\n+{repeated}\nII\n")], Pairing::Single);
    for (name, repeated) in [("x/1", "x"), ("x", "x/2"), ("x#0/1", "x"), ("x_ACGT 1:N:0", "x length=2")] {
        assert_eq!(read_record(name, repeated).unwrap().len(), 1, "{name} {repeated}");
    }
    for (name, repeated) in [("x/1", "x/2"), ("x12", "x1"), ("x1", "x12"), ("x/1", "y")] {
        assert!(read_record(name, repeated).unwrap_err().contains("names another read"), "{name} {repeated}");
    }
}

#[test]
fn a_short_quality_string_is_an_error_whatever_the_count_of_missing_scores() {
    let following_records = [
        "@b\nACGTAC\n+\nIIIIII\n",
        "@b\nACGTAC\n+b\n@IIIII\n",
        "@b 1:N:0\nACGTAC\n+\nIIIIII\n",
        "@b\nACGT\nAC\n+\nIIII\nII\n",
        "@b\n\n+\n\n",
    ];
    let sequence = "ACGT".repeat(10);
    for (next, newline) in following_records.into_iter().flat_map(|next| [(next, "\n"), (next, "\r\n")]) {
        for (score_count, width) in (0..sequence.len()).flat_map(|count| [(count, 7), (count, 100)]) {
            let (lines, scores) = (wrap(&sequence, width, "\n"), wrap(&"I".repeat(score_count), width, "\n"));
            for repeat_count in [0, 1, 4] {
                let text = format!("@a\n{lines}+\n{scores}{}", next.repeat(repeat_count)).replace('\n', newline);
                let message = read(&[&text], Pairing::Single).expect_err(&text);
                assert!(message.starts_with("file0, record 1 (`a`)"), "{text:?} gave {message}");
            }
        }
    }
}

#[test]
fn unambiguous_quality_wrapping_is_accepted() {
    for scores in ["@II\n@II\n@I", "I\nIIIII\n\n+I", "\n@IIIIIII"] {
        assert_eq!(letters(&format!("@a\nACGTACGT\n+\n{scores}\n@b\nAC\n+\nII\n")), ["ACGTACGT", "AC"]);
    }
}

#[test]
fn interleaved_pairs_are_told_from_single_reads() {
    let detect = |titles: &str, is_cut| {
        let headers: Vec<_> = titles.split(',').map(|title| format!("@{title}")).collect();
        detect_interleaving(&headers.iter().map(String::as_bytes).collect::<Vec<_>>(), is_cut)
    };
    for titles in [
        "a/1,a/2",
        "a/1_ACGT,a/2_ACGT",
        "a 1:N:0:7,a 2:Y:0:7",
        "S.1 1/1,S.1 1/2",
        "a,a,b,b",
        "S.1.1,S.1.2,S.2.1,S.2.2",
        "a/1,a/2,b/1,c/1,c/2",
    ] {
        assert_eq!(detect(titles, false), Some(0), "{titles}");
    }
    assert_eq!(detect("z/2,a/1,a/2,b/1,b/2", false), Some(1));
    assert_eq!(detect("a,a,b,b,c", true), Some(0));
    for titles in [
        "",
        "a,a",
        "a,a,a,a",
        "a,a,b,b,c",
        "a,a,b,c,d,d",
        "a/1,b/1,a/2,b/2",
        "a/1,a/1,b/1,b/1",
        "a 1:N:0:7,a 1:N:0:7,b 1:N:0:7,b 1:N:0:7",
        "contig_1,contig_2",
        "S.1,S.2,S.3,S.4",
        "sim/1,sim/2,sim/3,sim/4",
        "movie/1/ccs,movie/2/ccs",
    ] {
        assert_eq!(detect(titles, false), None, "{titles}");
    }
}
