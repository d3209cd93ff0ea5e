//! The steps that a compiler cannot vectorise by itself, with their portable versions.

use crate::Block;

/// The positions that a pass handles at a time.
pub(super) const CHUNK: usize = 32;
/// The bit that marks a code as a letter's.
pub(super) const LETTER: u8 = 0x80;
/// The bytes before the first symbol in a packed stream, as the last word of a short n-mer starts before it.
pub(super) const LEAD: usize = 4;
/// The s-mers that one probe covers. With the default parameters only a repeat makes a longer run.
pub(super) const GROUP: usize = 16;

/// Four of an s-mer's bits, a byte each, in the words [`SPOT_WORDS`]. A byte is a position in its half of the block.
pub(super) type Spots = u32;
/// This order is the cheapest to gather from a hash.
pub(super) const SPOT_WORDS: [usize; 4] = [0, 2, 1, 3];
/// What turns four positions in words into [`Spots`].
pub(super) const ODD_WORDS: Spots = 0x4040_0000;

/// Cuts 32 bits from a packed stream for each of eight positions in a row, as `(low >> right | high << left) & mask`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Window {
    /// The bits in a symbol, and so the bytes in eight.
    pub bits: usize,
    /// The bit of the stream at which the first position's window starts.
    pub start: usize,
    /// Whether it reads the stream of reverse-complemented bytes, from the top down.
    pub reverse: bool,
    /// The stream bytes that make up each position's `low`. An index of 0x80 gives zero.
    pub low: [[u8; 4]; 8],
    pub high: [[u8; 4]; 8],
    pub right: [u32; 8],
    pub left: [u32; 8],
    pub mask: u32,
}

impl Window {
    /// The window that starts `start` bits after each position's symbol.
    pub fn new(bits: usize, start: isize, reverse: bool, mask: u32) -> Self {
        let start = (8 * LEAD).wrapping_add_signed(start);
        let mut window =
            Self { bits, start, reverse, low: [[0; 4]; 8], high: [[0; 4]; 8], right: [0; 8], left: [0; 8], mask };
        for lane in 0..8 {
            let bit = start + lane * bits;
            let (at, shift) = ((bit / 8) as u8, bit as u32 % 8);
            (window.low[lane], window.right[lane], window.high[lane], window.left[lane]) = if reverse {
                ([at + 4, 0x80, 0x80, 0x80], 8 - shift, [at + 3, at + 2, at + 1, at], shift)
            } else {
                ([at, at + 1, at + 2, at + 3], shift, [0x80, 0x80, 0x80, at + 4], 8 - shift)
            };
        }
        window
    }
}

/// One instruction set's versions of the steps.
pub(super) trait Lanes: Copy {
    /// Looks each byte up in `table`, whose first half is zeros if it is `alphabetic`. Non-ASCII bytes give zero.
    fn look_up(self, table: &[u8; 128], alphabetic: bool, text: &[u8; CHUNK]) -> [u8; CHUNK];

    /// One bit for each code: whether it has [`LETTER`] set.
    fn letters(self, codes: &[u8; CHUNK]) -> u32;

    /// The window at eight positions, whose stream starts with `bytes`.
    fn cut(self, window: &Window, bytes: &[u8; 16]) -> [u32; 8];

    /// One bit for each position: whether the two values differ.
    fn differences(self, these: &[u32; CHUNK], those: &[u32; CHUNK]) -> u32;

    /// One bit for each of the first `count` s-mers: whether the block has its spots. Higher bits are arbitrary,
    /// up to bit 15.
    fn present(self, block: &Block, spots: &[Spots; GROUP], count: usize) -> u32;

    /// ORs the spots of the first `count` s-mers into `masks`.
    fn add_spots(self, masks: &mut [u64; 4], spots: &[Spots; GROUP], count: usize);
}

/// Starts to load the cache line at any address. On x86-64 it goes only as far as the L2 cache, which can have many
/// more misses in flight than the L1 can.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch reads nothing and cannot fault, and every x86-64 CPU has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    // SAFETY: a prefetch reads nothing and cannot fault.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Lanes for Portable {
    #[inline(always)]
    fn look_up(self, table: &[u8; 128], _: bool, text: &[u8; CHUNK]) -> [u8; CHUNK] {
        let mut codes = *text;
        for code in &mut codes {
            *code = table[usize::from(*code % 128)] & (*code >> 7).wrapping_sub(1);
        }
        codes
    }

    #[inline(always)]
    fn letters(self, codes: &[u8; CHUNK]) -> u32 {
        // The product gathers the top bits of eight bytes into its own top byte.
        let gather = |eight: u64| ((eight & 0x8080_8080_8080_8080).wrapping_mul(0x0002_0408_1020_4081) >> 56) as u8;
        u32::from_le_bytes(bytemuck::cast::<_, [u64; 4]>(*codes).map(gather))
    }

    #[inline(always)]
    fn cut(self, window: &Window, bytes: &[u8; 16]) -> [u32; 8] {
        let mut words = [0; 8];
        if window.reverse {
            // Only DNA has a reverse, and its eight windows lie within 64 bits.
            let stream = (u128::from_be_bytes(*bytes) << window.start >> 64) as u64;
            for (lane, word) in words.iter_mut().enumerate() {
                *word = (stream >> (32 - 2 * lane)) as u32 & window.mask;
            }
        } else {
            let mut stream = u128::from_le_bytes(*bytes) >> window.start;
            for word in &mut words {
                *word = stream as u32 & window.mask;
                stream >>= window.bits % 8;
            }
        }
        words
    }

    #[inline(always)]
    fn differences(self, these: &[u32; CHUNK], those: &[u32; CHUNK]) -> u32 {
        (0..CHUNK).fold(0, |bits, lane| bits | u32::from(these[lane] != those[lane]) << lane)
    }

    #[inline(always)]
    fn present(self, block: &Block, spots: &[Spots; GROUP], count: usize) -> u32 {
        spots[..count].iter().rev().fold(0, |bits, spots| {
            let each = SPOT_WORDS.iter().zip(spots.to_le_bytes());
            bits << 1 | each.fold(1, |all, (&word, spot)| all & (block.0[word] >> (spot % 64)) as u32)
        })
    }

    #[inline(always)]
    fn add_spots(self, masks: &mut [u64; 4], spots: &[Spots; GROUP], count: usize) {
        for spots in &spots[..count] {
            for (&word, spot) in SPOT_WORDS.iter().zip(spots.to_le_bytes()) {
                masks[word] |= 1 << (spot % 64);
            }
        }
    }
}
