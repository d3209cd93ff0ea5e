//! Saving and loading.

use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};

use rankwire_bloom::{Alphabet, Error, FileEnvelope, FilterFile, KmerFilter, Params, Result};

use crate::dna;

fn sample(alphabet: Alphabet, blocks: u32) -> KmerFilter {
    let mut filter = KmerFilter::new(Params::with_defaults(alphabet, None, None, None, None).unwrap(), blocks).unwrap();
    filter.insert(&dna(blocks.clamp(60, 50_000) as usize, 1));
    filter
}

fn bytes_of(filter: &KmerFilter) -> Vec<u8> {
    let mut bytes = Vec::new();
    filter.write_to(&mut bytes).unwrap();
    bytes
}

fn load_file(bytes: &[u8]) -> Result<KmerFilter> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    KmerFilter::load(file.path())
}

fn load_pipe(bytes: &[u8]) -> Result<KmerFilter> {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(bytes).unwrap();
    drop(writer);
    KmerFilter::load(format!("/dev/fd/{}", reader.as_raw_fd()))
}

#[test]
fn a_filter_comes_back_as_it_was_saved() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("filter");
    let custom = Alphabet::custom("AG,C,T,a").unwrap();
    // The last is large enough for several threads to read it.
    let cases = [
        (Alphabet::DnaForward, 1),
        (Alphabet::Protein, 9),
        (Alphabet::Triplet, 9),
        (custom, 9),
        (Alphabet::Dna, 600_001),
    ];
    for (alphabet, blocks) in cases {
        let filter = sample(alphabet, blocks);
        filter.save(&path).unwrap();
        assert_eq!(KmerFilter::load(&path).unwrap(), filter);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
    let small = sample(Alphabet::Dna, 5);
    assert_eq!(load_pipe(&bytes_of(&small)).unwrap(), small);
}

#[test]
fn the_format_does_not_drift() {
    let text = b"GATTACAGGCTTAACCGGTATCGATCGGATTTACGCGATAGCTAGCTTAGGCATCGA";
    let checksum = |alphabet, k, s, m, hashes| {
        let mut filter = KmerFilter::new(Params::new(alphabet, k, s, m, hashes).unwrap(), 7).unwrap();
        filter.insert(text);
        u32::from_le_bytes(*bytes_of(&filter).last_chunk().unwrap())
    };
    let checksums = [
        checksum(Alphabet::Dna, 31, 28, 19, 4),
        checksum(Alphabet::Dna, 15, 12, 9, 8),
        checksum(Alphabet::Protein, 12, 9, 8, 12),
        checksum(Alphabet::Triplet, 10, 7, 5, 16),
    ];
    assert_eq!(checksums, [285_923_268, 1_789_486_206, 1_844_956_088, 979_608_718]);
}

#[test]
fn any_changed_missing_or_extra_byte_is_refused() {
    let bytes = bytes_of(&sample(Alphabet::custom("ACGT").unwrap(), 3));
    for load in [load_file, load_pipe] {
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1 << (at % 8);
            assert!(load(&changed).is_err(), "byte {at} changed");
            assert!(matches!(load(&bytes[..at]), Err(Error::Damaged { .. } | Error::NotAFilter { .. })), "cut at {at}");
        }
        assert!(matches!(load(&[&bytes[..], b"\n"].concat()), Err(Error::Damaged { .. })));
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let bytes = bytes_of(&sample(Alphabet::Dna, 3));
    let with = |at: usize, new: &[u8]| [&bytes[..at], new, &bytes[at + new.len()..]].concat();
    for (bytes, cause) in [
        (b">chr1\nACGT\n".to_vec(), "not a rankwire filter"),
        (with(8, &[2]), "newer format version 2"),
        (with(12, &[0xff; 4]), "truncated"),
        (with(17, &[40]), "header"),
        (with(170, &[!bytes[170]]), "checksum"),
    ] {
        let message = load_file(&bytes).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let directory = tempfile::tempdir().unwrap();
    let missing = directory.path().join("missing/filter");
    assert!(KmerFilter::load(&missing).unwrap_err().to_string().contains("missing/filter"));
    assert!(sample(Alphabet::Dna, 1).save(&missing).unwrap_err().to_string().contains("missing/filter"));
}

#[test]
fn saving_replaces_a_file_whole_and_keeps_its_link_and_mode() {
    let directory = tempfile::tempdir().unwrap();
    let [path, link, old] = ["filter", "link", "old"].map(|name| directory.path().join(name));
    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    fs::hard_link(&path, &old).unwrap();
    symlink(&path, &link).unwrap();
    let filter = sample(Alphabet::Dna, 3);
    filter.save(&link).unwrap();
    assert_eq!(KmerFilter::load(&path).unwrap(), filter);
    assert_eq!(fs::read(&old).unwrap(), b"old", "the old file is never written to");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
    assert!(link.is_symlink());
}

#[test]
fn chunks_may_be_read_and_checksummed_in_any_order() {
    let (filter, file) = (sample(Alphabet::Dna, 1000), tempfile::NamedTempFile::new().unwrap());
    filter.save(file.path()).unwrap();
    let (source, mut blocks) = (FilterFile::open(file.path()).unwrap(), vec![0; filter.size_bytes()]);
    let envelope = FileEnvelope::new(source.params(), source.block_count());
    for range in [7000..7001, 20_000..32_000, 0..7000, 9000..20_000, 7001..9000] {
        assert!(source.verify_checksum().is_err(), "before {range:?} is read");
        source.read_chunk(range.start, &mut blocks[range.clone()]).unwrap();
        envelope.add_chunk(range.start, &blocks[range]);
    }
    source.verify_checksum().unwrap();
    assert!([envelope.header(), &blocks, &envelope.compute_trailer()].concat() == bytes_of(&filter));
}
