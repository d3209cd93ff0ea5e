//! Cutting the input into tiles.

use std::ops::Range;

use super::lanes::{CHUNK, LEAD};
use super::tile::{POSITIONS, SPAN, Segment, Tile};
use crate::{Packed, Params};

/// What to insert or look up.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Sequence(&'a [u8]),
    Records(&'a [u8], &'a [Range<usize>]),
    Packed(Packed<'a>),
}

/// A packed stream's bytes: up to 7 bits a symbol, and room for a 16-byte load at the last one.
pub(super) const STREAM: usize = LEAD + SPAN + 16;

/// One tile's symbols.
#[repr(align(64))]
pub(super) struct Symbols {
    /// Up to three letters a symbol. A zero follows each record, so that no k-mer spans two.
    pub text: [u8; 3 * (SPAN + CHUNK)],
    pub stream: [u8; STREAM],
    /// The number of symbols, if they came packed and so are already in `stream`.
    pub packed: Option<usize>,
}

impl Symbols {
    pub fn new() -> Self {
        Self { text: [0; 3 * (SPAN + CHUNK)], stream: [0; STREAM], packed: None }
    }
}

/// A place in the input.
pub(super) struct Source<'a> {
    params: &'a Params,
    input: Input<'a>,
    record: usize,
    /// The record's k-mer positions that earlier tiles took.
    done: usize,
}

impl<'a> Source<'a> {
    pub fn new(params: &'a Params, input: Input<'a>) -> Self {
        if let Input::Packed(packed) = input {
            packed.check(params.alphabet().bits());
        }
        Self { params, input, record: 0, done: 0 }
    }

    /// Copies the next tile's symbols and lists its segments. Returns whether there were any.
    pub fn fill(&mut self, symbols: &mut Symbols, tile: &mut Tile) -> bool {
        tile.segments.clear();
        match self.input {
            Input::Sequence(text) => self.fill_text(text, std::slice::from_ref(&(0..text.len())), symbols, tile),
            Input::Records(text, records) => self.fill_text(text, records, symbols, tile),
            Input::Packed(packed) => self.fill_packed(packed, symbols, tile),
        }
        !tile.segments.is_empty()
    }

    fn fill_text(&mut self, text: &[u8], records: &[Range<usize>], symbols: &mut Symbols, tile: &mut Tile) {
        let (k, width) = (self.params.k(), self.params.alphabet().width());
        let mut start = 0;
        while start < POSITIONS && self.record < records.len() {
            let rest = &text[records[self.record].clone()][self.done * width..];
            let left = self.params.positions(rest.len());
            let positions = left.min(POSITIONS - start);
            if positions > 0 {
                let len = (positions + k - 1) * width;
                symbols.text[start * width..][..len].copy_from_slice(&rest[..len]);
                symbols.text[start * width + len] = 0;
                tile.segments.push(Segment { record: self.record, first: self.done, start, positions });
                start += positions + k;
            }
            (self.record, self.done) =
                if positions == left { (self.record + 1, 0) } else { (self.record, self.done + positions) };
        }
        symbols.text[start.min(SPAN) * width..SPAN * width].fill(0);
    }

    fn fill_packed(&mut self, packed: Packed<'_>, symbols: &mut Symbols, tile: &mut Tile) {
        let (k, bits) = (self.params.k(), self.params.alphabet().bits());
        let positions = (packed.len - self.done).saturating_sub(k - 1).min(POSITIONS);
        if positions > 0 {
            let (bytes, len): (&[u8], _) = (bytemuck::cast_slice(packed.words), positions + k - 1);
            // Every tile but the last is full, so each starts on a whole byte.
            let bytes = &bytes[self.done * bits / 8..][..(len * bits).div_ceil(8)];
            symbols.stream[LEAD..][..bytes.len()].copy_from_slice(bytes);
            symbols.packed = Some(len);
            tile.segments.push(Segment { record: 0, first: self.done, start: 0, positions });
            self.done += positions;
        }
    }
}
