//! The grammar of FASTA and FASTQ, as a state machine with no I/O.

use memchr::{memchr2, memmem};
use rankwire_bloom::Alphabet;
use wide::u8x32;

use super::quality::QualityLines;
use crate::files::Codec;

/// The longest header, `+` or comment line. Unlike sequence and quality lines, these are held whole.
const MAX_HEADER: usize = 16 << 20;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A sequence file's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Fasta,
    Fastq,
}

/// What is wrong with a file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Problem {
    #[error("this is not FASTA or FASTQ: it starts with `{0}`, not with `>` or `@`")]
    UnknownFormat(String),
    #[error("this is UTF-16 text; save it as UTF-8 or ASCII")]
    Utf16,
    #[error("this is {0}, not FASTA or FASTQ; {1}")]
    OtherFormat(&'static str, &'static str),
    #[error("a line ends in a carriage return alone; convert the line endings to LF or CRLF")]
    BareReturn,
    #[error("a header or comment line is longer than {} MiB", MAX_HEADER >> 20)]
    LongHeader,
    #[error("expected a header that starts with `@`, but found `{0}`")]
    NoHeader(String),
    #[error("`{}` cannot be part of a sequence; is a line break or a `+` line missing before it?", *.0 as char)]
    HeaderInSequence(u8),
    #[error("the sequence holds the byte {0:#04x}, which is not a printable ASCII character")]
    SequenceByte(u8),
    #[error("the sequence holds the digit `{}`; remove the position numbers from its lines", *.0 as char)]
    Numbered(u8),
    #[error("the quality string holds the byte {0:#04x}; only `!` to `~` are scores")]
    QualityByte(u8),
    #[error("the `+` line names another read, `{0}`")]
    OtherName(String),
    #[error("the quality string is not as long as the sequence, which has {0} letters")]
    QualityLength(u64),
    #[error("the quality string is not as long as the sequence, which has {0} letters, and runs into the next header")]
    HeaderInQuality(u64),
    #[error("the file ends in the middle of the record; was it cut short?")]
    Truncated,
}

/// Why [`Parser::advance`] returned.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// A record ends at the cursor.
    Ended,
    /// The rest of the text, if any, is a line that cannot be used until it is whole.
    Starved,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    /// At the start of a line outside any record.
    #[default]
    Between,
    /// At the start of a line after a header, and before any `+` line.
    LineStart,
    Sequence,
    Quality,
    /// After white space in a quality line, where nothing else may follow.
    QualityPadding(u8),
}

/// A place in a buffer of text.
#[derive(Default)]
pub(super) struct Cursor {
    /// The first byte that has not been parsed.
    pub(super) at: usize,
    /// Where the current record starts, or 0 if that was in an earlier buffer.
    pub(super) record: usize,
}

/// One file's parser.
#[derive(Clone, Debug, Default)]
pub(super) struct Parser {
    /// Otherwise a digit in FASTA is an error: numbered lines, as GenBank shows them, would lose many k-mers unnoticed.
    digits_are_letters: bool,
    state: State,
    pub(super) format: Option<Format>,
    /// Records begun.
    pub(super) records: u64,
    /// Lines passed.
    lines: u64,
    /// The name of the last record begun.
    pub(super) name: Vec<u8>,
    letters: u64,
    scores: u64,
    /// Those of the last record begun.
    quality_lines: QualityLines,
}

impl Parser {
    pub(super) fn new(alphabet: &Alphabet) -> Self {
        Self { digits_are_letters: (b'0'..=b'9').any(|digit| alphabet.code(digit).is_some()), ..Self::default() }
    }

    /// A parser between two records of a file in `format`. It counts records and lines from there.
    pub(super) fn between_records(alphabet: &Alphabet, format: Format) -> Self {
        Self { format: Some(format), ..Self::new(alphabet) }
    }

    /// A parser in the sequence of a FASTA record. It counts records and lines from there.
    pub(super) fn inside_fasta_sequence(alphabet: &Alphabet, is_at_line_start: bool) -> Self {
        let state = if is_at_line_start { State::LineStart } else { State::Sequence };
        Self { state, ..Self::between_records(alphabet, Format::Fasta) }
    }

    /// Whether both parsers would make the same of any further text, apart from the wording of an error.
    pub(super) fn is_equivalent_to(&self, other: &Self) -> bool {
        // Only inside a FASTQ record does the grammar depend on the record's name and length.
        (self.state, self.format) == (other.state, other.format)
            && !(self.in_record() && self.format == Some(Format::Fastq))
    }

    /// Accounts for the text before this parser's start, at the end of which `earlier` stands.
    pub(super) fn add_history(&mut self, earlier: &Self) {
        if self.records == 0 {
            self.name.clone_from(&earlier.name);
            (self.letters, self.quality_lines) = (earlier.letters, earlier.quality_lines);
        }
        self.records += earlier.records;
        self.lines += earlier.lines;
    }

    pub(super) fn in_record(&self) -> bool {
        self.state != State::Between
    }

    /// Whether one more line break would complete a read of length zero.
    pub(super) fn awaits_empty_line(&self) -> bool {
        self.state == State::Quality && self.letters == 0
    }

    /// Whether a [`Problem`] is in the last record begun, rather than in the text after it.
    pub(super) fn is_in_last_record(&self, problem: &Problem) -> bool {
        self.in_record() || matches!(problem, Problem::HeaderInQuality(_))
    }

    /// The record and line that a [`Problem`] is in, counted from 1.
    pub(super) fn position(&self, problem: &Problem) -> (u64, u64) {
        (
            self.records + u64::from(!self.is_in_last_record(problem)),
            self.lines + u64::from(*problem != Problem::Truncated),
        )
    }

    /// Parses `text` from the cursor to the end of a record, and appends the record's letters to `letters`.
    #[inline]
    pub(super) fn advance(&mut self, text: &[u8], cursor: &mut Cursor, letters: &mut Vec<u8>) -> Result<Step, Problem> {
        if (self.state, self.format) == (State::Between, Some(Format::Fastq))
            && let Some((name, sequence, len)) = usual_fastq(&text[cursor.at..])
        {
            name.clone_into(&mut self.name);
            letters.extend_from_slice(sequence);
            (self.records, self.lines) = (self.records + 1, self.lines + 4);
            self.quality_lines.continues_like_header = false;
            *cursor = Cursor { at: cursor.at + len, record: cursor.at };
            return Ok(Step::Ended);
        }
        self.advance_by_lines(text, cursor, letters)
    }

    fn advance_by_lines(&mut self, text: &[u8], cursor: &mut Cursor, letters: &mut Vec<u8>) -> Result<Step, Problem> {
        while let Some(rest @ [first, ..]) = text.get(cursor.at..) {
            match self.state {
                State::Between => {
                    if self.format.is_none() {
                        recognise_other_format(rest)?;
                    }
                    let Some((line, len)) = whole_line(rest)? else { break };
                    let unmarked = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
                    cursor.record = cursor.at + line.len() - unmarked.len();
                    self.begin(unmarked)?;
                    self.pass_line(cursor, len);
                }
                State::LineStart => match (first, self.format) {
                    (b'>' | 0xef, Some(Format::Fasta)) => {
                        // Files that were joined may each bring a byte-order mark.
                        let Some((line, _)) = whole_line(rest)? else { break };
                        if !line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).starts_with(b">") {
                            return Err(Problem::SequenceByte(*first));
                        }
                        self.state = State::Between;
                        return Ok(Step::Ended);
                    }
                    (b'#' | b';', Some(Format::Fasta)) => {
                        let Some((_, len)) = whole_line(rest)? else { break };
                        self.pass_line(cursor, len);
                    }
                    (b'+', Some(Format::Fastq)) => {
                        let Some((line, len)) = whole_line(rest)? else { break };
                        let name = record_name(line);
                        if !name.is_empty() && !is_same_read(name, &self.name) {
                            return Err(Problem::OtherName(excerpt(name)));
                        }
                        self.pass_line(cursor, len);
                        self.state = State::Quality;
                    }
                    _ => self.sequence(rest, cursor, letters)?,
                },
                State::Sequence => self.sequence(rest, cursor, letters)?,
                State::Quality | State::QualityPadding(_) => {
                    if self.quality(rest, cursor)? {
                        return Ok(Step::Ended);
                    }
                }
            }
        }
        Ok(Step::Starved)
    }

    /// Ends the file, whose last byte was a line break. Returns whether that ends a record.
    pub(super) fn finish(&mut self) -> Result<bool, Problem> {
        let in_record = self.in_record();
        if in_record && self.format == Some(Format::Fastq) {
            return Err(Problem::Truncated);
        }
        self.state = State::Between;
        Ok(in_record)
    }

    fn pass_line(&mut self, cursor: &mut Cursor, len: usize) {
        cursor.at += len;
        self.lines += 1;
    }

    /// Takes a line outside any record: a header, or something to skip.
    fn begin(&mut self, line: &[u8]) -> Result<(), Problem> {
        self.format = Some(match (line.first(), self.format) {
            (Some(b'@'), None | Some(Format::Fastq)) => Format::Fastq,
            (Some(b'>'), None | Some(Format::Fasta)) => Format::Fasta,
            (Some(b'#' | b';'), None) => return Ok(()),
            _ if line.trim_ascii().is_empty() => return Ok(()),
            (_, None) => return Err(Problem::UnknownFormat(excerpt(line))),
            // The next header was exactly as long as the missing scores, so this line is its sequence.
            _ if self.quality_lines.continues_like_header => return Err(Problem::HeaderInQuality(self.letters)),
            (_, Some(_)) => return Err(Problem::NoHeader(excerpt(line))),
        });
        self.name.clear();
        self.name.extend_from_slice(record_name(line));
        (self.state, self.letters, self.scores) = (State::LineStart, 0, 0);
        self.quality_lines = QualityLines::default();
        self.records += 1;
        Ok(())
    }

    /// Takes a run of letters and the byte after it.
    #[inline]
    fn sequence(&mut self, rest: &[u8], cursor: &mut Cursor, letters: &mut Vec<u8>) -> Result<(), Problem> {
        let len = run_within(rest, b'A', b'z');
        letters.extend_from_slice(&rest[..len]);
        self.letters += len as u64;
        self.state = State::Sequence;
        match rest.get(len) {
            Some(b'\n') => (self.state, self.lines) = (State::LineStart, self.lines + 1),
            None | Some(b'\r' | b' ' | b'\t') => {}
            Some(&byte @ (b'>' | b'@')) => return Err(Problem::HeaderInSequence(byte)),
            Some(&byte @ b'0'..=b'9') if self.format == Some(Format::Fasta) && !self.digits_are_letters => {
                return Err(Problem::Numbered(byte));
            }
            Some(&byte @ b'!'..=b'~') => {
                letters.push(byte);
                self.letters += 1;
            }
            Some(&byte) => return Err(Problem::SequenceByte(byte)),
        }
        cursor.at += rest.len().min(len + 1);
        Ok(())
    }

    /// Takes a run of scores and the byte after it. Returns whether the record has ended.
    ///
    /// A quality line may start with `@`, so only the count of scores shows where a wrapped record ends.
    #[inline]
    fn quality(&mut self, rest: &[u8], cursor: &mut Cursor) -> Result<bool, Problem> {
        let len = run_within(rest, b'!', b'~');
        self.scores += len as u64;
        self.quality_lines.add_scores(&rest[..len]);
        if let (State::QualityPadding(byte), 1..) = (self.state, len) {
            // A header's comment follows white space.
            let is_header = self.quality_lines.continues_like_header;
            return Err(if is_header { Problem::HeaderInQuality(self.letters) } else { Problem::QualityByte(byte) });
        } else if self.scores > self.letters {
            return Err(Problem::QualityLength(self.letters));
        }
        match rest.get(len) {
            Some(b'\n') => {
                self.quality_lines.end_line();
                if self.quality_lines.includes_header() {
                    return Err(Problem::HeaderInQuality(self.letters));
                }
                self.lines += 1;
                self.state = if self.scores == self.letters { State::Between } else { State::Quality };
            }
            Some(&byte @ (b'\r' | b' ' | b'\t')) => self.state = State::QualityPadding(byte),
            Some(&byte) => return Err(Problem::QualityByte(byte)),
            None => {}
        }
        cursor.at += rest.len().min(len + 1);
        Ok(self.state == State::Between)
    }
}

/// The name, sequence and length of the record that `text` starts with, if it is all there and as sequencers write it:
/// four lines that end in LF, with a bare `+`. It is quicker than going by lines.
#[inline]
fn usual_fastq(text: &[u8]) -> Option<(&[u8], &[u8], usize)> {
    let title = text.strip_prefix(b"@")?;
    let (name, mut rest) = title.split_at(run_within(title, b'!', b'~'));
    if rest.first() == Some(&b' ') && !name.is_empty() {
        rest = &rest[run_within(rest, b' ', u8::MAX)..];
    }
    let rest = rest.strip_prefix(b"\n")?;
    let (sequence, rest) = rest.split_at(run_within(rest, b'A', b'z'));
    let rest = rest.strip_prefix(b"\n+\n")?;
    let is_whole = run_within(rest, b'!', b'~') == sequence.len() && rest.get(sequence.len()) == Some(&b'\n');
    is_whole.then(|| (name, sequence, text.len() - rest.len() + sequence.len() + 1))
}

/// The first word after the `>`, `@` or `+` that `text` starts with.
pub(crate) fn record_name(text: &[u8]) -> &[u8] {
    let mut title = text.get(1..).unwrap_or_default();
    while let [b' ' | b'\t', rest @ ..] = title {
        title = rest;
    }
    let word = &title[..run_within(title, b'!', u8::MAX)];
    // A header copied from a web page has no-break spaces.
    if word.is_ascii() { word } else { &word[..memmem::find(word, "\u{a0}".as_bytes()).unwrap_or(word.len())] }
}

/// Whether the names on a header and on its `+` line agree. Tools that add or remove a suffix, such as `/1` or a UMI,
/// often change only one of the lines.
fn is_same_read(name: &[u8], other_name: &[u8]) -> bool {
    let suffix = name.strip_prefix(other_name).or_else(|| other_name.strip_prefix(name));
    suffix.is_some_and(|suffix| suffix.first().is_none_or(u8::is_ascii_punctuation))
}

/// The start of a user's text, made safe to print.
pub(crate) fn excerpt(text: &[u8]) -> String {
    const SHOWN: usize = 80;
    let shown = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]).escape_debug().to_string();
    if text.len() > SHOWN { shown + "..." } else { shown }
}

/// Names the kinds of file that are given by mistake.
fn recognise_other_format(head: &[u8]) -> Result<(), Problem> {
    let alignments = "convert it with `samtools fastq`";
    match head {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'>' | b'@', 0, ..] | [0, b'>' | b'@', ..] => Err(Problem::Utf16),
        [b'B', b'A', b'M', 1, ..] => Err(Problem::OtherFormat("BAM", alignments)),
        [b'C', b'R', b'A', b'M', 1..=4, ..] => Err(Problem::OtherFormat("CRAM", alignments)),
        [b'@', b'H', b'D', b'\t', b'V', b'N', ..] => Err(Problem::OtherFormat("SAM", alignments)),
        [b'P', b'K', 3, 4, ..] => Err(Problem::OtherFormat("a ZIP archive", "unpack it first")),
        _ if head.get(256..262) == Some(b"\0ustar") => Err(Problem::OtherFormat("a tar archive", "unpack it first")),
        _ if Codec::of_content(head) != Codec::Plain => {
            Err(Problem::OtherFormat("a file that was compressed twice", "decompress it once first"))
        }
        [byte, ..] if byte.is_ascii_graphic() && !b">@#;".contains(byte) => {
            Err(Problem::UnknownFormat(excerpt(&head[..memchr2(b'\n', b'\r', head).unwrap_or(head.len())])))
        }
        _ => Ok(()),
    }
}

/// The line that `text` starts with, and its length with the line break; `None` if it is not all there yet.
#[inline]
fn whole_line(text: &[u8]) -> Result<Option<(&[u8], usize)>, Problem> {
    let end = memchr2(b'\n', b'\r', text).unwrap_or(text.len());
    match text[end..] {
        _ if end > MAX_HEADER => Err(Problem::LongHeader),
        [b'\n', ..] => Ok(Some((&text[..end], end + 1))),
        [b'\r', b'\n', ..] => Ok(Some((&text[..end], end + 2))),
        [] | [_] => Ok(None),
        _ => Err(Problem::BareReturn),
    }
}

/// How many bytes at the start of `text` lie in `low..=high`. One pass both checks a line and finds its end.
#[inline(always)]
fn run_within(text: &[u8], low: u8, high: u8) -> usize {
    let (vectors, tail) = text.as_chunks::<32>();
    for (index, &vector) in vectors.iter().enumerate() {
        let vector = u8x32::from_array(vector);
        let inside = vector.max(u8x32::splat(low)).min(u8x32::splat(high)).simd_eq(vector).to_bitmask();
        if inside != u32::MAX {
            return index * 32 + inside.trailing_ones() as usize;
        }
    }
    text.len() - tail.len() + tail.iter().take_while(|byte| (low..=high).contains(byte)).count()
}
