//! The key filter.

use rankwire_bloom::{Key, KeyFilter, KeyHash, SimdLevel};
use xxhash_rust::xxh64::xxh64;

#[test]
fn numbers_hash_as_their_plain_encoding() {
    for key in (0..1000u64).map(|key| key.wrapping_mul(0x9e37_79b9_7f4a_7c15)) {
        let (long, short) = (xxh64(&key.to_le_bytes(), 0), xxh64(&key.to_le_bytes()[..4], 0));
        assert_eq!([key.key_hash(), (key as i64).key_hash(), f64::from_bits(key).key_hash()], [long; 3]);
        assert_eq!(
            [(key as u32).key_hash(), (key as i32).key_hash(), f32::from_bits(key as u32).key_hash()],
            [short; 3]
        );
    }
}

#[test]
fn batches_equal_single_keys_and_another_implementation() {
    for level in SimdLevel::available() {
        for (count, blocks) in (0..200).map(|count| (count, 3)).chain([(5000, 1), (5000, 257), (5000, 100_000)]) {
            let keys: Vec<u64> = (0..2 * count).collect();
            let (mut batch, mut single) = (KeyFilter::new(blocks).unwrap(), KeyFilter::new(blocks).unwrap());
            let mut other = sbbf_rs_safe::Filter::new(256, blocks as usize);
            batch.set_simd_level(level).unwrap();
            batch.insert_batch(&keys[..count as usize]);
            for key in 0..count {
                single.insert(key);
                other.insert_hash(key.key_hash());
            }
            assert_eq!(batch, single);
            assert!(batch.as_bytes() == other.as_bytes());

            let mut found = vec![true; 7];
            batch.contains_batch(&keys, &mut found);
            assert!(found.iter().copied().eq(keys.iter().map(|key| other.contains_hash(key.key_hash()))));
            assert!(found.iter().copied().eq(keys.iter().map(|key| single.contains(KeyHash(key.key_hash())))));
        }
    }
}

#[test]
fn sizing_gives_the_wanted_error_rate() {
    let keys: Vec<i64> = (0..600_000).collect();
    let mut filter = KeyFilter::with_capacity(100_000, 0.01).unwrap();
    filter.insert_batch(&keys[..100_000]);
    let mut found = Vec::new();
    filter.contains_batch(&keys[100_000..], &mut found);
    let wrong = found.iter().filter(|&&found| found).count();
    assert!((4500..5500).contains(&wrong), "{wrong}");
}

#[test]
fn filters_merge_and_travel_as_bytes() {
    let [mut left, mut right] = [(); 2].map(|()| KeyFilter::new(8).unwrap());
    left.insert("left");
    right.insert(b"right");
    left.merge(&KeyFilter::from_bytes(right.as_bytes()).unwrap()).unwrap();
    assert_eq!(["left", "right", "neither"].map(|key| left.contains(key)), [true, true, false]);
    assert!(left.merge(&KeyFilter::new(9).unwrap()).unwrap_err().to_string().contains("block count (8 and 9)"));
    assert!(KeyFilter::from_bytes(&[0; 48]).is_err() && KeyFilter::from_bytes(&[]).is_err());
    left.clear();
    assert_eq!(left.load_factor(), 0.0);
}
