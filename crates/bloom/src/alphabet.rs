//! Which letters are symbols, and their codes.

use std::fmt;
use std::str::FromStr;

use crate::error::require;
use crate::{Error, Result};

/// The code of a byte that is no letter.
pub(crate) const NO_CODE: u8 = 0xff;

/// The letters of a sequence. A k-mer holding any other byte is skipped.
///
/// It prints and parses as `dna`, `dna-forward`, `protein`, `triplet` or `custom:LETTERS`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Alphabet {
    /// A, C, G and T or U, in either case. A k-mer and its reverse complement are the same.
    #[default]
    Dna,
    /// The letters of [`Dna`](Self::Dna), on the given strand only.
    DnaForward,
    /// The 20 standard amino acids, with O and U, in either case. B, J, X, Z and `*` are not letters.
    Protein,
    /// Each three bases from the start of a sequence are one symbol, on the given strand only.
    Triplet,
    /// The user's own, from [`Alphabet::custom`].
    Custom(Letters),
}

/// The codes of a custom alphabet's letters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Letters {
    /// Indexed by ASCII byte. The codes in use are `0..symbols`.
    codes: [u8; 128],
    symbols: u8,
}

const fn either_case(letters: &[u8]) -> [u8; 128] {
    let mut codes = [NO_CODE; 128];
    let mut code = 0;
    while code < letters.len() {
        codes[letters[code] as usize] = code as u8;
        codes[letters[code].to_ascii_lowercase() as usize] = code as u8;
        code += 1;
    }
    codes
}

/// In this order a base's code is bits 1 and 2 of its letter, and its complement's code is that XOR 2.
static BASES: [u8; 128] = {
    let mut codes = either_case(b"ACTG");
    codes[b'U' as usize] = 2;
    codes[b'u' as usize] = 2;
    codes
};
static AMINO_ACIDS: [u8; 128] = either_case(b"ACDEFGHIKLMNOPQRSTUVWY");

impl Alphabet {
    /// An alphabet of printable ASCII letters, coded from 0 in the order given: `"ACGTM"`. Commas instead separate
    /// groups whose letters are the same symbol: `"AG,CT"`. A letter covers its other case unless that is listed too.
    pub fn custom(letters: &str) -> Result<Self> {
        require!(
            letters.bytes().all(|letter| letter.is_ascii_graphic()),
            "the alphabet {letters:?} must be printable ASCII, with no spaces"
        );
        let text = letters.as_bytes();
        let groups: Vec<&[u8]> =
            if text.contains(&b',') { text.split(|&byte| byte == b',').collect() } else { text.chunks(1).collect() };
        require!(
            groups.len() >= 2 && groups.iter().all(|group| !group.is_empty()),
            "the alphabet {letters:?} needs at least two symbols, and a letter in each group"
        );
        let mut codes = [NO_CODE; 128];
        for (code, group) in groups.iter().enumerate() {
            for &letter in *group {
                require!(codes[letter as usize] == NO_CODE, "the alphabet {letters:?} lists {} twice", letter as char);
                codes[letter as usize] = code as u8;
            }
        }
        for upper in b'A' as usize..=b'Z' as usize {
            let (lower, listed) = (upper + 32, codes[upper].min(codes[upper + 32]));
            for case in [upper, lower] {
                if codes[case] == NO_CODE {
                    codes[case] = listed;
                }
            }
        }
        Ok(Self::Custom(Letters { codes, symbols: groups.len() as u8 }))
    }

    /// The bits in a symbol's code, from 2 to 7.
    pub fn bits(&self) -> usize {
        match self {
            Self::Dna | Self::DnaForward => 2,
            Self::Protein => 5,
            Self::Triplet => 6,
            Self::Custom(letters) => (letters.symbols.next_power_of_two().ilog2() as usize).max(2),
        }
    }

    /// The number of different symbols.
    pub fn symbols(&self) -> usize {
        match self {
            Self::Dna | Self::DnaForward => 4,
            Self::Protein => 22,
            Self::Triplet => 64,
            Self::Custom(letters) => letters.symbols.into(),
        }
    }

    /// The bytes of text in one symbol: 3 for triplets, otherwise 1.
    pub fn width(&self) -> usize {
        if matches!(self, Self::Triplet) { 3 } else { 1 }
    }

    /// Whether a k-mer and its reverse complement are the same.
    pub fn both_strands(&self) -> bool {
        matches!(self, Self::Dna)
    }

    /// The code of one letter. For triplets this is a base's code, and the first base is a symbol's lowest two bits.
    pub fn code(&self, letter: u8) -> Option<u8> {
        self.table().get(letter as usize).copied().filter(|&code| code != NO_CODE)
    }

    /// The code of each whole symbol of a sequence, or `None` where it holds a byte that is no letter.
    pub fn encode<'a>(&'a self, sequence: &'a [u8]) -> impl ExactSizeIterator<Item = Option<u8>> + 'a {
        let symbol = |letters: &[u8]| letters.iter().rev().try_fold(0, |high, &low| Some(high << 2 | self.code(low)?));
        sequence.chunks_exact(self.width()).map(symbol)
    }

    /// Packs a sequence into the words of a [`Packed`]. Every byte must be a letter.
    pub fn pack(&self, sequence: &[u8]) -> Result<Vec<u64>> {
        let (codes, bits) = (self.encode(sequence), self.bits());
        let mut words = vec![0; (codes.len() * bits).div_ceil(64)];
        for (index, code) in codes.enumerate() {
            let code = code.ok_or_else(|| {
                Error::Invalid(format!("symbol {index} is not in the {self} alphabet: split the sequence there"))
            })?;
            let (word, shift) = (index * bits / 64, index * bits % 64);
            words[word] |= u64::from(code) << shift;
            if shift + bits > 64 {
                words[word + 1] = u64::from(code) >> (64 - shift);
            }
        }
        Ok(words)
    }

    /// The code of each ASCII byte, or [`NO_CODE`].
    pub(crate) fn table(&self) -> &[u8; 128] {
        match self {
            Self::Dna | Self::DnaForward | Self::Triplet => &BASES,
            Self::Protein => &AMINO_ACIDS,
            Self::Custom(letters) => &letters.codes,
        }
    }

    /// The custom alphabet with this [`table`](Self::table), if there is one.
    pub(crate) fn from_table(codes: &[u8; 128]) -> Option<Self> {
        Self::custom(&groups(codes)).ok().filter(|alphabet| alphabet.table() == codes)
    }
}

/// Spells a table as [`Alphabet::custom`] takes it.
fn groups(codes: &[u8; 128]) -> String {
    let implied = |letter: u8| letter.is_ascii_lowercase() && codes[letter as usize] == codes[letter as usize - 32];
    let group = |code: u8| -> String {
        (0..128).filter(|&letter| codes[letter as usize] == code && !implied(letter)).map(char::from).collect()
    };
    let groups: Vec<String> = (0..128).map(group).take_while(|group| !group.is_empty()).collect();
    groups.join(if groups.iter().all(|group| group.len() == 1) { "" } else { "," })
}

impl fmt::Display for Alphabet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dna => f.pad("dna"),
            Self::DnaForward => f.pad("dna-forward"),
            Self::Protein => f.pad("protein"),
            Self::Triplet => f.pad("triplet"),
            Self::Custom(letters) => f.pad(&format!("custom:{}", groups(&letters.codes))),
        }
    }
}

impl FromStr for Alphabet {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if let Some(letters) = name.strip_prefix("custom:") {
            return Self::custom(letters);
        }
        let named = [Self::Dna, Self::DnaForward, Self::Protein, Self::Triplet];
        named.into_iter().find(|alphabet| alphabet.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::Invalid(format!(
                "no alphabet is called {name:?}: use dna, dna-forward, protein, triplet or custom:LETTERS"
            ))
        })
    }
}

/// Symbol codes packed end to end: with `b` bits a symbol, symbol `i` starts at bit `i * b % 64` of word `i * b / 64`.
#[derive(Clone, Copy, Debug)]
pub struct Packed<'a> {
    /// The codes, as from [`Alphabet::pack`].
    pub words: &'a [u64],
    /// The number of symbols.
    pub len: usize,
}

impl Packed<'_> {
    #[track_caller]
    pub(crate) fn check(&self, bits: usize) {
        let room = self.words.len() * 64 / bits;
        assert!(self.len <= room, "{} packed words hold {room} symbols, not {}", self.words.len(), self.len);
    }
}
