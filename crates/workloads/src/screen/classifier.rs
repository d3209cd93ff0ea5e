//! Decides what is kept, and words the table of hits.

use rankwire_bloom::{Hits, MatchRule};

use super::Totals;

pub(super) const TABLE_HEADER: &[u8] = b"name\tmate\tlength\tkmers\thits\tmatched\tkept\n";

/// A whole read's result.
#[derive(Clone, Copy)]
pub(super) struct Read<'a> {
    /// Left empty where there is no table.
    pub(super) name: &'a [u8],
    pub(super) bases: u64,
    pub(super) hits: Hits,
}

pub(super) struct ReadClassifier {
    pub(super) rule: MatchRule,
    pub(super) deplete: bool,
    /// Whether only the verdicts are wanted, and not the counts behind them.
    pub(super) stop_early: bool,
    /// The reads in a unit.
    pub(super) mates: usize,
}

impl ReadClassifier {
    /// Whether to keep a single read or a pair. Adds it to the totals, and to the table if there is one.
    #[inline]
    pub(super) fn classify_unit<'a>(
        &self,
        unit: impl Iterator<Item = Read<'a>> + Clone,
        totals: &mut Totals,
        mut table: Option<&mut Vec<u8>>,
    ) -> bool {
        let kept = unit.clone().any(|read| self.rule.matches(read.hits)) != self.deplete;
        for (mate, read) in (1..).zip(unit) {
            let (records_out, Hits { hits, kmers }) = (u64::from(kept), read.hits);
            let (bases_in, bases_out) = (read.bases, read.bases * records_out);
            *totals += Totals { records_in: 1, records_out, bases_in, bases_out, kmers, kmer_hits: hits };
            if let Some(table) = &mut table {
                write_row(
                    table,
                    read.name,
                    [mate, bases_in, kmers, hits, self.rule.matches(read.hits).into(), records_out],
                );
            }
        }
        kept
    }
}

fn write_row(table: &mut Vec<u8>, name: &[u8], numbers: [u64; 6]) {
    // A spreadsheet would run such a name as a formula, or take the lines after it into a quotation. An apostrophe
    // marks it as text. A name's own apostrophe gets one too, so that dropping the first always gives the name back.
    if let [b'=' | b'+' | b'-' | b'@' | b'"' | b'\'', ..] = name {
        table.push(b'\'');
    }
    table.extend_from_slice(name);
    for number in numbers {
        table.push(b'\t');
        table.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    }
    table.push(b'\n');
}
