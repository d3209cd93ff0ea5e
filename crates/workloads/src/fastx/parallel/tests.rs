use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use rankwire_bloom::Alphabet;

use super::comparison::{PAIRINGS, open_parallel_reader, read_in_parallel, read_sequentially, speculate_ahead};
use super::*;
use crate::fastx::Pairing;
use crate::fastx::tests::{params, wrap};

#[derive(Clone, Copy, Debug)]
struct FileStyle {
    is_fastq: bool,
    line_break: &'static str,
    line_width: usize,
    pairing: Pairing,
    file_count: usize,
}

fn format_files(reads: &[(String, String)], style: FileStyle) -> Vec<Vec<u8>> {
    let FileStyle { line_break, line_width, .. } = style;
    let mut files = vec![Vec::new(); style.file_count];
    for (index, (letters, scores)) in reads.iter().enumerate() {
        let title = format!("r{}/{} >@{line_break}", index / 2, index % 2 + 1);
        let (lines, scores) = (wrap(letters, line_width, line_break), &scores[..letters.len()]);
        let record = match style.is_fastq {
            true => format!("@{title}{lines}+{line_break}{}", wrap(scores, line_width, line_break)),
            false => format!(">{title}{lines}"),
        };
        files[index % style.file_count].extend(record.bytes());
    }
    files
}

fn generate_style() -> impl Strategy<Value = FileStyle> {
    let line_break = prop_oneof![Just("\n"), Just("\r\n")];
    (any::<bool>(), line_break, prop_oneof![1..80usize, Just(1000)], 0..2 * PAIRINGS.len()).prop_map(
        |(is_fastq, line_break, line_width, choice)| {
            let (pairing, file_count) = *PAIRINGS.get(choice).unwrap_or(&PAIRINGS[0]);
            FileStyle { is_fastq, line_break, line_width, pairing, file_count }
        },
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

    #[test]
    fn parallel_batches_and_errors_equal_the_sequential_ones(
        reads in vec((prop_oneof![4 => "[ACGTN]{0,30}", 1 => "[ACGTacgu*+-]{0,300}"], "[@+>#I]{300}"), 0..40),
        style in generate_style(),
        edits in vec((any::<Index>(), any::<Index>(), 0..3usize, "\n|\n\n|\n>|\n@|\n\\+\n|\n# x\n|\u{feff}|[ \r\0A7]?"), 0..3),
        truncation in proptest::option::weighted(0.2, any::<Index>()),
        has_triplets in proptest::bool::weighted(0.2),
        size in prop_oneof![1..64usize, 64..600usize],
        thread_count in 1..4usize,
        schedule in vec(0..6usize, 1..8),
    ) {
        let mut files = format_files(&reads, style);
        for (file, offset, deleted_count, inserted) in edits {
            let file = file.get_mut(&mut files);
            let start = offset.index(file.len() + 1);
            file.splice(start..file.len().min(start + deleted_count), inserted.bytes());
        }
        if let Some(offset) = truncation {
            let len = offset.index(files[0].len() + 1);
            files[0].truncate(len);
        }
        let params = params(if has_triplets { Alphabet::Triplet } else { Alphabet::Dna });
        let layout = BatchLayout { params, pairing: style.pairing, size };
        prop_assert_eq!(read_in_parallel(&files, layout, thread_count, &schedule), read_sequentially(&files, layout));
    }
}

/// The share of batches that come from speculation when there are always threads to spare.
fn measure_speculated_share(files: &[Vec<u8>], pairing: Pairing) -> f64 {
    let reader = open_parallel_reader(files, BatchLayout { params: params(Alphabet::Dna), pairing, size: 4096 });
    let (mut batch, mut speculated_count) = (Batch::default(), 0);
    loop {
        speculate_ahead(&reader, usize::MAX);
        let is_speculated = !lock(&reader.state).committed.is_empty();
        match reader.fill(&mut batch).unwrap() {
            Filled::End(batch_count) => return f64::from(speculated_count) / batch_count as f64,
            _ => speculated_count += u32::from(is_speculated),
        }
    }
}

#[test]
fn predictions_hold_for_regular_files() {
    let generate_read = |len: usize| ("GATTACA".repeat(len)[..len].to_owned(), "@+I".repeat(len));
    let short_reads: Vec<_> = (0..3000).map(|index| generate_read(20 + index * 37 % 130)).collect();
    for (pairing, file_count) in PAIRINGS {
        for (is_fastq, line_width, line_break) in [(true, 1000, "\n"), (true, 1000, "\r\n"), (false, 60, "\n")] {
            let style = FileStyle { is_fastq, line_break, line_width, pairing, file_count };
            let share = measure_speculated_share(&format_files(&short_reads, style), pairing);
            assert!(share > 0.8, "{share} with {style:?}");
        }
    }
    let chromosomes = [300_000, 5000, 200_000].map(generate_read);
    for line_width in [60, usize::MAX] {
        let style =
            FileStyle { is_fastq: false, line_break: "\n", line_width, pairing: Pairing::Single, file_count: 1 };
        let share = measure_speculated_share(&format_files(&chromosomes, style), Pairing::Single);
        assert!(share > 0.8, "{share} with {style:?}");
    }
}
