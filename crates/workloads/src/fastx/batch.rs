//! Cuts one file, or two files of mates, into batches.

use std::io::Read;
use std::ops::Range;

use rankwire_bloom::Params;

use super::mates::{Pairing, are_mates};
use super::parser::{Format, Parser, excerpt};
use super::stream::{Found, Stream, StreamCheckpoint};
use crate::Error;

/// A record, or as much of one as a batch holds.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Part {
    text: Range<usize>,
    /// Its letters, not counting those repeated from the part before.
    pub(crate) letters: usize,
    /// 1 for the second read of a pair, else 0.
    pub(crate) mate: usize,
    /// Whether it starts its record, and so holds the header.
    pub(crate) is_first: bool,
}

/// A stretch of the input.
///
/// A *unit* is a single read or a pair. A batch holds whole units, and then perhaps some parts of one that is too long
/// for it. The batches that follow hold only further parts of that unit, until one closes it. Every k-mer of a record
/// lies in exactly one of its parts.
#[derive(Default)]
pub(crate) struct Batch {
    /// Each file's text as it came.
    text: [Vec<u8>; 2],
    files: usize,
    /// The letters of all the parts, end to end.
    pub(crate) letters: Vec<u8>,
    /// Where each part's letters are.
    pub(crate) spans: Vec<Range<usize>>,
    pub(crate) parts: Vec<Part>,
    /// How many of the parts belong to whole units.
    pub(crate) whole: usize,
    /// Whether the other parts finish their unit.
    pub(crate) closes: bool,
    /// Which of a job's references it comes from.
    pub(crate) origin: usize,
}

impl Batch {
    pub(crate) fn text(&self, part: &Part) -> &[u8] {
        &self.text[part.mate.min(self.files - 1)][part.text.clone()]
    }

    /// Its k-mer positions, skipped ones included.
    pub(crate) fn positions(&self, params: &Params) -> u64 {
        self.spans.iter().map(|span| params.positions(span.len()) as u64).sum()
    }

    fn push(&mut self, text: Range<usize>, mate: usize, repeated: Option<usize>) {
        let span = self.next_span();
        let (letters, is_first) = (span.len() - repeated.unwrap_or(0), repeated.is_none());
        self.parts.push(Part { text, letters, mate, is_first });
        self.spans.push(span);
    }

    /// The letters that belong to no part yet.
    fn next_span(&self) -> Range<usize> {
        self.spans.last().map_or(0, |span| span.end)..self.letters.len()
    }
}

/// How text is cut into batches.
///
/// The first file is divided into equal *cells*. A batch ends with the first unit that reaches the end of the cell in
/// which the batch starts, or else in mid-unit at the end of the next cell. A batch that starts in mid-unit ends with
/// that unit, or at the end of its own cell. So a cut can be predicted from the text near it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchLayout {
    pub(crate) params: Params,
    pub(crate) pairing: Pairing,
    /// The bytes of text in a typical batch.
    pub(crate) size: usize,
}

impl BatchLayout {
    /// Little enough to stay in a core's cache from reading to writing.
    pub(crate) const DEFAULT_SIZE: usize = 256 << 10;
    /// What a batch leaves unparsed is copied or read again, so a read is a small part of one.
    const READS_PER_BATCH: usize = 8;
    /// The most cells of the second file in a batch. Mates may be several times as long as first reads.
    const MATE_CELLS: u64 = 5;

    pub(crate) fn new(params: Params, pairing: Pairing) -> Self {
        Self { params, pairing, size: Self::DEFAULT_SIZE }
    }

    pub(super) fn read_size(&self) -> usize {
        self.size.div_ceil(Self::READS_PER_BATCH)
    }

    pub(super) fn cell_size(&self, file_count: usize) -> u64 {
        (self.read_size() * Self::READS_PER_BATCH / file_count) as u64
    }
}

/// A [`BatchReader`]'s state between two batches.
#[derive(Clone, Debug)]
pub(super) struct Checkpoint {
    pub(super) streams: Vec<StreamCheckpoint>,
    unit: UnitState,
}

/// How far a reader is into a unit.
#[derive(Clone, Debug, Default, PartialEq)]
struct UnitState {
    /// Which read of its unit comes next.
    mate: usize,
    /// Whether the last batch ended in mid-unit.
    is_open: bool,
    /// If it ended in mid-record, the letters that the next part repeats.
    overlap: Option<Vec<u8>>,
    /// The name of the unit's first read while `mate` is 1, and otherwise empty.
    first_mate: Vec<u8>,
    has_input_ended: bool,
}

impl Checkpoint {
    pub(super) fn at_start(layout: &BatchLayout, file_count: usize) -> Self {
        let stream =
            StreamCheckpoint { offset: 0, parser: Parser::new(layout.params.alphabet()), is_at_line_start: true };
        Self { streams: vec![stream; file_count], unit: UnitState::default() }
    }

    /// The state at the start of a unit, which has one of `offsets` in each file.
    pub(super) fn between_units(layout: &BatchLayout, format: Format, offsets: &[u64]) -> Self {
        let parser = Parser::between_records(layout.params.alphabet(), format);
        let stream = |&offset| StreamCheckpoint { offset, parser: parser.clone(), is_at_line_start: true };
        Self { streams: offsets.iter().map(stream).collect(), unit: UnitState::default() }
    }

    /// The state inside a single read, of which the last letters before `offset` are `overlap`.
    pub(super) fn inside_fasta_sequence(
        layout: &BatchLayout,
        offset: u64,
        is_at_line_start: bool,
        overlap: Vec<u8>,
    ) -> Self {
        let parser = Parser::inside_fasta_sequence(layout.params.alphabet(), is_at_line_start);
        let unit = UnitState { is_open: true, overlap: Some(overlap), ..UnitState::default() };
        Self { streams: vec![StreamCheckpoint { offset, parser, is_at_line_start }], unit }
    }

    pub(super) fn is_in_unit(&self) -> bool {
        self.unit.is_open
    }

    pub(super) fn has_ended(&self) -> bool {
        self.unit.has_input_ended
    }

    /// Whether readers that resume at the two checkpoints give the same batches.
    pub(super) fn is_equivalent_to(&self, other: &Self) -> bool {
        self.unit == other.unit
            && self.streams.iter().zip(&other.streams).all(|(ours, theirs)| {
                (ours.offset, ours.is_at_line_start) == (theirs.offset, theirs.is_at_line_start)
                    && ours.parser.is_equivalent_to(&theirs.parser)
            })
    }

    /// Makes record and line numbers that were counted from `earlier` count from the start of the file.
    pub(super) fn add_history(&mut self, earlier: &Self) {
        self.streams
            .iter_mut()
            .zip(&earlier.streams)
            .for_each(|(ours, theirs)| ours.parser.add_history(&theirs.parser));
    }
}

/// Reads batches. Where they are cut depends only on the text and on the [`BatchLayout`].
pub(super) struct BatchReader {
    streams: Vec<Stream>,
    layout: BatchLayout,
    unit: UnitState,
}

impl BatchReader {
    /// A reader of one named source, or of two that hold mates.
    pub(super) fn new(sources: Vec<(String, Box<dyn Read + Send>)>, layout: BatchLayout) -> Self {
        let start = Checkpoint::at_start(&layout, sources.len());
        Self::resume(sources, layout, start)
    }

    /// A reader of sources that are at the offsets of `start`.
    pub(super) fn resume(sources: Vec<(String, Box<dyn Read + Send>)>, layout: BatchLayout, start: Checkpoint) -> Self {
        let open = |((name, source), start)| Stream::new(name, source, start, layout.read_size());
        Self { streams: sources.into_iter().zip(start.streams).map(open).collect(), layout, unit: start.unit }
    }

    pub(super) fn into_checkpoint(self) -> Checkpoint {
        Checkpoint { streams: self.streams.into_iter().map(Stream::into_checkpoint).collect(), unit: self.unit }
    }

    /// Refills `batch`. Returns `false` if the input has ended.
    pub(super) fn fill(&mut self, batch: &mut Batch) -> Result<bool, Error> {
        if self.unit.has_input_ended {
            return Ok(false);
        }
        (batch.files, batch.whole, batch.closes) = (self.streams.len(), 0, false);
        batch.parts.clear();
        batch.spans.clear();
        self.unit.overlap.as_deref().unwrap_or_default().clone_into(&mut batch.letters);
        self.streams.iter_mut().zip(&mut batch.text).for_each(|(stream, buffer)| stream.attach(buffer));
        self.read_parts(batch)?;
        if self.unit.has_input_ended {
            return Ok(!batch.parts.is_empty());
        }
        self.streams.iter_mut().zip(&batch.text).for_each(|(stream, buffer)| stream.detach(buffer));
        Ok(true)
    }

    fn read_parts(&mut self, batch: &mut Batch) -> Result<(), Error> {
        let cell_size = self.layout.cell_size(self.streams.len());
        let find_boundary = |stream: &Stream, cell_count| (stream.offset() / cell_size + cell_count) * cell_size;
        let cell_end = find_boundary(&self.streams[0], 1);
        let limits = [
            if self.unit.is_open { cell_end } else { cell_end + cell_size },
            find_boundary(&self.streams[self.streams.len() - 1], BatchLayout::MATE_CELLS),
        ];
        let mut repeated = self.unit.overlap.take().map(|letters| letters.len());
        loop {
            let file = self.unit.mate.min(self.streams.len() - 1);
            match self.streams[file].next(&mut batch.text[file], &mut batch.letters, limits[file])? {
                Found::Record(text) => {
                    batch.push(text, self.unit.mate, repeated.take());
                    if !self.ends_unit(file)? {
                        continue;
                    } else if self.unit.is_open {
                        (self.unit.is_open, batch.closes) = (false, true);
                        return Ok(());
                    }
                    batch.whole = batch.parts.len();
                    if self.streams[0].offset() >= cell_end {
                        return Ok(());
                    }
                }
                Found::Full(text) => {
                    if let Some(text) = text {
                        let part = &batch.letters[batch.next_span()];
                        let covered = self.layout.params.positions(part.len()) * self.layout.params.alphabet().width();
                        self.unit.overlap = Some(part[covered..].to_vec());
                        batch.push(text, self.unit.mate, repeated);
                    }
                    self.unit.is_open |= batch.parts.len() > batch.whole;
                    return Ok(());
                }
                Found::End => {
                    self.unit.has_input_ended = true;
                    return self.check_end(&batch.text[1]);
                }
            }
        }
    }

    /// Notes that a record of `file` has ended. Returns whether its unit has too.
    fn ends_unit(&mut self, file: usize) -> Result<bool, Error> {
        let parser = &self.streams[file].parser;
        if self.unit.mate + 1 < self.layout.pairing.mates() {
            self.unit.first_mate.clone_from(&parser.name);
            self.unit.mate += 1;
            return Ok(false);
        }
        self.unit.mate = 0;
        if parser.format != self.streams[0].parser.format {
            return Err(self.unpaired(file, format!("is not in the format of its mate in {}", self.streams[0].name)));
        } else if self.layout.pairing == Pairing::Named && !are_mates(&self.unit.first_mate, &parser.name) {
            let (mate, place) = (excerpt(&self.unit.first_mate), &self.streams[0].name);
            return Err(
                self.unpaired(file, format!("is not the mate of `{mate}` in {place}; the reads are out of step"))
            );
        }
        self.unit.first_mate.clear();
        Ok(true)
    }

    /// Checks that no read is left without a mate, now that a file has ended.
    fn check_end(&mut self, mates_text: &[u8]) -> Result<(), Error> {
        let problem =
            |ended: &Stream| format!("has no mate: {} ends after record {}", ended.name, ended.parser.records);
        if self.unit.mate == 1 {
            return Err(self.unpaired(0, problem(&self.streams[self.streams.len() - 1])));
        }
        if let [_, mates] = &mut self.streams[..]
            && mates.has_more(mates_text)?
        {
            return Err(self.unpaired(1, problem(&self.streams[0])));
        }
        Ok(())
    }

    #[cold]
    fn unpaired(&self, file: usize, problem: String) -> Error {
        let Stream { name, parser, .. } = &self.streams[file];
        Error::Unpaired { file: name.clone(), record: parser.records, name: excerpt(&parser.name), problem }
    }
}
