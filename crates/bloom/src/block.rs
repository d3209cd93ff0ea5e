//! The 256-bit block and the bits that a hash sets in it.

use bytemuck::{Pod, Zeroable};

/// 256 bits of a k-mer filter. With `H` hashes (4, 8, 12 or 16), hash `i` sets one bit in word `i % 4`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(32))]
pub struct Block(pub [u64; 4]);

impl Block {
    /// The odd multipliers that derive 12 or 16 bit positions from one base hash.
    pub const SALTS: [u64; 16] = salts();

    /// The position, from 0 to 63, of the bit that hash `index` of `hashes` sets in word `index % 4`.
    ///
    /// # Panics
    ///
    /// Unless `hashes` is 4, 8, 12 or 16 and `index` is below it.
    #[inline(always)]
    pub const fn bit_position(hash: u64, index: usize, hashes: usize) -> u32 {
        assert!(matches!(hashes, 4 | 8 | 12 | 16) && index < hashes, "a block has 4, 8, 12 or 16 hashes");
        let slice = 64 / hashes;
        if slice >= 6 {
            (hash >> (slice * index)) as u32 & 63
        } else {
            (hash.wrapping_mul(Self::SALTS[index]) >> 58) as u32
        }
    }

    /// ORs all `hashes` bits of a base hash into four masks, so that an insert writes its block once.
    ///
    /// # Panics
    ///
    /// As [`bit_position`](Self::bit_position).
    #[inline]
    pub fn add_masks(hash: u64, hashes: usize, masks: &mut [u64; 4]) {
        for index in 0..hashes {
            masks[index % 4] |= 1 << Self::bit_position(hash, index, hashes);
        }
    }

    /// Whether every bit of the four masks is set.
    #[inline]
    pub fn contains(&self, masks: &[u64; 4]) -> bool {
        self.0.iter().zip(masks).all(|(word, mask)| word & mask == *mask)
    }

    /// Sets every bit of the four masks.
    #[inline]
    pub fn insert(&mut self, masks: &[u64; 4]) {
        for (word, mask) in self.0.iter_mut().zip(masks) {
            *word |= mask;
        }
    }
}

/// Output `index` of the SplitMix64 generator with seed 0.
pub(crate) const fn splitmix(index: u64) -> u64 {
    let x = (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

const fn salts() -> [u64; 16] {
    let mut salts = [0; 16];
    let mut index = 0;
    while index < 16 {
        salts[index] = splitmix(index as u64) | 1;
        index += 1;
    }
    salts
}
