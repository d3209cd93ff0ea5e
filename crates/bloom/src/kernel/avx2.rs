//! The shuffling steps in AVX2, which the AVX-512 level uses too.

use std::arch::x86_64::*;

use bytemuck::{Pod, cast};

use super::lanes::{CHUNK, GROUP, Lanes, ODD_WORDS, SPOT_WORDS, Spots, Window};
use crate::{Block, SimdLevel};

/// Proof that the CPU has AVX2.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    /// The proof, if `level` includes AVX2 and this CPU has it.
    pub fn at(level: SimdLevel) -> Option<Self> {
        (level >= SimdLevel::Avx2 && level.is_available()).then_some(Self(()))
    }

    /// Sixteen bytes in both halves of a vector.
    #[inline(always)]
    fn twice(self, bytes: impl Pod) -> __m256i {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { _mm256_broadcastsi128_si256(cast(bytes)) }
    }
}

/// From index `GROUP - n`: XORed in, makes `n` spots into shifts, and the rest too high to set a bit.
static BEYOND: [Spots; 2 * GROUP] = {
    let mut beyond = [0x8080_8080; 2 * GROUP];
    let mut index = 0;
    while index < GROUP {
        beyond[index] = ODD_WORDS;
        index += 1;
    }
    beyond
};

/// For each of four s-mers, the shuffle that widens its spots into the four words.
static WIDEN: [[u64; 4]; 4] = {
    let mut widen = [[0; 4]; 4];
    let mut byte = 0;
    while byte < 16 {
        widen[byte / 4][SPOT_WORDS[byte % 4]] = !0xff | byte as u64;
        byte += 1;
    }
    widen
};

impl Lanes for Avx2 {
    #[inline(always)]
    fn look_up(self, table: &[u8; 128], alphabetic: bool, text: &[u8; CHUNK]) -> [u8; CHUNK] {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            let mut codes = _mm256_setzero_si256();
            for (number, row) in table.as_chunks::<16>().0.iter().enumerate() {
                if number >= 4 || !alphabetic {
                    let column = _mm256_xor_si256(cast(*text), _mm256_set1_epi8(16 * number as i8));
                    // A byte of another row saturates into the top bit, which makes the shuffle give zero.
                    let index = _mm256_adds_epu8(column, _mm256_set1_epi8(0x70));
                    codes = _mm256_or_si256(codes, _mm256_shuffle_epi8(self.twice(*row), index));
                }
            }
            cast(codes)
        }
    }

    #[inline(always)]
    fn letters(self, codes: &[u8; CHUNK]) -> u32 {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { _mm256_movemask_epi8(cast(*codes)) as u32 }
    }

    #[inline(always)]
    fn cut(self, window: &Window, bytes: &[u8; 16]) -> [u32; 8] {
        let bytes = self.twice(*bytes);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            let low = _mm256_srlv_epi32(_mm256_shuffle_epi8(bytes, cast(window.low)), cast(window.right));
            let high = _mm256_sllv_epi32(_mm256_shuffle_epi8(bytes, cast(window.high)), cast(window.left));
            cast(_mm256_and_si256(_mm256_or_si256(low, high), _mm256_set1_epi32(window.mask as i32)))
        }
    }

    #[inline(always)]
    fn differences(self, these: &[u32; CHUNK], those: &[u32; CHUNK]) -> u32 {
        let (these, those): ([__m256i; 4], [__m256i; 4]) = (cast(*these), cast(*those));
        let mut same = 0;
        for part in 0..4 {
            // SAFETY: `self` proves that the CPU has AVX2.
            same |= unsafe { _mm256_movemask_ps(cast(_mm256_cmpeq_epi32(these[part], those[part]))) } << (8 * part);
        }
        !same as u32
    }

    #[inline(always)]
    fn present(self, block: &Block, spots: &[Spots; GROUP], _: usize) -> u32 {
        let (low, high) = (self.twice([block.0[0], block.0[1]]), self.twice([block.0[2], block.0[3]]));
        let mut present = 0;
        for (half, spots) in cast::<_, [__m256i; 2]>(*spots).into_iter().enumerate() {
            // SAFETY: `self` proves that the CPU has AVX2.
            unsafe {
                let index = _mm256_and_si256(_mm256_srli_epi16::<3>(spots), _mm256_set1_epi8(15));
                let (low, high) = (_mm256_shuffle_epi8(low, index), _mm256_shuffle_epi8(high, index));
                let bytes = _mm256_blendv_epi8(low, high, _mm256_set1_epi16(-256));
                let bits = _mm256_shuffle_epi8(cast([0x8040_2010_0804_0201u64; 4]), spots);
                let all = _mm256_cmpeq_epi32(_mm256_andnot_si256(bytes, bits), _mm256_setzero_si256());
                present |= _mm256_movemask_ps(cast(all)) << (8 * half);
            }
        }
        present as u32
    }

    #[inline(always)]
    fn add_spots(self, masks: &mut [u64; 4], spots: &[Spots; GROUP], count: usize) {
        let beyond = BEYOND[GROUP - count..][..GROUP].as_chunks::<4>().0;
        for (four, beyond) in spots.as_chunks::<4>().0.iter().zip(beyond) {
            // SAFETY: `self` proves that the CPU has AVX2.
            unsafe {
                let shifts = _mm256_xor_si256(self.twice(*four), self.twice(*beyond));
                let mut bits = _mm256_setzero_si256();
                for widen in WIDEN {
                    let shift = _mm256_shuffle_epi8(shifts, cast(widen));
                    bits = _mm256_or_si256(bits, _mm256_sllv_epi64(_mm256_set1_epi64x(1), shift));
                }
                *masks = cast(_mm256_or_si256(cast(*masks), bits));
            }
        }
    }
}
