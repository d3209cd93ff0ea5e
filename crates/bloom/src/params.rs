//! The parameters that, with the block count, fix a k-mer filter's bits.

use std::ops::Range;

use crate::error::{require, same};
use crate::{Alphabet, Result};

/// A checked set of k-mer filter parameters. The default is DNA on both strands with k = 31.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Params {
    alphabet: Alphabet,
    k: u8,
    s: u8,
    m: u8,
    hashes: u8,
}

impl Params {
    /// K-mers of `k` symbols are stored as their s-mers, with `hashes` bits each, in the block that the least of their
    /// m-mers picks. A k-mer has at most 64 bits, `s` and `m` are at most `k`, and `hashes` is 4, 8, 12 or 16.
    pub fn new(alphabet: Alphabet, k: usize, s: usize, m: usize, hashes: usize) -> Result<Self> {
        let longest = 64 / alphabet.bits();
        require!((1..=longest).contains(&k), "k is {k}, but must be from 1 to {longest} for the {alphabet} alphabet");
        require!((1..=k).contains(&s), "s is {s}, but must be from 1 to k, which is {k}");
        require!((1..=k).contains(&m), "m is {m}, but must be from 1 to k, which is {k}");
        require!(matches!(hashes, 4 | 8 | 12 | 16), "the hash count is {hashes}, but must be 4, 8, 12 or 16");
        Ok(Self { alphabet, k: k as u8, s: s as u8, m: m as u8, hashes: hashes as u8 })
    }

    /// As [`new`](Self::new), with each missing value chosen to suit the alphabet and the values given.
    pub fn with_defaults(
        alphabet: Alphabet,
        k: Option<usize>,
        s: Option<usize>,
        m: Option<usize>,
        hashes: Option<usize>,
    ) -> Result<Self> {
        let k = k.unwrap_or(62 / alphabet.bits());
        let symbols_for = |bits: f64| (bits / (alphabet.symbols() as f64).log2()).ceil() as usize;
        // Shorter s-mers occur in a large reference by chance, and shorter minimizers crowd into few blocks.
        let s = s.unwrap_or(k.saturating_sub(3).max(symbols_for(36.0)).min(k));
        let m = m.unwrap_or(symbols_for(42.0).min(k.saturating_sub(4)).max(symbols_for(30.0)).min(k));
        Self::new(alphabet, k, s, m, hashes.unwrap_or(4))
    }

    /// The letters.
    pub fn alphabet(&self) -> &Alphabet {
        &self.alphabet
    }

    /// The symbols in a k-mer.
    pub fn k(&self) -> usize {
        self.k.into()
    }

    /// The symbols in an s-mer.
    pub fn s(&self) -> usize {
        self.s.into()
    }

    /// The symbols in a minimizer.
    pub fn m(&self) -> usize {
        self.m.into()
    }

    /// The bits that one s-mer sets: H.
    pub fn hashes(&self) -> usize {
        self.hashes.into()
    }

    /// The m-mers in a k-mer: w.
    pub fn window(&self) -> usize {
        self.k() - self.m() + 1
    }

    /// The s-mers in a k-mer.
    pub(crate) fn smers(&self) -> usize {
        self.k() - self.s() + 1
    }

    /// The k-mer positions in a sequence of `len` bytes, skipped ones included.
    #[inline]
    pub fn positions(&self, len: usize) -> usize {
        // A division by a constant is much the faster, and this runs for every record.
        let symbols = if self.alphabet.width() == 3 { len / 3 } else { len };
        symbols.saturating_sub(self.k() - 1)
    }

    /// The bytes that neighbouring pieces of a sequence must share for each k-mer to be in exactly one of them.
    /// A piece must also start at a multiple of [`Alphabet::width`].
    pub fn overlap(&self) -> usize {
        (self.k() - 1) * self.alphabet.width()
    }

    /// Splits a record's byte range into overlapping pieces of at most `kmers` k-mer positions.
    /// Each k-mer is in exactly one piece, so the pieces' [`Hits`](crate::Hits) add up to the record's.
    ///
    /// # Panics
    ///
    /// If `kmers` is 0.
    pub fn pieces(&self, record: Range<usize>, kmers: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (width, overlap, positions) = (self.alphabet.width(), self.overlap(), self.positions(record.len()));
        (0..positions).step_by(kmers).map(move |first| {
            let start = record.start + first * width;
            start..start + kmers.min(positions - first) * width + overlap
        })
    }

    /// Names the first parameter that differs.
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        same("alphabet", self.alphabet, other.alphabet)?;
        same("k", self.k, other.k)?;
        same("s", self.s, other.s)?;
        same("m", self.m, other.m)?;
        same("hash count", self.hashes, other.hashes)
    }
}

impl Default for Params {
    fn default() -> Self {
        Self::with_defaults(Alphabet::Dna, None, None, None, None).expect("the default parameters are valid")
    }
}
