//! Filter files of each released format version open whole.
//!
//! Commit 8195dd6 wrote those in `version_1/`. Each line of a table has the k-mer count and the hit count that it gave
//! for a sequence, and then the sequence. The first is the filter's reference.

use std::fs;
use std::path::Path;

use rankwire_bloom::{Hits, KmerFilter};

#[test]
fn version_1_files_give_the_same_hits() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/filters/version_1");
    for alphabet in ["dna", "dna-forward", "protein", "triplet", "custom"] {
        let filter = KmerFilter::load(directory.join(alphabet).with_extension("rwb")).unwrap();
        assert!(filter.params().alphabet().to_string().starts_with(alphabet));
        let table = fs::read_to_string(directory.join(alphabet).with_extension("tsv")).unwrap();
        assert!(table.lines().count() >= 3);
        for line in table.lines() {
            let [kmers, hits, sequence] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("bad line {line:?}") };
            let expected = Hits { hits: hits.parse().unwrap(), kmers: kmers.parse().unwrap() };
            assert_eq!(filter.query(sequence.as_bytes()), expected, "{alphabet}: {sequence}");
        }
    }
}
