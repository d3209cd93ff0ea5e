//! Fixed-width vectors with lane-wise operators.

mod lane;
mod mask;

use std::ops::{Add, AddAssign, Div, DivAssign, Index, IndexMut, Mul, MulAssign, Neg, Sub, SubAssign};
use std::slice::SliceIndex;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
pub use lane::{Lane, NarrowLane};
pub use mask::Mask;

use crate::Op;

/// 64 lanes of `f16`.
pub type VHalf = Vector<f16, 64>;
/// 64 lanes of `bf16`.
pub type VBfloat = Vector<bf16, 64>;
/// 128 lanes of `i8`.
pub type VChar = Vector<i8, 128>;
/// 128 lanes of `u8`.
pub type VUchar = Vector<u8, 128>;
/// 64 lanes of `i16`.
pub type VShort = Vector<i16, 64>;
/// 64 lanes of `u16`.
pub type VUshort = Vector<u16, 64>;
/// 32 lanes of `i32`.
pub type VInt = Vector<i32, 32>;
/// 32 lanes of `u32`.
pub type VUint = Vector<u32, 32>;
/// 32 lanes of `f32`.
pub type VFloat = Vector<f32, 32>;
/// 64 lanes of `f32`, in 256 bytes: a widened [`VHalf`] or [`VBfloat`].
pub type VFloatX2 = Vector<f32, 64>;

/// `N` lanes of `T`, laid out as an array. The aliases, such as [`VHalf`], are 128 bytes wide.
///
/// Arithmetic is lane by lane. Floats are correctly rounded. Integers wrap, and panic on division by zero.
/// `==` compares whole vectors; [`lanes_eq`](Self::lanes_eq) and its like give a [`Mask`].
///
/// Arithmetic on 16-bit floats always uses the CPU's best instructions. The rest is inlined, and uses those of the
/// caller: put a hot loop inside [`SimdLevel::run`](crate::SimdLevel::run).
///
/// ```
/// use rankwire_numeric::{Float16, VFloatX2, VHalf, f16};
///
/// let x = VHalf::from_fn(f16::nearest);
/// let squares: VFloatX2 = x.widen() * x.widen();
/// let limit = VHalf::broadcast(f16::nearest(10));
/// let result = x.lanes_lt(limit).select(VHalf::narrow(squares), limit);
/// assert_eq!((result[9].to::<i32>(), result[11].to::<i32>()), (81, 10));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Vector<T, const N: usize>(pub [T; N]);

/// `array::from_fn` that is always inlined, and so is compiled for the caller's level.
#[inline(always)]
fn each<T: Zeroable + Copy, const N: usize>(mut lane: impl FnMut(usize) -> T) -> [T; N] {
    let mut lanes = [T::zeroed(); N];
    for (i, out) in lanes.iter_mut().enumerate() {
        *out = lane(i);
    }
    lanes
}

macro_rules! comparisons {
    ($($method:ident $operator:tt),+) => {$(
        #[doc = concat!("Which lanes have `self ", stringify!($operator), " other`.")]
        #[inline(always)]
        pub fn $method(self, other: Self) -> Mask<N> {
            Mask(each(|i| self.0[i] $operator other.0[i]))
        }
    )+};
}

impl<T: Lane, const N: usize> Vector<T, N> {
    /// The number of lanes.
    pub const LANES: usize = N;

    /// A vector with `value` in every lane.
    #[inline(always)]
    pub const fn broadcast(value: T) -> Self {
        Self([value; N])
    }

    /// A vector whose lane `i` is `lane(i)`.
    #[inline(always)]
    pub fn from_fn(lane: impl FnMut(usize) -> T) -> Self {
        Self(each(lane))
    }

    /// Reads the first `N` elements of `source`, at any alignment.
    ///
    /// # Panics
    ///
    /// If `source` is shorter.
    #[inline(always)]
    #[track_caller]
    pub fn load(source: &[T]) -> Self {
        let Some(lanes) = source.first_chunk() else { too_short(source.len(), N) };
        Self(*lanes)
    }

    /// Writes the first `N` elements of `out`, at any alignment.
    ///
    /// # Panics
    ///
    /// If `out` is shorter.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, out: &mut [T]) {
        let Some(lanes) = out.first_chunk_mut() else { too_short(out.len(), N) };
        *lanes = self.0;
    }

    /// The lesser of each pair of lanes; for floats, as [`Op::Min`].
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        self.combine(Op::Min, other)
    }

    /// The greater of each pair of lanes; for floats, as [`Op::Max`].
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.combine(Op::Max, other)
    }

    comparisons!(lanes_eq ==, lanes_ne !=, lanes_lt <, lanes_le <=, lanes_gt >, lanes_ge >=);

    /// Converts each lane to any other lane type. To a float it rounds once, to nearest even. To an integer it
    /// truncates and saturates, and NaN gives 0. [`widen`](Self::widen) and [`narrow`](Self::narrow) are faster.
    #[inline(always)]
    pub fn convert<U: Lane>(self) -> Vector<U, N> {
        Vector(each(|i| U::cast_from(self.0[i].into_f64())))
    }

    #[inline(always)]
    fn combine(mut self, op: Op, other: Self) -> Self {
        T::combine(op, &mut self.0, &other.0);
        self
    }
}

impl<T: NarrowLane, const N: usize> Vector<T, N> {
    /// The same values, in the same order, in lanes of twice the width.
    #[inline(always)]
    pub fn widen(self) -> Vector<T::Wide, N> {
        Vector(T::widen_lanes(&self.0))
    }

    /// The nearest values to those of `wide`: floats round to even, and integers saturate.
    #[inline(always)]
    pub fn narrow(wide: Vector<T::Wide, N>) -> Self {
        Self(T::narrow_lanes(&wide.0))
    }
}

#[cold]
#[track_caller]
fn too_short(length: usize, lanes: usize) -> ! {
    panic!("a slice of {length} elements is too short for a vector of {lanes} lanes")
}

macro_rules! operators {
    ($($trait:ident $method:ident $assign_trait:ident $assign:ident),+) => {$(
        impl<T: Lane, const N: usize> $trait for Vector<T, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.combine(Op::$trait, other)
            }
        }

        impl<T: Lane, const N: usize> $assign_trait for Vector<T, N> {
            #[inline(always)]
            fn $assign(&mut self, other: Self) {
                T::combine(Op::$trait, &mut self.0, &other.0);
            }
        }
    )+};
}

operators!(
    Add add AddAssign add_assign,
    Sub sub SubAssign sub_assign,
    Mul mul MulAssign mul_assign,
    Div div DivAssign div_assign
);

impl<T: Lane, const N: usize> Neg for Vector<T, N> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(each(|i| self.0[i].negate()))
    }
}

/// Zero in every lane.
impl<T: Lane, const N: usize> Default for Vector<T, N> {
    #[inline(always)]
    fn default() -> Self {
        Self::broadcast(T::zeroed())
    }
}

impl<T, I: SliceIndex<[T]>, const N: usize> Index<I> for Vector<T, N> {
    type Output = I::Output;

    #[inline(always)]
    fn index(&self, lanes: I) -> &I::Output {
        &self.0[lanes]
    }
}

impl<T, I: SliceIndex<[T]>, const N: usize> IndexMut<I> for Vector<T, N> {
    #[inline(always)]
    fn index_mut(&mut self, lanes: I) -> &mut I::Output {
        &mut self.0[lanes]
    }
}
