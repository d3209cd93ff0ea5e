//! Tells whether two reads are mates, and whether a file holds pairs.

use super::parser::record_name;

/// How reads form pairs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Pairing {
    #[default]
    Single,
    /// Each read is followed by its mate, which must have a matching name.
    Named,
    /// Each read is followed by its mate, whatever its name.
    Unchecked,
}

impl Pairing {
    /// How many records are kept or dropped together.
    pub(crate) fn mates(self) -> usize {
        if self == Self::Single { 1 } else { 2 }
    }
}

/// Whether two names are the same, apart from a mate suffix such as `/1` and `/2`, `.1` and `.2`, or `_R1` and `_R2`.
/// A UMI or another tag may follow the suffix.
pub(super) fn are_mates(first: &[u8], second: &[u8]) -> bool {
    first == second || find_mate_number(first, second).is_some()
}

/// The index of the byte that tells two mates' names apart, if they differ as mates' names do.
fn find_mate_number(first: &[u8], second: &[u8]) -> Option<usize> {
    let index = match (first, second) {
        // The usual case, which one `memcmp` decides.
        ([stem @ .., _], [other_stem @ .., _]) if stem == other_stem => stem.len(),
        _ => first.iter().zip(second).position(|(ours, theirs)| ours != theirs)?,
    };
    let (stem, tags) = (&first[..index], (&first[index + 1..], &second[index + 1..]));
    let is_mate_suffix = match (stem, (first[index], second[index])) {
        // Instruments that number their index reads too give mates such as /1 and /3.
        ([.., b'/'], (ours @ b'1'..=b'4', theirs @ b'1'..=b'4')) => ours != theirs,
        // Other numbers may count the reads: `SRR1.3` is not the mate of `SRR1.4`.
        (
            [.., b'.' | b'_' | b'-' | b':' | b'/' | b'#'] | [.., b'.' | b'_' | b'-' | b':' | b'/', b'R'],
            (b'1', b'2') | (b'2', b'1') | (b'f', b'r') | (b'F', b'R'),
        ) => true,
        _ => false,
    };
    // Other numbers inside a name are lanes, coordinates, or wells as in PacBio's `movie/1/ccs`.
    let are_tags_valid = || match tags {
        ([], []) => true,
        (ours, theirs) if is_umi(ours) && is_umi(theirs) => ours == theirs || is_explicit_suffix(stem),
        (ours @ [separator, ..], theirs) => {
            ours == theirs && is_explicit_suffix(stem) && separator.is_ascii_punctuation() && *separator != b'/'
        }
        _ => false,
    };
    (is_mate_suffix && are_tags_valid()).then_some(index)
}

/// Whether a number after `stem` can only be a mate's, unlike that of `contig_1` or `SRR1.1`.
fn is_explicit_suffix(stem: &[u8]) -> bool {
    matches!(stem, [.., b'/' | b'R'])
}

/// Whether `tag` is a separator and then bases, such as `_ACGT` or `:ACGT+TTGA`.
fn is_umi(tag: &[u8]) -> bool {
    matches!(tag, [separator, _, ..] if separator.is_ascii_punctuation())
        && tag.iter().all(|byte| byte.is_ascii_punctuation() || b"ACGTN".contains(byte))
}

/// How two consecutive headers show that they are a first read's and its mate's.
#[derive(Clone, Copy, PartialEq)]
enum PairEvidence {
    /// `/1` and `/2`, `_R1` and `_R2`, or Casava's `1:N:0` and `2:N:0`.
    Explicit,
    /// Equal names, or suffixes such as `.1` and `.2`. Single reads may have those too.
    Ambiguous,
}

/// The name, and the first word after it.
fn split_header(header: &[u8]) -> (&[u8], &[u8]) {
    let mut words = header[1..].split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    (record_name(header), words.nth(1).unwrap_or_default())
}

fn find_pair_evidence(first: &[u8], second: &[u8]) -> Option<PairEvidence> {
    let compare_words = |first: &[u8], second: &[u8]| {
        let index = find_mate_number(first, second).filter(|&index| b"1fF".contains(&first[index]))?;
        Some(if is_explicit_suffix(&first[..index]) { PairEvidence::Explicit } else { PairEvidence::Ambiguous })
    };
    let ((name, comment), (mate_name, mate_comment)) = (split_header(first), split_header(second));
    if name != mate_name {
        return compare_words(name, mate_name);
    }
    match (comment, mate_comment) {
        ([b'1', b':', b'N' | b'Y', b':', ..], [b'2'..=b'4', b':', b'N' | b'Y', b':', ..]) => {
            Some(PairEvidence::Explicit)
        }
        // Copies of one mate.
        ([_, b':', b'N' | b'Y', b':', ..], _) => None,
        _ if matches!(name, [.., b'/', b'1' | b'2']) => None,
        _ => compare_words(comment, mate_comment).or(Some(PairEvidence::Ambiguous)),
    }
}

/// The index of the first pair, if `headers` are those of interleaved pairs. `is_cut` says that more reads may follow.
///
/// With explicit mate numbers most reads must be paired, which allows for those that have lost their mates. Otherwise
/// all must be, so that duplicate names do not make single reads count as pairs.
pub(crate) fn detect_interleaving(headers: &[&[u8]], is_cut: bool) -> Option<usize> {
    let (mut pairs, mut index) = (Vec::new(), 0);
    while let [first, second, rest @ ..] = &headers[index..] {
        // A third read with the same name makes a run of duplicates.
        let is_repeated = |other: &&[u8]| record_name(other) == record_name(second);
        let is_in_run = rest.first().is_some_and(is_repeated) || headers[..index].last().is_some_and(is_repeated);
        let evidence = find_pair_evidence(first, second).filter(|&it| it == PairEvidence::Explicit || !is_in_run);
        pairs.extend(evidence.map(|evidence| (index, evidence)));
        index += if evidence.is_some() { 2 } else { 1 };
    }
    let explicit_count = pairs.iter().filter(|(_, evidence)| *evidence == PairEvidence::Explicit).count();
    let unpaired_count = headers.len() - 2 * pairs.len();
    // One pair among other reads may be the start of a numbering, as in `sim/1`, `sim/2`, `sim/3`.
    let is_interleaved = match unpaired_count <= usize::from(is_cut) {
        true => explicit_count > 0 || pairs.len() > 1,
        false => explicit_count > 1 && 2 * explicit_count > unpaired_count,
    };
    is_interleaved.then(|| pairs[0].0)
}
