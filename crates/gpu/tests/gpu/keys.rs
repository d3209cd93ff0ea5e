//! The key filter's kernels against its scalar code, and against every SIMD level of this CPU.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rankwire_bloom::{KeyFilter, KeyHash, SimdLevel};
use rankwire_gpu::{DeviceKey, DeviceKeyFilter};

use crate::actor::assert_says;
use crate::{Case, block_on, cases, device, size};

pub fn all() -> Vec<Case> {
    cases![Everywhere: equal_the_cpu::<i32>, equal_the_cpu::<u64>, equal_the_cpu::<KeyHash>, merging_is_inserting_both]
        .into()
}

fn equal_the_cpu<K: DeviceKey>() {
    let mut random = SmallRng::seed_from_u64(8);
    for len in [0, 1, 3, 4, 5, 31, 32, 33, 255, 256, 257, size(10_001, 2_000_001)] {
        let mut keys = vec![K::zeroed(); 2 * len + 1];
        random.fill_bytes(bytemuck::cast_slice_mut(&mut keys));
        let (members, blocks) = (&keys[..len], len as u32 / 30 + 1);
        let filter = block_on(DeviceKeyFilter::new(device(), blocks)).unwrap();
        block_on(filter.insert_batch(members.to_vec())).unwrap();
        let built = block_on(filter.download()).unwrap();
        let found = block_on(filter.contains_batch(keys.clone())).unwrap();

        let mut cpu = KeyFilter::new(blocks).unwrap();
        members.iter().for_each(|key| cpu.insert(key));
        assert!(built == cpu, "the filter of {len} keys differs from the scalar one");
        assert!(found.iter().copied().eq(keys.iter().map(|key| cpu.contains(key))), "answers for {len} keys differ");
        for level in SimdLevel::available() {
            let mut cpu_found = Vec::new();
            cpu.clear();
            cpu.set_simd_level(level).unwrap();
            cpu.insert_batch(members);
            cpu.contains_batch(&keys, &mut cpu_found);
            assert!(cpu == built && cpu_found == found, "{level} differs on {len} keys");
        }
    }
}

fn merging_is_inserting_both() {
    let of = |blocks: u32, keys: &[u64]| {
        let mut filter = KeyFilter::new(blocks).unwrap();
        filter.insert_batch(keys);
        filter
    };
    let upload = |filter: KeyFilter| block_on(DeviceKeyFilter::upload(device(), filter)).unwrap();
    let keys: Vec<u64> = (0..2000).collect();
    let first = upload(of(99, &keys[..1000]));
    block_on(first.merge(&upload(of(99, &keys[1000..])))).unwrap();
    assert_says(block_on(first.merge(&upload(of(98, &keys)))).unwrap_err(), "99 and 98 blocks");
    assert!(block_on(first.download()).unwrap() == of(99, &keys));
}
