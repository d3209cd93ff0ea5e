//! The registers of AVX-512, for the shared loops.
//!
//! `bf16` is rounded with integer instructions, because `vcvtneps2bf16` flushes subnormals to zero.

use std::arch::x86_64::*;

const LANES: usize = 16;
type Floats = __m512;

loops!("avx512f,avx512bw,avx512vl,avx512dq");

#[inline]
#[target_feature(enable = "avx512f,avx512dq")]
fn apply(op: Op, a: Floats, b: Floats) -> Floats {
    let minimum = |a, b| _mm512_or_ps(_mm512_min_ps(a, b), _mm512_min_ps(b, a));
    let negate = |a| _mm512_xor_ps(a, _mm512_set1_ps(-0.0));
    match op {
        Op::Add => _mm512_add_ps(a, b),
        Op::Sub => _mm512_sub_ps(a, b),
        Op::Mul => _mm512_mul_ps(a, b),
        Op::Div => _mm512_div_ps(a, b),
        Op::Min => minimum(a, b),
        Op::Max => negate(minimum(negate(a), negate(b))),
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn widen_f16(values: __m256i) -> Floats {
    // `_mm512_cvtph_ps` suppresses exceptions, which keeps it from taking its operand straight from memory.
    _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(values)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn narrow_f16(values: Floats) -> __m256i {
    _mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(values)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn widen_bf16(values: __m256i) -> Floats {
    cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(values)))
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn narrow_bf16(first: Floats, second: Floats) -> __m512i {
    // Rounding could carry a NaN's payload into its sign, or drop all of it and leave an infinity.
    let nan = cast(_mm512_set1_ps(f32::NAN));
    let rounded = |x| _mm512_mask_mov_epi32(round(x), _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(x, x), nan);
    let high_words: [u16; BLOCK] = std::array::from_fn(|i| 2 * i as u16 + 1);
    _mm512_permutex2var_epi16(rounded(first), cast(high_words), rounded(second))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn split_bf16(block: __m512i) -> [Floats; 2] {
    cast([_mm512_slli_epi32::<16>(block), _mm512_and_si512(block, _mm512_set1_epi32(!0xffff))])
}

#[inline]
#[target_feature(enable = "avx512f")]
fn join_bf16(even: Floats, odd: Floats) -> __m512i {
    _mm512_or_si512(_mm512_srli_epi32::<16>(round(even)), _mm512_and_si512(round(odd), _mm512_set1_epi32(!0xffff)))
}

/// Leaves the nearest `bf16`, ties to even, in the high word of each lane.
#[inline]
#[target_feature(enable = "avx512f")]
fn round(values: Floats) -> __m512i {
    let bits = cast(values);
    let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
    _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd)
}
