//! Conversions of single values to and from the 16-bit floats.
//!
//! Every source is first brought to `f32` by rounding to odd. That keeps a trace of the discarded bits in the last
//! place, so the rounding to nearest that follows gives what a single rounding would.

use std::fmt::{Debug, Display};
use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign};

use bytemuck::Pod;
use half::{bf16, f16};

pub(crate) mod sealed {
    pub trait ThroughF32: Copy {
        /// The value if `f32` holds it; otherwise whichever of its two neighbours has an odd last bit.
        fn to_odd_f32(self) -> f32;
        /// What `value as Self` gives, or would give if the language defined it.
        fn from_exact_f32(value: f32) -> Self;
    }

    pub trait Format {
        const IS_BF16: bool;
    }
}
use sealed::{Format, ThroughF32};

/// What a [`Float16`] converts to and from: `f64`, `f32`, every integer type, `bool`, `f16` and `bf16`.
pub trait Scalar: ThroughF32 {}

impl<T: ThroughF32> Scalar for T {}

/// [`f16`](struct@f16) or [`bf16`], with correctly rounded conversions.
///
/// Prefer [`nearest`](Self::nearest) to `half`'s own `from_f64`, which can be wrong in the last place.
pub trait Float16:
    Format
    + Scalar
    + Pod
    + Default
    + Debug
    + Display
    + PartialOrd
    + Send
    + Sync
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + AddAssign
    + SubAssign
    + MulAssign
    + DivAssign
{
    /// Rounds `value` once, to nearest with ties to even. Values too large become infinite, and `true` is 1.
    #[inline(always)]
    fn nearest(value: impl Scalar) -> Self {
        Self::from_exact_f32(value.to_odd_f32())
    }

    /// Converts as `as` does: exactly to `f32` and `f64`; to an integer by truncating and saturating, with NaN giving
    /// 0. To `bool`, all but zero is true. To the other 16-bit float, it rounds to nearest even.
    #[inline(always)]
    fn to<S: Scalar>(self) -> S {
        S::from_exact_f32(self.to_odd_f32())
    }
}

impl Float16 for f16 {}
impl Float16 for bf16 {}

impl Format for f16 {
    const IS_BF16: bool = false;
}

impl Format for bf16 {
    const IS_BF16: bool = true;
}

/// The difference between the exponent biases of `f32` and `f16`, in the place of an `f32` exponent.
const REBIAS: u32 = (127 - 15) << 23;
const F16_MIN_NORMAL: f32 = 1.0 / 16_384.0;
const F16_MIN_SUBNORMAL: f32 = F16_MIN_NORMAL / 1024.0;

// `half` converts correctly between these types and `f32`, but tests the CPU's features for each `f16` and branches
// for each `bf16`. These forms reduce to selects, so the loops that they are inlined into are vectorised.
impl ThroughF32 for f16 {
    #[inline(always)]
    fn to_odd_f32(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let magnitude = (bits & 0x7fff) as i32;
        let subnormal = (magnitude as f32 * F16_MIN_SUBNORMAL).to_bits();
        let normal = ((magnitude as u32) << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
        f32::from_bits((bits & 0x8000) << 16 | if magnitude < 0x400 { subnormal } else { normal })
    }

    #[inline(always)]
    fn from_exact_f32(value: f32) -> Self {
        // Whatever is above 65536 overflows as 65536 does, by the exponent alone.
        let size = if value.abs() < 65_536.0 { value.abs() } else { 65_536.0 };
        // The last place of 0.5 is that of a subnormal `f16`, so this addition does the rounding.
        let subnormal = (size + 0.5).to_bits() - 0.5f32.to_bits();
        let normal = round_off(size.to_bits().wrapping_sub(REBIAS), 13);
        let magnitude = if size < F16_MIN_NORMAL { subnormal } else { normal };
        let quiet = if value.is_nan() { 0x200 } else { 0 };
        Self::from_bits(((value.to_bits() >> 16) & 0x8000 | magnitude | quiet) as u16)
    }
}

impl ThroughF32 for bf16 {
    #[inline(always)]
    fn to_odd_f32(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn from_exact_f32(value: f32) -> Self {
        let bits = value.to_bits();
        Self::from_bits(if value.is_nan() { bits >> 16 | 0x40 } else { round_off(bits, 16) } as u16)
    }
}

/// Drops the last `places` bits, rounding to nearest even.
#[inline(always)]
fn round_off(bits: u32, places: u32) -> u32 {
    bits.wrapping_add((1 << (places - 1)) - 1 + ((bits >> places) & 1)) >> places
}

impl ThroughF32 for f32 {
    #[inline(always)]
    fn to_odd_f32(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_exact_f32(value: f32) -> Self {
        value
    }
}

impl ThroughF32 for f64 {
    #[inline(always)]
    fn to_odd_f32(self) -> f32 {
        let nearest = self as f32;
        let back = f64::from(nearest);
        let toward_zero = nearest.to_bits() - u32::from(back.abs() > self.abs());
        f32::from_bits(toward_zero | u32::from(back != self))
    }

    #[inline(always)]
    fn from_exact_f32(value: f32) -> Self {
        value.into()
    }
}

impl ThroughF32 for bool {
    #[inline(always)]
    fn to_odd_f32(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    fn from_exact_f32(value: f32) -> Self {
        value != 0.0
    }
}

macro_rules! integers {
    ($($unsigned:ty, $signed:ty;)+) => {$(
        impl ThroughF32 for $unsigned {
            #[inline(always)]
            fn to_odd_f32(self) -> f32 {
                let excess = (Self::BITS - self.leading_zeros()).saturating_sub(f32::MANTISSA_DIGITS);
                let kept = self >> excess;
                ((kept | Self::from(kept << excess != self)) << excess) as f32
            }

            #[inline(always)]
            fn from_exact_f32(value: f32) -> Self {
                value as Self
            }
        }

        impl ThroughF32 for $signed {
            #[inline(always)]
            fn to_odd_f32(self) -> f32 {
                let size = self.unsigned_abs().to_odd_f32();
                if self < 0 { -size } else { size }
            }

            #[inline(always)]
            fn from_exact_f32(value: f32) -> Self {
                value as Self
            }
        }
    )+};
}

integers! { u8, i8; u16, i16; u32, i32; u64, i64; u128, i128; usize, isize; }
