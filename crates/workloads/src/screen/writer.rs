//! Turns batches and their hits into output.

use std::io::{Seek, Write};
use std::sync::{Mutex, PoisonError};

use rankwire_bloom::Hits;
use tempfile::SpooledTempFile;

use super::Totals;
use super::classifier::{Read, ReadClassifier, TABLE_HEADER};
use crate::fastx::{Batch, Part, record_name};
use crate::files::{Codec, Extent, Output, read_fully};
use crate::spread::Sink;
use crate::sync::lock;
use crate::{Error, RecordHits};

/// The places of the outputs. The first reads of pairs go where single reads do.
const READS: usize = 0;
const MATES: usize = 1;
const TABLE: usize = 2;

/// A record's text waits for its verdict in memory up to this size, and beyond it in a temporary file.
const LONGEST_IN_MEMORY: usize = 16 << 20;

/// How much of a long record is compressed at a time.
const LONG_CHUNK: usize = 1 << 20;

pub(super) struct Writer {
    classifier: ReadClassifier,
    /// `None` for an output that is not wanted.
    codecs: [Option<Codec>; 3],
    ordered: Mutex<Ordered>,
}

/// What only the batch whose turn it is may touch.
struct Ordered {
    outputs: [Option<Output>; 3],
    totals: Totals,
    /// The reads of a unit that runs over several batches.
    long: [(RecordHits, SpooledTempFile); 2],
}

/// The output for a batch's whole units.
#[derive(Default)]
pub(super) struct Rendered {
    bytes: [Vec<u8>; 3],
    /// Where those go that are written after their turn.
    extents: [Option<Extent>; 3],
    spare: Vec<u8>,
    totals: Totals,
}

impl Writer {
    pub(super) fn new(classifier: ReadClassifier, mut outputs: [Option<Output>; 3]) -> Result<Self, Error> {
        outputs[TABLE].as_mut().map_or(Ok(()), |table| table.write_text(TABLE_HEADER))?;
        let codecs = outputs.each_ref().map(|output| output.as_ref().map(Output::codec));
        let long = std::array::from_fn(|_| (RecordHits::default(), SpooledTempFile::new(LONGEST_IN_MEMORY)));
        Ok(Self { classifier, codecs, ordered: Mutex::new(Ordered { outputs, totals: Totals::default(), long }) })
    }

    /// The totals, and the outputs to commit.
    pub(super) fn finish(self) -> (Totals, [Option<Output>; 3]) {
        let ordered = self.ordered.into_inner().unwrap_or_else(PoisonError::into_inner);
        (ordered.totals, ordered.outputs)
    }

    fn destination(&self, mate: usize) -> usize {
        if mate == 1 && self.codecs[MATES].is_some() { MATES } else { READS }
    }

    /// Judges and writes a long unit, now that all its parts have come.
    fn close_long_unit(&self, Ordered { outputs, totals, long }: &mut Ordered) -> Result<(), Error> {
        let (long, mut rows) = (&mut long[..self.classifier.mates], Vec::new());
        let unit = long.iter().map(|(read, _)| Read { name: &read.name, bases: read.bases, hits: read.hits });
        let kept = self.classifier.classify_unit(unit, totals, Some(&mut rows));
        outputs[TABLE].as_mut().map_or(Ok(()), |table| table.write_text(&rows))?;
        for (mate, (_, text)) in long.iter_mut().enumerate() {
            let mut text = std::mem::replace(text, SpooledTempFile::new(LONGEST_IN_MEMORY));
            let Some(output) = outputs[self.destination(mate)].as_mut().filter(|_| kept) else { continue };
            let mut chunk = vec![0; LONG_CHUNK];
            text.rewind().map_err(Error::temporary)?;
            while let len @ 1.. = read_fully(&mut text, &mut chunk).map_err(Error::temporary)? {
                output.write_text(&chunk[..len])?;
            }
        }
        Ok(())
    }
}

impl Sink for Writer {
    type Prepared = Rendered;

    fn verdicts_suffice(&self, batch: &Batch) -> bool {
        // The parts of a long record are judged by the sum of their counts.
        self.classifier.stop_early && batch.whole == batch.parts.len()
    }

    fn prepare(&self, batch: &Batch, hits: &[Hits], rendered: &mut Rendered) -> Result<(), Error> {
        let Rendered { bytes, spare, totals, .. } = rendered;
        bytes.iter_mut().for_each(Vec::clear);
        *totals = Totals::default();
        let has_table = self.codecs[TABLE].is_some();
        let read = |(part, &hits): (&Part, &Hits)| {
            let name = if has_table { record_name(batch.text(part)) } else { &[] };
            Read { name, bases: part.letters as u64, hits }
        };
        for (unit, hits) in
            batch.parts[..batch.whole].chunks(self.classifier.mates).zip(hits.chunks(self.classifier.mates))
        {
            if self.classifier.classify_unit(
                unit.iter().zip(hits).map(read),
                totals,
                has_table.then_some(&mut bytes[TABLE]),
            ) {
                unit.iter().for_each(|part| bytes[self.destination(part.mate)].extend_from_slice(batch.text(part)));
            }
        }
        for (bytes, codec) in bytes.iter_mut().zip(self.codecs) {
            if let Some(codec) = codec.filter(|&codec| codec != Codec::Plain && !bytes.is_empty()) {
                spare.clear();
                codec
                    .encode(bytes, spare)
                    .map_err(|cause| Error::Write { file: "compressed output".to_owned(), cause })?;
                std::mem::swap(bytes, spare);
            }
        }
        Ok(())
    }

    fn retire(&self, batch: &Batch, hits: &[Hits], rendered: &mut Rendered) -> Result<bool, Error> {
        let ordered = &mut *lock(&self.ordered);
        ordered.totals += rendered.totals;
        for ((output, bytes), extent) in ordered.outputs.iter_mut().zip(&rendered.bytes).zip(&mut rendered.extents) {
            match output {
                Some(output) if output.is_parallel() => *extent = output.reserve(bytes.len()),
                Some(output) => output.write_all(bytes).map_err(|cause| output.error(cause))?,
                None => {}
            }
        }
        for (part, &hits) in batch.parts.iter().zip(hits).skip(batch.whole) {
            let (read, text) = &mut ordered.long[part.mate];
            read.add(batch, part, hits);
            if self.codecs[self.destination(part.mate)].is_some() {
                text.write_all(batch.text(part)).map_err(Error::temporary)?;
            }
        }
        if batch.closes {
            self.close_long_unit(ordered)?;
        }
        Ok(rendered.extents.iter().any(Option::is_some))
    }

    fn flush(&self, Rendered { bytes, extents, .. }: &mut Rendered) -> Result<(), Error> {
        let write = |(extent, bytes): (&mut Option<Extent>, &mut Vec<u8>)| {
            extent.take().map_or(Ok(()), |it| it.write_at(bytes, 0))
        };
        extents.iter_mut().zip(bytes).try_for_each(write)
    }
}
