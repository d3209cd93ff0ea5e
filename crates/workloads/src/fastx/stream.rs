//! Feeds one file to its parser, through the buffer of whichever batch is being filled.

use std::io::Read;
use std::ops::Range;

use super::parser::{Cursor, Parser, Problem, Step};
use crate::Error;
use crate::files::read_fully;

/// What [`Stream::next`] found. Ranges are of the buffer.
pub(super) enum Found {
    /// A record, or the last part of one.
    Record(Range<usize>),
    /// The buffer is full, with this much of a record in it.
    Full(Option<Range<usize>>),
    End,
}

/// Everything that a [`Stream`] needs to continue at an offset in its text.
#[derive(Clone, Debug)]
pub(super) struct StreamCheckpoint {
    pub(super) offset: u64,
    pub(super) parser: Parser,
    pub(super) is_at_line_start: bool,
}

/// An open sequence file.
pub(super) struct Stream {
    pub(super) name: String,
    pub(super) parser: Parser,
    source: Box<dyn Read + Send>,
    /// How much is read at a time. What a batch leaves unparsed is copied to the next, so this is a fraction of one.
    /// Reads end at multiples of it, so what the parser is given does not depend on where the stream was resumed.
    step: usize,
    /// The offset in the text at which the buffer starts.
    buffer_offset: u64,
    cursor: Cursor,
    /// How much of the buffer is text. The rest is kept only so that it need not be zeroed again.
    filled: usize,
    unparsed: Vec<u8>,
    /// Whether the parser was at the start of a line when it left the last buffer.
    was_detached_at_line_start: bool,
    /// Whether the text that has been read ends with a line break.
    at_line_start: bool,
    source_ended: bool,
}

impl Stream {
    /// A stream whose `source` is at the offset of `start`.
    pub(super) fn new(name: String, source: Box<dyn Read + Send>, start: StreamCheckpoint, step: usize) -> Self {
        Self {
            name,
            parser: start.parser,
            source,
            step,
            buffer_offset: start.offset,
            cursor: Cursor::default(),
            filled: 0,
            unparsed: Vec::new(),
            was_detached_at_line_start: start.is_at_line_start,
            at_line_start: start.is_at_line_start,
            source_ended: false,
        }
    }

    /// Where a detached stream stands.
    pub(super) fn into_checkpoint(self) -> StreamCheckpoint {
        let (offset, is_at_line_start) = (self.offset(), self.was_detached_at_line_start);
        StreamCheckpoint { offset, parser: self.parser, is_at_line_start }
    }

    /// Starts on a new buffer.
    pub(super) fn attach(&mut self, buffer: &mut Vec<u8>) {
        (self.buffer_offset, self.cursor, self.filled) = (self.offset(), Cursor::default(), 0);
        self.room(buffer, self.unparsed.len()).copy_from_slice(&self.unparsed);
        self.filled = self.unparsed.len();
    }

    /// Takes what the next buffer must start with.
    pub(super) fn detach(&mut self, buffer: &[u8]) {
        buffer[self.cursor.at..self.filled].clone_into(&mut self.unparsed);
        if let Some(&last) = buffer[..self.cursor.at].last() {
            self.was_detached_at_line_start = last == b'\n';
        }
    }

    /// The offset in the text of the first byte that has not been parsed.
    pub(super) fn offset(&self) -> u64 {
        self.buffer_offset + self.cursor.at as u64
    }

    /// Reads a record and appends its letters to `letters`. It reads past the offset `limit` only to complete a line
    /// that the buffer starts with.
    #[inline]
    pub(super) fn next(&mut self, buffer: &mut Vec<u8>, letters: &mut Vec<u8>, limit: u64) -> Result<Found, Error> {
        loop {
            let step = self.parser.advance(&buffer[..self.filled], &mut self.cursor, letters);
            let text = self.cursor.record..self.cursor.at;
            if step.map_err(|problem| self.malformed(problem))? == Step::Ended {
                return Ok(Found::Record(text));
            } else if self.buffer_offset + self.filled as u64 >= limit && self.cursor.at > 0 {
                return Ok(Found::Full(self.parser.in_record().then_some(text)));
            } else if !self.source_ended {
                self.read(buffer)?;
            } else if !self.at_line_start || self.parser.awaits_empty_line() {
                // Without its last line break, a record would run into whatever is written after it.
                self.room(buffer, 1)[0] = b'\n';
                (self.filled, self.at_line_start) = (self.filled + 1, true);
            } else {
                let ended = self.parser.finish().map_err(|problem| self.malformed(problem))?;
                return Ok(if ended { Found::Record(text) } else { Found::End });
            }
        }
    }

    /// Whether another record follows in this buffer or after it. The stream is of no more use afterwards.
    pub(super) fn has_more(&mut self, buffer: &[u8]) -> Result<bool, Error> {
        let mut scratch = Vec::new();
        self.detach(buffer);
        loop {
            self.attach(&mut scratch);
            match self.next(&mut scratch, &mut Vec::new(), self.offset() + self.step as u64)? {
                Found::Full(None) => self.detach(&scratch),
                found => return Ok(!matches!(found, Found::End)),
            }
        }
    }

    fn read(&mut self, buffer: &mut Vec<u8>) -> Result<(), Error> {
        let step = self.step - ((self.buffer_offset + self.filled as u64) % self.step as u64) as usize;
        let room = self.room(buffer, step);
        let len = read_fully(&mut self.source, room).map_err(|cause| Error::Read { file: self.name.clone(), cause })?;
        self.at_line_start = room[..len].last().map_or(self.at_line_start, |&last| last == b'\n');
        self.source_ended = len < step;
        self.filled += len;
        Ok(())
    }

    fn room<'a>(&self, buffer: &'a mut Vec<u8>, len: usize) -> &'a mut [u8] {
        buffer.resize(buffer.len().max(self.filled + len), 0);
        &mut buffer[self.filled..][..len]
    }

    #[cold]
    fn malformed(&self, problem: Problem) -> Error {
        let (record, line) = self.parser.position(&problem);
        let name = self.parser.is_in_last_record(&problem).then(|| super::parser::excerpt(&self.parser.name));
        Error::Malformed { file: self.name.clone(), record, name, line, problem: problem.to_string() }
    }
}
