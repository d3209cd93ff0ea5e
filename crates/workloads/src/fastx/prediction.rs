//! Predicts where a batch starts without parsing the text before it.
//!
//! These are heuristics for regular files: FASTA, and FASTQ with four lines to a record. They validate nothing, since
//! [`ParallelReader`](super::parallel::ParallelReader) checks every prediction against the parser.

use memchr::{memchr_iter, memmem};

use super::batch::{BatchLayout, Checkpoint};
use super::mates::Pairing;
use super::parser::Format;
use super::record_index::RecordIndex;
use crate::files::PlainFile;

/// The first read when searching for a header. It holds several short reads, and doubles for longer ones.
const FIRST_WINDOW: u64 = 2 << 10;

/// The cells that one predictor serves, which bounds its indexes at a few hundred kilobytes.
const MAX_CELLS: u64 = 4096;

pub(super) struct Predictor {
    first_file: PlainFile,
    layout: BatchLayout,
    format: Format,
    cell_size: u64,
    first_offset: u64,
    /// One for each file if the reads are paired. Only a count tells which mate a record is, or where its mate lies.
    indexes: Vec<RecordIndex>,
}

impl Predictor {
    /// A predictor for the cells after `frontier`, or `None` if that says too little about them.
    pub(super) fn new(files: &[PlainFile], layout: BatchLayout, frontier: &Checkpoint) -> Option<Self> {
        let (format, cell_size) = (frontier.streams[0].parser.format?, layout.cell_size(files.len()));
        let index = |(file, offset): (&PlainFile, u64)| RecordIndex::new(file.clone(), format, offset, cell_size);
        let indexes = match layout.pairing {
            Pairing::Single => Vec::new(),
            _ if frontier.is_in_unit() => return None,
            _ => files.iter().zip(frontier.streams.iter().map(|stream| stream.offset)).map(index).collect(),
        };
        let first_offset = frontier.streams[0].offset;
        Some(Self { first_file: files[0].clone(), layout, format, cell_size, first_offset, indexes })
    }

    /// Whether a new predictor should serve the cell at `offset`.
    pub(super) fn is_exhausted_at(&self, offset: u64) -> bool {
        offset - self.first_offset > MAX_CELLS * self.cell_size
    }

    /// The checkpoint at which the first batch in `cell` probably starts. `cell` is not 0.
    pub(super) fn predict_checkpoint(&self, cell: u64) -> Option<Checkpoint> {
        let boundary = cell * self.cell_size;
        let offsets = match (&self.indexes[..], self.format) {
            ([], Format::Fastq) => vec![self.search_forward(boundary, find_fastq_header)?],
            ([], Format::Fasta) if self.has_fasta_header_before(boundary)? => {
                vec![self.search_forward(boundary, find_fasta_header)?]
            }
            ([], Format::Fasta) => return self.predict_inside_sequence(boundary),
            (indexes @ [first, ..], _) => {
                let records_per_unit = (self.layout.pairing.mates() / indexes.len()) as u64;
                let record = first.count_records_before(boundary)?.next_multiple_of(records_per_unit);
                indexes.iter().map(|index| index.find_record(record)).collect::<Option<_>>()?
            }
        };
        (offsets[0] < boundary + self.cell_size).then(|| Checkpoint::between_units(&self.layout, self.format, &offsets))
    }

    /// The offset of the first header in the cell at `boundary`. `find` gives the line break before one.
    fn search_forward(&self, boundary: u64, find: fn(&[u8]) -> Option<usize>) -> Option<u64> {
        let (mut text, mut window) = (Vec::new(), FIRST_WINDOW);
        loop {
            self.first_file.read_range(boundary - 1..boundary + window, &mut text).ok()?;
            match find(&text) {
                Some(line_break) => return Some(boundary + line_break as u64),
                None if window >= 2 * self.cell_size => return None,
                None => window *= 2,
            }
        }
    }

    /// Whether a record starts in the cell before `boundary`. If none does, a batch ends exactly at `boundary`.
    fn has_fasta_header_before(&self, boundary: u64) -> Option<bool> {
        let (cell_start, mut end, mut window, mut text) =
            (boundary - self.cell_size, boundary, FIRST_WINDOW, Vec::new());
        while end > cell_start {
            let start = end.saturating_sub(window).max(cell_start);
            self.first_file.read_range(start.saturating_sub(1)..end, &mut text).ok()?;
            if start == 0 || find_fasta_header(&text).is_some() {
                return Some(true);
            }
            (end, window) = (start, (2 * window).min(self.layout.read_size() as u64));
        }
        Some(false)
    }

    fn predict_inside_sequence(&self, boundary: u64) -> Option<Checkpoint> {
        // Where a triplet starts depends on all the letters before it.
        if self.layout.params.alphabet().width() > 1 {
            return None;
        }
        let mut text = Vec::new();
        self.first_file.read_range(boundary.saturating_sub(FIRST_WINDOW)..boundary, &mut text).ok()?;
        let is_at_line_start = text.last() == Some(&b'\n');
        text.retain(u8::is_ascii_graphic);
        let overlap = text.split_off(text.len().checked_sub(self.layout.params.overlap())?);
        Some(Checkpoint::inside_fasta_sequence(&self.layout, boundary, is_at_line_start, overlap))
    }
}

fn find_fasta_header(text: &[u8]) -> Option<usize> {
    memmem::find(text, b"\n>")
}

/// A quality line may also start with `@`, but the second line after it is a sequence, which does not start with `+`.
fn find_fastq_header(text: &[u8]) -> Option<usize> {
    let mut line_breaks = memchr_iter(b'\n', text);
    let (mut first, mut second) = (line_breaks.next()?, line_breaks.next()?);
    for third in line_breaks {
        if text[first + 1] == b'@' && text.get(third + 1) == Some(&b'+') {
            return Some(first);
        }
        (first, second) = (second, third);
    }
    None
}
