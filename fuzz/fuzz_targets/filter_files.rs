//! Filter files: each is refused or usable, as it is and with its checksum repaired.

#![no_main]

#[allow(unused, reason = "the rest of the file serves its tests")]
#[path = "../../crates/bloom/tests/mutations.rs"]
mod mutations;

use rankwire_bloom::{KmerFilter, Params};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut bytes, filter) = (input.to_vec(), KmerFilter::new(Params::default(), 3).unwrap());
    mutations::check_file(&bytes, filter.clone());
    mutations::repair_checksum(&mut bytes);
    mutations::check_file(&bytes, filter);
});
