//! What the kernels work out from the parameters before they start.

use super::lanes::{LETTER, Window};
use crate::alphabet::NO_CODE;
use crate::{Params, SimdLevel};

/// Where one of an n-mer's words is: in the array of this window, this many positions after the n-mer's own.
#[derive(Clone, Copy, Default)]
pub(super) struct Word {
    pub window: usize,
    pub offset: usize,
}

/// Shifts that, each ANDed in, leave the bits that start a stretch of up to 32 ones.
#[derive(Clone, Copy)]
pub(super) struct Stretch([u32; 5]);

impl Stretch {
    fn of(len: usize) -> Self {
        Self(std::array::from_fn(|step| len.saturating_sub(1 << step).min(1 << step) as u32))
    }

    /// `STEPS` are enough for a stretch of `1 << STEPS`.
    #[inline(always)]
    pub fn starts<const STEPS: usize>(&self, mut bits: u64) -> u64 {
        for shift in &self.0[..STEPS] {
            bits &= bits >> shift;
        }
        bits
    }
}

pub(super) struct Plan {
    pub params: Params,
    pub level: SimdLevel,
    /// Each ASCII byte's code with [`LETTER`] set, or 0.
    pub table: [u8; 128],
    /// Whether the first half of the table, before `@`, is all zeros.
    pub alphabetic: bool,
    /// For DNA with `m` and `s` of at least 16, just two: 16 bases on each strand.
    pub windows: Vec<Window>,
    /// The first and last words of an m-mer, then those of its reverse complement.
    pub mmer: [Word; 4],
    /// The same for an s-mer.
    pub smer: [Word; 4],
    /// The symbols of a k-mer.
    pub symbols: Stretch,
    /// The s-mers of a k-mer.
    pub smers: Stretch,
}

impl Plan {
    pub fn new(params: &Params, level: SimdLevel) -> Self {
        let table = params.alphabet().table().map(|code| if code == NO_CODE { 0 } else { code | LETTER });
        let alphabetic = table[..64] == [0; 64];
        let mut windows = Vec::new();
        let [mmer, smer] = [params.m(), params.s()].map(|n| words(params, n, &mut windows));
        let (symbols, smers) = (Stretch::of(params.k()), Stretch::of(params.smers()));
        Self { params: *params, level, table, alphabetic, windows, mmer, smer, symbols, smers }
    }
}

/// Finds the words of an n-mer, adding the windows that they need.
fn words(params: &Params, n: usize, windows: &mut Vec<Window>) -> [Word; 4] {
    let bits = params.alphabet().bits();
    let spare = 32usize.saturating_sub(n * bits);
    let (low, high) = (u32::MAX >> spare, u32::MAX << spare);
    let tail = (n * bits) as isize - 32;
    let strands = if params.alphabet().both_strands() { 4 } else { 2 };
    let mut words = [Word::default(); 4];
    let fields = [(false, 0, low), (false, tail, high), (true, tail, low), (true, 0, high)];
    for (word, (reverse, start, mask)) in words.iter_mut().zip(fields).take(strands) {
        let offset = start.max(0) as usize / bits;
        let wanted = Window::new(bits, start - (offset * bits) as isize, reverse, mask);
        let window = windows.iter().position(|window| *window == wanted).unwrap_or_else(|| {
            windows.push(wanted);
            windows.len() - 1
        });
        *word = Word { window, offset };
    }
    words
}
