//! The key filter against Parquet's own test file, in the directory that `RANKWIRE_TEST_DATA` names.

use std::path::PathBuf;

use libtest_mimic::{Arguments, Trial};
use rankwire_bloom::KeyFilter;

fn main() {
    let data = std::env::var_os("RANKWIRE_TEST_DATA").map(PathBuf::from);
    let is_ignored = data.is_none();
    let trial = Trial::test("the_bits_are_those_of_parquets_test_file", move || {
        let file = std::fs::read(data.ok_or("needs RANKWIRE_TEST_DATA")?.join("parquet/bloom_filter.xxhash.bin"))?;
        let mut filter = KeyFilter::new(32)?;
        filter.insert_batch(&["hello", "parquet", "bloom", "filter"]);
        assert_eq!(filter.as_bytes(), &file[16..]);
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial.with_ignored_flag(is_ignored)]).exit();
}
