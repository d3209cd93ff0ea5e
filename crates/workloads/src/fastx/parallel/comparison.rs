//! Runs the sequential and the parallel reader on the same text, for the property tests and the fuzz target.

use std::io::{Cursor, Write};

use super::*;
use crate::fastx::Pairing;
use crate::sync::run_on_threads;

/// Each pairing with a number of files.
pub(super) const PAIRINGS: [(Pairing, usize); 4] =
    [(Pairing::Single, 1), (Pairing::Named, 1), (Pairing::Named, 2), (Pairing::Unchecked, 2)];

/// Every batch as text, and then the error message if there is one.
type Transcript = Vec<String>;

fn describe_batch(batch: &Batch) -> String {
    let texts: Vec<_> = batch.parts.iter().map(|part| batch.text(part).escape_ascii().to_string()).collect();
    let letters = batch.letters.escape_ascii().to_string();
    format!("{:?}", (texts, letters, &batch.parts, &batch.spans, batch.whole, batch.closes))
}

pub(super) fn read_sequentially(texts: &[Vec<u8>], layout: BatchLayout) -> Transcript {
    let open = |(index, text): (usize, &Vec<u8>)| {
        (format!("file{index}"), Box::new(Cursor::new(text.clone())) as Box<dyn Read + Send>)
    };
    let mut reader = BatchReader::new(texts.iter().enumerate().map(open).collect(), layout);
    let (mut batch, mut transcript) = (Batch::default(), Vec::new());
    while reader.fill(&mut batch).unwrap_or_else(|error| (transcript.push(error.to_string()), false).1) {
        transcript.push(describe_batch(&batch));
    }
    transcript
}

pub(super) fn open_parallel_reader(texts: &[Vec<u8>], layout: BatchLayout) -> ParallelReader {
    let open = |(index, text): (usize, &Vec<u8>)| {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text).unwrap();
        PlainFile::new(&format!("file{index}"), file).unwrap()
    };
    ParallelReader::new(texts.iter().enumerate().map(open).collect(), layout, 4, Arc::default())
}

/// Does what up to `thread_count` threads would while another parses the frontier.
pub(super) fn speculate_ahead(reader: &ParallelReader, thread_count: usize) {
    let mut state = lock(&reader.state);
    for _ in 0..thread_count {
        let Some((cell, predictor)) = reader.claim_cell(&mut state) else { return };
        state = reader.speculate(state, cell, &predictor);
    }
}

/// Calls `fill` until the end, each time after the next number of speculations in `schedule`.
fn read_on_schedule(reader: &ParallelReader, schedule: &[usize]) -> Vec<(u64, String)> {
    let (mut batch, mut entries) = (Batch::default(), Vec::new());
    for &speculation_count in schedule.iter().cycle() {
        speculate_ahead(reader, speculation_count);
        match reader.fill(&mut batch) {
            Ok(Filled::Batch(index)) => entries.push((index, describe_batch(&batch))),
            Ok(Filled::End(_) | Filled::Aborted) => break,
            Err(error) => entries.push((u64::MAX, error.to_string())),
        }
    }
    entries
}

pub(super) fn read_in_parallel(
    texts: &[Vec<u8>],
    layout: BatchLayout,
    thread_count: usize,
    schedule: &[usize],
) -> Transcript {
    let reader = open_parallel_reader(texts, layout);
    let mut entries = run_on_threads(thread_count, || read_on_schedule(&reader, schedule)).concat();
    entries.sort();
    entries.into_iter().map(|(_, entry)| entry).collect()
}

/// Panics unless both readers give the same batches and error for `text`, in which a form feed starts the mates' file.
///
/// `settings` select the pairing, the alphabet, the batch size and the schedule of speculations.
#[cfg(feature = "fuzzing")]
pub fn assert_readers_agree(settings: [u8; 4], text: &[u8]) {
    use rankwire_bloom::{Alphabet, Params};

    let [pairing_index, alphabet_index, size, schedule] = settings.map(usize::from);
    let (pairing, file_count) = PAIRINGS[pairing_index % PAIRINGS.len()];
    let mut texts: Vec<_> = text.splitn(file_count, |&byte| byte == b'\x0c').map(<[u8]>::to_vec).collect();
    texts.resize(file_count, Vec::new());
    let alphabet = [Alphabet::Dna, Alphabet::Triplet][alphabet_index % 2];
    let params = Params::with_defaults(alphabet, Some(4), None, None, None).unwrap();
    let layout = BatchLayout { params, pairing, size: size + 1 };
    // With one thread a failure can be replayed. The schedule stands for the other threads.
    let parallel = read_in_parallel(&texts, layout, 1, &[schedule % 8, schedule / 8 % 8, schedule / 64]);
    assert_eq!(parallel, read_sequentially(&texts, layout));
    // It compares names, so it is a parser of the headers too.
    let headers: Vec<_> = text.split(|&byte| byte == b'\n').filter(|line| matches!(line, [b'>' | b'@', ..])).collect();
    assert!(crate::fastx::detect_interleaving(&headers, false).is_none_or(|index| index + 1 < headers.len()));
}
