//! The element types of vectors.

use std::fmt::Debug;

use bytemuck::Pod;
use half::{bf16, f16};

use crate::{Float16, Op};

pub(super) mod sealed {
    use crate::Op;

    pub trait Arithmetic: Sized {
        fn combine<const N: usize>(op: Op, left: &mut [Self; N], right: &[Self; N]);
        fn negate(self) -> Self;
        /// Exact for every lane type.
        fn into_f64(self) -> f64;
        fn cast_from(value: f64) -> Self;
    }
}
use sealed::Arithmetic;

/// An element of a [`Vector`](super::Vector): an integer of 8, 16 or 32 bits, `f16`, `bf16` or `f32`.
pub trait Lane: Arithmetic + Pod + PartialOrd + Debug {}

impl<T: Arithmetic + Pod + PartialOrd + Debug> Lane for T {}

/// A [`Lane`] that has a counterpart of twice its width.
pub trait NarrowLane: Lane {
    /// The type of twice the width, which holds every value of this one.
    type Wide: Lane;

    #[doc(hidden)]
    fn widen_lanes<const N: usize>(lanes: &[Self; N]) -> [Self::Wide; N];

    #[doc(hidden)]
    fn narrow_lanes<const N: usize>(lanes: &[Self::Wide; N]) -> [Self; N];
}

macro_rules! integers {
    ($($integer:ty $(=> $wide:ty)?),+) => {$(
        impl Arithmetic for $integer {
            #[inline(always)]
            fn combine<const N: usize>(op: Op, left: &mut [Self; N], right: &[Self; N]) {
                for (left, &right) in left.iter_mut().zip(right) {
                    *left = match op {
                        Op::Add => left.wrapping_add(right),
                        Op::Sub => left.wrapping_sub(right),
                        Op::Mul => left.wrapping_mul(right),
                        Op::Div => left.wrapping_div(right),
                        Op::Min => right.min(*left),
                        Op::Max => right.max(*left),
                    };
                }
            }

            #[inline(always)]
            fn negate(self) -> Self {
                self.wrapping_neg()
            }

            #[inline(always)]
            fn into_f64(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn cast_from(value: f64) -> Self {
                value as Self
            }
        }

        $(impl NarrowLane for $integer {
            type Wide = $wide;

            #[inline(always)]
            fn widen_lanes<const N: usize>(lanes: &[Self; N]) -> [$wide; N] {
                super::each(|i| lanes[i].into())
            }

            #[inline(always)]
            fn narrow_lanes<const N: usize>(lanes: &[$wide; N]) -> [Self; N] {
                super::each(|i| lanes[i].clamp(Self::MIN.into(), Self::MAX.into()) as Self)
            }
        })?
    )+};
}

integers!(i8 => i16, u8 => u16, i16 => i32, u16 => u32, i32, u32);

// The compiler cannot find F16C's instructions by itself, so these go through the slice kernels.
macro_rules! floats16 {
    ($($float:ty),+) => {$(
        impl Arithmetic for $float {
            #[inline(always)]
            fn combine<const N: usize>(op: Op, left: &mut [Self; N], right: &[Self; N]) {
                crate::combine_assign(op, left, right);
            }

            #[inline(always)]
            fn negate(self) -> Self {
                -self
            }

            #[inline(always)]
            fn into_f64(self) -> f64 {
                self.to()
            }

            #[inline(always)]
            fn cast_from(value: f64) -> Self {
                Self::nearest(value)
            }
        }

        impl NarrowLane for $float {
            type Wide = f32;

            #[inline(always)]
            fn widen_lanes<const N: usize>(lanes: &[Self; N]) -> [f32; N] {
                let mut wide = [0.0; N];
                crate::widen(lanes, &mut wide);
                wide
            }

            #[inline(always)]
            fn narrow_lanes<const N: usize>(lanes: &[f32; N]) -> [Self; N] {
                let mut narrow = [Self::ZERO; N];
                crate::narrow(lanes, &mut narrow);
                narrow
            }
        }
    )+};
}

floats16!(f16, bf16);

impl Arithmetic for f32 {
    #[inline(always)]
    fn combine<const N: usize>(op: Op, left: &mut [Self; N], right: &[Self; N]) {
        for (left, &right) in left.iter_mut().zip(right) {
            *left = op.apply(*left, right);
        }
    }

    #[inline(always)]
    fn negate(self) -> Self {
        -self
    }

    #[inline(always)]
    fn into_f64(self) -> f64 {
        self.into()
    }

    #[inline(always)]
    fn cast_from(value: f64) -> Self {
        value as Self
    }
}
