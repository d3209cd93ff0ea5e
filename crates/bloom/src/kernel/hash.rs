//! The passes that turn a tile's symbols into runs and s-mer bits. Each hashes every m-mer or s-mer once.

use bytemuck::cast;

use super::lanes::{CHUNK, LEAD, LETTER, Lanes, ODD_WORDS, SPOT_WORDS, prefetch};
use super::plan::{Plan, Word};
use super::source::{STREAM, Symbols};
use super::tile::{POSITIONS, Row, Run, SPAN, Tile};
use crate::Block;
use crate::reference::{ORDER_FIRST, ORDER_LAST, ORDER_OFFSET, SMER_FIRST, SMER_LAST, block_index};

/// Prefetches the previous tile's blocks in bursts from within the passes, so that memory works while they do.
pub(super) struct Ahead<'a> {
    blocks: *const Block,
    runs: &'a [Run],
}

impl<'a> Ahead<'a> {
    /// A prefetch that misses the TLB holds up the instructions after it, and a burst lets several share that wait.
    const BURST: usize = 6;

    pub fn new(blocks: *const Block, runs: &'a [Run]) -> Self {
        Self { blocks, runs }
    }

    /// Called for each chunk of a pass. Over all the passes it comes to about one prefetch for each run.
    #[inline(always)]
    fn step(&mut self, chunk: usize) {
        if chunk % Self::BURST == 2
            && let Some((burst, rest)) = self.runs.split_at_checked(Self::BURST)
        {
            self.fetch(burst);
            self.runs = rest;
        }
    }

    #[inline(always)]
    pub fn finish(&self) {
        self.fetch(self.runs);
    }

    #[inline(always)]
    fn fetch(&self, runs: &[Run]) {
        for run in runs {
            prefetch(self.blocks.wrapping_add(run.block as usize));
        }
    }
}

/// The arrays that a tile needs only while it is hashed. Values past the tile's symbols are stale, and reach only
/// skipped k-mers.
pub(super) struct Hasher {
    pub symbols: Symbols,
    codes: [[u8; CHUNK]; 3 * SPAN / CHUNK],
    /// The packed stream with each byte's four bases reversed and complemented.
    reversed: [u8; STREAM],
    /// One row for each of the plan's windows.
    windows: Vec<Row>,
    orders: [Row; 2],
}

impl Hasher {
    pub fn new(plan: &Plan) -> Self {
        Self {
            symbols: Symbols::new(),
            codes: [[0; CHUNK]; 3 * SPAN / CHUNK],
            reversed: [0; STREAM],
            windows: vec![Row::ZERO; plan.windows.len()],
            orders: [Row::ZERO; 2],
        }
    }

    /// Completes a tile whose segments and symbols are filled in, for a filter of `blocks` blocks.
    #[inline(always)]
    pub fn hash(&mut self, lanes: impl Lanes, plan: &Plan, blocks: u32, tile: &mut Tile, mut ahead: Ahead<'_>) {
        let ahead = &mut ahead;
        let words = tile.segments.last().map_or(0, |last| last.start + last.positions).div_ceil(64);
        let chunks = 2 * words.min(POSITIONS / 64) + 1;
        let letters = match self.symbols.packed {
            Some(len) => {
                std::array::from_fn(|chunk| !(u64::MAX << len.saturating_sub(chunk * CHUNK).min(CHUNK)) as u32)
            }
            None => self.pack(lanes, plan, chunks),
        };
        for (word, valid) in tile.valid.0[..POSITIONS / 64].iter_mut().enumerate() {
            let half = |at: usize| plan.symbols.starts::<5>(cast([letters[at], letters[at + 1]])) as u32;
            *valid = cast([half(2 * word), half(2 * word + 1)]);
        }
        self.cut_windows(lanes, plan, chunks, ahead);
        if plan.params.alphabet().both_strands() {
            self.hash_words::<true>(plan, chunks, tile, ahead);
        } else {
            self.hash_words::<false>(plan, chunks, tile, ahead);
        }
        let least = slide_minimum(&mut self.orders, plan.params.window(), chunks, ahead);
        ahead.finish();
        list_runs(lanes, least, chunks / 2, blocks, tile);
    }

    /// Packs the text into the stream, and returns a bit for each symbol that is made of letters.
    #[inline(always)]
    fn pack(&mut self, lanes: impl Lanes, plan: &Plan, chunks: usize) -> [u32; SPAN / CHUNK] {
        let (bits, width) = (plan.params.alphabet().bits(), plan.params.alphabet().width());
        for (codes, text) in self.codes[..chunks * width].iter_mut().zip(self.symbols.text.as_chunks().0) {
            *codes = lanes.look_up(&plan.table, plan.alphabetic, text);
        }
        if width == 3 {
            for chunk in 0..chunks {
                let bases: [[u8; 3]; CHUNK] =
                    cast([self.codes[3 * chunk], self.codes[3 * chunk + 1], self.codes[3 * chunk + 2]]);
                for (code, [a, b, c]) in self.codes[chunk].iter_mut().zip(bases) {
                    *code = a & b & c & LETTER | a & 3 | b << 2 | c << 4;
                }
            }
        }
        let mut letters = [0; SPAN / CHUNK];
        let mut eights = [0u64; SPAN / 8];
        for (letters, codes) in letters.iter_mut().zip(&self.codes[..chunks]) {
            *letters = lanes.letters(codes);
        }
        for (eight, codes) in eights.iter_mut().zip(self.codes[..chunks].as_flattened().as_chunks().0) {
            let x = u64::from_le_bytes(*codes);
            let x = x & 0x007f_007f_007f_007f | (x & 0x7f00_7f00_7f00_7f00) >> (8 - bits);
            let x = x & 0x0000_ffff_0000_ffff | (x & 0xffff_0000_ffff_0000) >> (16 - 2 * bits);
            *eight = x & 0xffff_ffff | x >> 32 << (4 * bits);
        }
        if bits == 2 {
            for (pair, eight) in self.symbols.stream[LEAD..].as_chunks_mut().0.iter_mut().zip(eights) {
                *pair = (eight as u16).to_le_bytes();
            }
        } else {
            for (index, eight) in eights[..4 * chunks].iter().enumerate() {
                self.symbols.stream[LEAD + index * bits..][..8].copy_from_slice(&eight.to_le_bytes());
            }
        }
        letters
    }

    #[inline(always)]
    fn cut_windows(&mut self, lanes: impl Lanes, plan: &Plan, chunks: usize, ahead: &mut Ahead<'_>) {
        if plan.params.alphabet().both_strands() {
            for (reversed, bases) in self.reversed.iter_mut().zip(&self.symbols.stream[..SPAN / 4 + 24]) {
                let pairs = bases.rotate_left(4);
                *reversed = (pairs >> 2 & 0x33 | (pairs & 0x33) << 2) ^ 0xaa;
            }
        }
        for (&window, row) in plan.windows.iter().zip(&mut self.windows) {
            let stream = if window.reverse { &self.reversed } else { &self.symbols.stream };
            let bits = window.bits % 8;
            for chunk in 0..chunks.min(SPAN / CHUNK) {
                ahead.step(chunk);
                let bytes = &stream[4 * chunk * bits..][..3 * 7 + 16];
                for part in 0..4 {
                    let bytes = bytes[part * bits..][..16].try_into().expect("the slice has 16 bytes");
                    row.set(chunk * CHUNK + 8 * part, lanes.cut(&window, bytes));
                }
            }
        }
    }

    #[inline(always)]
    fn hash_words<const BOTH: bool>(&mut self, plan: &Plan, chunks: usize, tile: &mut Tile, ahead: &mut Ahead<'_>) {
        let mmers = Words::new(&self.windows, plan.mmer);
        let last_factor = if plan.params.m() * plan.params.alphabet().bits() > 32 { ORDER_LAST } else { 0 };
        for chunk in 0..chunks.min(SPAN / CHUNK) {
            ahead.step(chunk);
            self.orders[0].set(chunk * CHUNK, orders::<BOTH>(mmers.chunk(chunk), last_factor));
        }
        let smers = Words::new(&self.windows, plan.smer);
        match plan.params.hashes() {
            4 => hash_smers::<BOTH, 4>(smers, chunks, &mut tile.spots, ahead),
            8 => hash_smers::<BOTH, 8>(smers, chunks, &mut tile.spots, ahead),
            12 => hash_smers::<BOTH, 12>(smers, chunks, &mut tile.spots, ahead),
            _ => hash_smers::<BOTH, 16>(smers, chunks, &mut tile.spots, ahead),
        }
    }
}

/// The first and last words of every n-mer, then those of its reverse complement.
#[derive(Clone, Copy)]
struct Words<'a>([&'a [u32; SPAN]; 4]);

impl<'a> Words<'a> {
    #[inline(always)]
    fn new(windows: &'a [Row], words: [Word; 4]) -> Self {
        let at = |word: usize| windows[words[word].window].at(words[word].offset);
        Self([at(0), at(1), at(2), at(3)])
    }

    #[inline(always)]
    fn chunk(self, chunk: usize) -> [&'a [u32; CHUNK]; 4] {
        let at = |word: usize| &self.0[word].as_chunks().0[chunk];
        [at(0), at(1), at(2), at(3)]
    }
}

/// [`reference::order`](crate::reference::order) of a chunk of m-mers.
#[inline(always)]
fn orders<const BOTH: bool>(words: [&[u32; CHUNK]; 4], last_factor: u32) -> [u32; CHUNK] {
    let mut orders = [0; CHUNK];
    for (lane, order) in orders.iter_mut().enumerate() {
        let strand = |at: usize| {
            let rest = words[at + 1][lane].wrapping_mul(last_factor).wrapping_add(ORDER_OFFSET);
            words[at][lane].wrapping_mul(ORDER_FIRST).wrapping_add(rest)
        };
        *order = if BOTH { strand(0).max(strand(2)) } else { strand(0) };
    }
    orders
}

/// [`reference::smer_hash`](crate::reference::smer_hash) of every s-mer, as spots. A 64-bit lane holds two
/// neighbouring s-mers' words going in and their spots coming out, so nothing crosses lanes.
#[inline(always)]
fn hash_smers<const BOTH: bool, const H: usize>(
    smers: Words<'_>,
    chunks: usize,
    spots: &mut [Row],
    ahead: &mut Ahead<'_>,
) {
    const PAIRS: usize = CHUNK / 2;
    let spots = &mut spots[..H / 4];
    for chunk in 0..chunks.min(SPAN / CHUNK) {
        ahead.step(chunk);
        let [a, b, c, d] = smers.chunk(chunk);
        let words: [[u64; PAIRS]; 4] = [cast(*a), cast(*b), cast(*c), cast(*d)];
        let mut rounds = [[0u64; PAIRS]; 4];
        for pair in 0..PAIRS {
            let products = |at: usize| {
                let (first, last) = (words[at][pair] ^ twice(SMER_FIRST), words[at + 1][pair] ^ twice(SMER_LAST));
                [(first & 0xffff_ffff) * (last & 0xffff_ffff), (first >> 32) * (last >> 32)]
            };
            let (forward, reverse) = (products(0), if BOTH { products(2) } else { [0; 2] });
            let (even, odd) = (forward[0].wrapping_add(reverse[0]), forward[1].wrapping_add(reverse[1]));
            for (round, pairs) in rounds[..H / 4].iter_mut().enumerate() {
                pairs[pair] = spot_pair::<H>(even ^ even >> 40, odd ^ odd >> 40, round);
            }
        }
        for (row, pairs) in spots.iter_mut().zip(rounds) {
            row.set::<CHUNK>(chunk * CHUNK, cast(pairs));
        }
    }
}

#[inline(always)]
const fn twice(word: u32) -> u64 {
    word as u64 * 0x1_0000_0001
}

/// The spots of hashes `4 * round` to `4 * round + 3`, for two s-mers.
#[inline(always)]
fn spot_pair<const H: usize>(even: u64, odd: u64, round: usize) -> u64 {
    let mut pair = twice(ODD_WORDS);
    if H == 4 {
        let (even, odd) = (even & twice(0x003f_003f), odd & twice(0x003f_003f));
        return pair | (even | even >> 24) & 0xffff_ffff | (odd << 32 | odd << 8) & !0xffff_ffff;
    }
    for (byte, word) in SPOT_WORDS.into_iter().enumerate() {
        let position = |hash| u64::from(Block::bit_position(hash, 4 * round + word, H));
        pair |= (position(even) | position(odd) << 32) << (8 * byte);
    }
    pair
}

/// The least of each `window` orders in the first row. Every pass covers up to four times as many as the last.
#[inline(always)]
fn slide_minimum<'a>(rows: &'a mut [Row; 2], window: usize, chunks: usize, ahead: &mut Ahead<'_>) -> &'a Row {
    let [mut from, mut to] = rows.each_mut();
    let mut covered = 1;
    while covered < window {
        let reach = window.min(4 * covered) - covered;
        let parts = Words([from.at(0), from.at(covered.min(reach)), from.at((2 * covered).min(reach)), from.at(reach)]);
        for chunk in 0..chunks.min(SPAN / CHUNK) {
            ahead.step(chunk);
            let [a, b, c, d] = parts.chunk(chunk);
            let three = lesser(lesser(*a, *b), *d);
            to.set(chunk * CHUNK, if reach > 2 * covered { lesser(three, *c) } else { three });
        }
        std::mem::swap(&mut from, &mut to);
        covered += reach;
    }
    from
}

/// Takes its arrays by value: with references the compiler fears overlap, and goes through the stack.
#[inline(always)]
fn lesser(mut these: [u32; CHUNK], those: [u32; CHUNK]) -> [u32; CHUNK] {
    for lane in 0..CHUNK {
        these[lane] = these[lane].min(those[lane]);
    }
    these
}

/// Lists the runs in the first `words` words of valid k-mers.
#[inline(always)]
fn list_runs(lanes: impl Lanes, least: &Row, words: usize, blocks: u32, tile: &mut Tile) {
    // All the edges are found first, so that the mispredicted end of each word's loop below is settled early.
    let mut edges = [(0, 0); POSITIONS / 64];
    for (word, (edges, &valid)) in edges.iter_mut().zip(&tile.valid.0[..words]).enumerate() {
        let at = 64 * word;
        let low = lanes.differences(least.at(at), least.at(at + 1));
        let high = lanes.differences(least.at(at + CHUNK), least.at(at + CHUNK + 1));
        let joined = !(u64::from(high) << 32 | u64::from(low)) & valid & valid >> 1;
        *edges = (valid & !(joined << 1), valid & !joined);
    }
    let mut count = 0;
    for (word, (mut starts, mut ends)) in edges.into_iter().enumerate() {
        let at = 64 * word;
        let (least, runs) = (least.at::<64>(at), &mut tile.runs[count..][..starts.count_ones() as usize]);
        count += runs.len();
        for run in runs {
            let (first, last) = (starts.trailing_zeros() as usize % 64, ends.trailing_zeros() as usize);
            let block = block_index(least[first], blocks) as u32;
            *run = Run { block, start: (at + first) as u16, kmers: (last + 1 - first) as u16 };
            (starts, ends) = (starts & (starts - 1), ends & (ends - 1));
        }
    }
    tile.run_count = count;
}
