//! The registers of AVX2 and F16C, for the shared loops.

use std::arch::asm;
use std::arch::x86_64::*;

const LANES: usize = 8;
type Floats = __m256;

loops!("avx2,f16c");

#[inline]
#[target_feature(enable = "avx2")]
fn apply(op: Op, a: Floats, b: Floats) -> Floats {
    let minimum = |a, b| _mm256_or_ps(_mm256_min_ps(a, b), _mm256_min_ps(b, a));
    let negate = |a| _mm256_xor_ps(a, _mm256_set1_ps(-0.0));
    match op {
        Op::Add => _mm256_add_ps(a, b),
        Op::Sub => _mm256_sub_ps(a, b),
        Op::Mul => _mm256_mul_ps(a, b),
        Op::Div => _mm256_div_ps(a, b),
        Op::Min => minimum(a, b),
        Op::Max => negate(minimum(negate(a), negate(b))),
    }
}

#[inline]
#[target_feature(enable = "f16c")]
fn widen_f16(values: __m128i) -> Floats {
    _mm256_cvtph_ps(values)
}

#[inline]
#[target_feature(enable = "f16c")]
fn narrow_f16(values: Floats) -> __m128i {
    let mut narrow = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values);
    // Keeps the compiler from merging the conversion with the store after it, a form that is slower on Zen 3.
    // SAFETY: the template has no instruction.
    unsafe { asm!("/* {0} */", inout(xmm_reg) narrow, options(pure, nomem, nostack, preserves_flags)) };
    narrow
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen_bf16(values: __m128i) -> Floats {
    cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(values)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn narrow_bf16(mut first: Floats, mut second: Floats) -> __m256i {
    if _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(first, second)) != 0 {
        // Rounding could carry a NaN's payload into its sign, or drop all of it and leave an infinity.
        let tame = |x| _mm256_blendv_ps(x, _mm256_set1_ps(f32::NAN), _mm256_cmp_ps::<_CMP_UNORD_Q>(x, x));
        (first, second) = (tame(first), tame(second));
    }
    // Joining interleaves the two. Separate them in each 128-bit half, then put the quarters in order.
    let separate: __m256i = cast([[0u8, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]; 2]);
    _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(join_bf16(first, second), separate))
}

#[inline]
#[target_feature(enable = "avx2")]
fn split_bf16(block: __m256i) -> [Floats; 2] {
    cast([_mm256_slli_epi32::<16>(block), _mm256_and_si256(block, _mm256_set1_epi32(!0xffff))])
}

#[inline]
#[target_feature(enable = "avx2")]
fn join_bf16(even: Floats, odd: Floats) -> __m256i {
    let (even, odd) = (cast(even), cast(odd));
    let high = _mm256_blend_epi16::<0b1010_1010>(_mm256_srli_epi32::<16>(even), odd);
    let low = _mm256_blend_epi16::<0b1010_1010>(even, _mm256_slli_epi32::<16>(odd));
    // Rounding in 16-bit lanes serves both registers at once. The top bit of `low` says whether to round up, once a
    // tie beneath an even `high` has been nudged below the half.
    let nudged = _mm256_subs_epu16(low, _mm256_andnot_si256(high, _mm256_set1_epi16(1)));
    _mm256_add_epi16(high, _mm256_srli_epi16::<15>(nudged))
}
