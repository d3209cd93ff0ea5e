//! Parquet's split-block Bloom filter, for join keys.

use std::fmt;

use xxhash_rust::xxh64::xxh64;

use crate::error::{require, same, supported};
use crate::kernel::lanes::prefetch;
use crate::memory::Memory;
use crate::{Result, SimdLevel};

type KeyBlock = [u32; 8];

const SALTS: KeyBlock =
    [0x47b6_137b, 0x4497_4d91, 0x8824_ad5b, 0xa2b7_289d, 0x7054_95c7, 0x2df1_424b, 0x9efc_4947, 0x5c6b_fb31];
/// The keys hashed and prefetched together, one group before their blocks are used.
const GROUP: usize = 32;
/// The keys that one turn of the inner loop takes. Each needs so few instructions that the loop's own would count.
const UNROLLED: usize = 8;

/// A value that a [`KeyFilter`] can hold. Its hash is XXH64, with seed 0, of its Parquet plain encoding.
pub trait Key {
    /// The hash.
    fn key_hash(&self) -> u64;
}

/// A key that is already hashed, by [`Key::key_hash`] or by another Parquet library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct KeyHash(pub u64);

impl Key for KeyHash {
    #[inline(always)]
    fn key_hash(&self) -> u64 {
        self.0
    }
}

// XXH64 is spelled out for 4 and 8 bytes so that a batch's hashes vectorise.
const PRIMES: [u64; 5] =
    [0x9e37_79b1_85eb_ca87, 0xc2b2_ae3d_27d4_eb4f, 0x1656_67b1_9e37_79f9, 0x85eb_ca77_c2b2_ae63, 0x27d4_eb2f_1656_67c5];

#[inline(always)]
fn avalanche(hash: u64) -> u64 {
    let hash = (hash ^ hash >> 33).wrapping_mul(PRIMES[1]);
    let hash = (hash ^ hash >> 29).wrapping_mul(PRIMES[2]);
    hash ^ hash >> 32
}

impl Key for u64 {
    #[inline(always)]
    fn key_hash(&self) -> u64 {
        let hash = (PRIMES[4] + 8) ^ self.wrapping_mul(PRIMES[1]).rotate_left(31).wrapping_mul(PRIMES[0]);
        avalanche(hash.rotate_left(27).wrapping_mul(PRIMES[0]).wrapping_add(PRIMES[3]))
    }
}

impl Key for u32 {
    #[inline(always)]
    fn key_hash(&self) -> u64 {
        let hash = (PRIMES[4] + 4) ^ u64::from(*self).wrapping_mul(PRIMES[0]);
        avalanche(hash.rotate_left(23).wrapping_mul(PRIMES[1]).wrapping_add(PRIMES[2]))
    }
}

macro_rules! keys {
    ($($key:ty => |$value:ident| $hash:expr,)+) => {$(
        impl Key for $key {
            #[inline(always)]
            fn key_hash(&self) -> u64 {
                let $value = self;
                $hash
            }
        }
    )+};
}

keys! {
    i32 => |key| key.cast_unsigned().key_hash(),
    i64 => |key| key.cast_unsigned().key_hash(),
    f32 => |key| key.to_bits().key_hash(),
    f64 => |key| key.to_bits().key_hash(),
    [u8] => |key| xxh64(key, 0),
    Vec<u8> => |key| xxh64(key, 0),
    str => |key| key.as_bytes().key_hash(),
    String => |key| key.as_bytes().key_hash(),
}

impl<const N: usize> Key for [u8; N] {
    fn key_hash(&self) -> u64 {
        xxh64(self, 0)
    }
}

impl<K: Key + ?Sized> Key for &K {
    #[inline(always)]
    fn key_hash(&self) -> u64 {
        (**self).key_hash()
    }
}

/// A Bloom filter whose bytes are a Parquet split-block bitset, as Arrow, DataFusion and cuDF read and write it.
///
/// ```
/// use rankwire_bloom::KeyFilter;
///
/// let mut filter = KeyFilter::with_capacity(1000, 0.001)?;
/// filter.insert_batch(&[3i64, 14, 15]);
/// let mut found = Vec::new();
/// filter.contains_batch(&[14i64, 92], &mut found);
/// assert_eq!(found, [true, false]);
/// # Ok::<(), rankwire_bloom::Error>(())
/// ```
#[derive(Clone)]
pub struct KeyFilter {
    level: SimdLevel,
    memory: Memory,
}

impl KeyFilter {
    /// An empty filter of `blocks` blocks of 32 bytes. Parquet files usually hold a power of two.
    pub fn new(blocks: u32) -> Result<Self> {
        require!(blocks > 0, "a filter needs at least one block");
        Ok(Self { level: SimdLevel::detect(), memory: Memory::zeroed(u64::from(blocks) * 32)? })
    }

    /// The smallest empty filter in which `keys` different keys give `error_rate` false positives for each other key.
    pub fn with_capacity(keys: u64, error_rate: f64) -> Result<Self> {
        Self::new(crate::sizing::key_blocks(keys, error_rate)?)
    }

    /// A copy of a Parquet bitset, without its Thrift header.
    pub fn from_bytes(bitset: &[u8]) -> Result<Self> {
        let blocks = u32::try_from(bitset.len() / 32).unwrap_or(0);
        require!(
            blocks > 0 && bitset.len().is_multiple_of(32),
            "a Parquet bitset is one or more blocks of 32 bytes, not {} bytes: leave out its header",
            bitset.len()
        );
        let mut filter = Self::new(blocks)?;
        filter.memory.view_mut().copy_from_slice(bitset);
        Ok(filter)
    }

    /// The SIMD level that batches run at: the CPU's best, unless forced.
    pub fn simd_level(&self) -> SimdLevel {
        self.level
    }

    /// Forces a SIMD level. Results are the same at every level.
    pub fn set_simd_level(&mut self, level: SimdLevel) -> Result<()> {
        self.level = supported(level)?;
        Ok(())
    }

    /// Inserts one key, in plain scalar code.
    pub fn insert(&mut self, key: impl Key) {
        let (hash, blocks) = (key.key_hash(), self.block_count());
        set(&mut self.memory.view_mut()[block_of(hash, blocks) as usize], hash as u32);
    }

    /// Whether one key may have been inserted, in plain scalar code.
    pub fn contains(&self, key: impl Key) -> bool {
        let hash = key.key_hash();
        has(&self.memory.view()[block_of(hash, self.block_count()) as usize], hash as u32)
    }

    /// Inserts every key.
    pub fn insert_batch<K: Key>(&mut self, keys: &[K]) {
        let blocks: &mut [KeyBlock] = self.memory.view_mut();
        self.level.run(
            #[inline(always)]
            move || {
                for_each_key(
                    keys,
                    blocks,
                    #[inline(always)]
                    // SAFETY: `for_each_key` passes a block of the slice, which is borrowed exclusively.
                    |_, block, low| set(unsafe { &mut *block }, low),
                );
            },
        );
    }

    /// Replaces the contents of `found` with whether each key may have been inserted.
    pub fn contains_batch<K: Key>(&self, keys: &[K], found: &mut Vec<bool>) {
        found.resize(keys.len(), false);
        let (blocks, found): (&[KeyBlock], _) = (self.memory.view(), &mut found[..keys.len()]);
        self.level.run(
            #[inline(always)]
            move || {
                for_each_key(
                    keys,
                    std::ptr::from_ref(blocks).cast_mut(),
                    #[inline(always)]
                    // SAFETY: `for_each_key` passes a key's index, and a block of the slice, which is only read.
                    |key, block, low| unsafe { *found.get_unchecked_mut(key) = has(&*block, low) },
                );
            },
        );
    }

    /// Adds the keys of another filter of the same size.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        same("block count", self.block_count(), other.block_count())?;
        self.memory.merge(&other.memory);
        Ok(())
    }

    /// Removes every key.
    pub fn clear(&mut self) {
        self.words_mut().fill(0);
    }

    /// The number of blocks.
    pub fn block_count(&self) -> u32 {
        (self.as_bytes().len() / 32) as u32
    }

    /// The share of bits that are set, from 0 to 1.
    pub fn load_factor(&self) -> f64 {
        self.memory.load_factor()
    }

    /// The Parquet bitset.
    pub fn as_bytes(&self) -> &[u8] {
        self.memory.view()
    }

    /// The bitset as 64-bit words.
    pub fn words(&self) -> &[u64] {
        self.memory.view()
    }

    /// The bitset as 64-bit words, to fill from a device or to OR with another rank's.
    pub fn words_mut(&mut self) -> &mut [u64] {
        self.memory.view_mut()
    }
}

impl PartialEq for KeyFilter {
    fn eq(&self, other: &Self) -> bool {
        self.words() == other.words()
    }
}

impl Eq for KeyFilter {}

impl fmt::Debug for KeyFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyFilter").field("blocks", &self.block_count()).finish()
    }
}

/// Always below `blocks`.
#[inline(always)]
fn block_of(hash: u64, blocks: u32) -> u64 {
    ((hash >> 32) * u64::from(blocks)) >> 32
}

#[inline(always)]
fn set(block: &mut KeyBlock, low: u32) {
    for word in 0..8 {
        block[word] |= 1 << (low.wrapping_mul(SALTS[word]) >> 27);
    }
}

#[inline(always)]
fn has(block: &KeyBlock, low: u32) -> bool {
    let mut missing = 0;
    for word in 0..8 {
        missing |= !block[word] & 1 << (low.wrapping_mul(SALTS[word]) >> 27);
    }
    missing == 0
}

/// A group's hashes, and the byte offsets of their blocks.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Staged([u64; GROUP], [u64; GROUP]);

/// Calls `visit` with each key's index, its block and the low half of its hash. `blocks` must not be empty.
#[inline(always)]
fn for_each_key<K: Key>(keys: &[K], blocks: *mut [KeyBlock], mut visit: impl FnMut(usize, *mut KeyBlock, u32)) {
    let (count, base) = (blocks.len() as u32, blocks.cast::<KeyBlock>());
    let (groups, rest) = keys.as_chunks::<GROUP>();
    let mut staged = [Staged([0; GROUP], [0; GROUP]); 2];
    let [mut waiting, mut next] = staged.each_mut();
    for group in 0..=groups.len() {
        if let Some(keys) = groups.get(group) {
            for (lane, key) in keys.iter().enumerate() {
                next.0[lane] = key.key_hash();
                next.1[lane] = block_of(next.0[lane], count) * 32;
            }
        }
        if group > 0 {
            for turn in 0..GROUP / UNROLLED {
                for lane in 0..UNROLLED {
                    let lane = turn * UNROLLED + lane;
                    prefetch(base.wrapping_byte_add(next.1[lane] as usize));
                    let block = base.wrapping_byte_add(waiting.1[lane] as usize);
                    visit((group - 1) * GROUP + lane, block, waiting.0[lane] as u32);
                }
            }
        }
        std::mem::swap(&mut waiting, &mut next);
    }
    for (lane, key) in rest.iter().enumerate() {
        let hash = key.key_hash();
        visit(groups.len() * GROUP + lane, base.wrapping_add(block_of(hash, count) as usize), hash as u32);
    }
}
