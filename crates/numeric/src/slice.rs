//! Conversion, arithmetic and sums over slices of 16-bit floats.

use crate::kernels::{PARTIALS, dispatch};
use crate::{Float16, Op, SimdLevel};

/// How many terms an `f32` partial sum takes before it moves to `f64`. This sets the error bound of [`sum`].
const TERMS_PER_PARTIAL: usize = 128;

/// Converts each value to `f32`, exactly.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
#[track_caller]
pub fn widen<T: Float16>(source: &[T], out: &mut [f32]) {
    SimdLevel::detect().widen(source, out);
}

/// Rounds each value to the nearest `T`, ties to even.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
#[track_caller]
pub fn narrow<T: Float16>(source: &[f32], out: &mut [T]) {
    SimdLevel::detect().narrow(source, out);
}

/// Sets `out[i]` to `left[i] op right[i]`, correctly rounded.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
#[track_caller]
pub fn combine<T: Float16>(op: Op, left: &[T], right: &[T], out: &mut [T]) {
    SimdLevel::detect().combine(op, left, right, out);
}

/// Sets `left[i]` to `left[i] op right[i]`, correctly rounded.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
#[track_caller]
pub fn combine_assign<T: Float16>(op: Op, left: &mut [T], right: &[T]) {
    SimdLevel::detect().combine_assign(op, left, right);
}

/// Sets `totals[i]` to `totals[i] op right[i]` in `f32`. To reduce many slices with one rounding to 16 bits,
/// [`widen`] the first, accumulate the others, and [`narrow`] the result.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
#[track_caller]
pub fn accumulate<T: Float16>(op: Op, totals: &mut [f32], right: &[T]) {
    SimdLevel::detect().accumulate(op, totals, right);
}

/// The sum of the values, added in an order that depends only on their number. An empty slice gives 0.
///
/// Runs of 128 terms are added in `f32`, and their totals in `f64`. So for up to 2<sup>40</sup> values the error is
/// at most 2<sup>-16</sup> of the sum of their magnitudes, unless a run overflows `f32`, as only `bf16` can.
#[inline]
pub fn sum<T: Float16>(values: &[T]) -> f32 {
    SimdLevel::detect().sum(values)
}

/// The sum of `left[i] * right[i]`, with the order and error bound of [`sum`].
///
/// Each product is exact, except for a product of `bf16` values outside the normal range of `f32`.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
#[track_caller]
pub fn dot<T: Float16>(left: &[T], right: &[T]) -> f32 {
    SimdLevel::detect().dot(left, right)
}

/// The slice functions on a chosen level, for tests and benchmarks. Each also panics if the CPU lacks the level.
impl SimdLevel {
    /// [`widen`] on this level.
    #[inline]
    #[track_caller]
    pub fn widen<T: Float16>(self, source: &[T], out: &mut [f32]) {
        same_length(source.len(), out.len());
        dispatch!(self, widen(source, out));
    }

    /// [`narrow`] on this level.
    #[inline]
    #[track_caller]
    pub fn narrow<T: Float16>(self, source: &[f32], out: &mut [T]) {
        same_length(source.len(), out.len());
        dispatch!(self, narrow(source, out));
    }

    /// [`combine`] on this level.
    #[inline]
    #[track_caller]
    pub fn combine<T: Float16>(self, op: Op, left: &[T], right: &[T], out: &mut [T]) {
        same_length(left.len(), right.len());
        same_length(left.len(), out.len());
        dispatch!(self, combine(op, Some(left), right, out));
    }

    /// [`combine_assign`] on this level.
    #[inline]
    #[track_caller]
    pub fn combine_assign<T: Float16>(self, op: Op, left: &mut [T], right: &[T]) {
        same_length(left.len(), right.len());
        dispatch!(self, combine(op, None, right, left));
    }

    /// [`accumulate`] on this level.
    #[inline]
    #[track_caller]
    pub fn accumulate<T: Float16>(self, op: Op, totals: &mut [f32], right: &[T]) {
        same_length(totals.len(), right.len());
        dispatch!(self, accumulate(op, totals, right));
    }

    /// [`sum`] on this level.
    #[track_caller]
    pub fn sum<T: Float16>(self, values: &[T]) -> f32 {
        self.weighted_sum(values, None)
    }

    /// [`dot`] on this level.
    #[track_caller]
    pub fn dot<T: Float16>(self, left: &[T], right: &[T]) -> f32 {
        same_length(left.len(), right.len());
        self.weighted_sum(left, Some(right))
    }

    #[track_caller]
    fn weighted_sum<T: Float16>(self, values: &[T], weights: Option<&[T]>) -> f32 {
        self.require();
        let (rows, tail) = values.as_chunks::<PARTIALS>();
        let weights = weights.map(<[T]>::as_chunks::<PARTIALS>);
        let mut total = 0.0;
        for (run, rows) in rows.chunks(TERMS_PER_PARTIAL).enumerate() {
            let weights = weights.map(|(weights, _)| &weights[run * TERMS_PER_PARTIAL..][..rows.len()]);
            total += fold(dispatch!(self, partial_sums(rows, weights)));
        }
        for (i, value) in tail.iter().enumerate() {
            total += value.to::<f64>() * weights.map_or(1.0, |(_, tail)| tail[i].to());
        }
        total as f32
    }
}

/// Adds the partial sums as a tree, whose additions overlap.
#[inline]
fn fold(partials: [f32; PARTIALS]) -> f64 {
    let mut sums = partials.map(f64::from);
    let mut width = PARTIALS;
    while width > 1 {
        width /= 2;
        for i in 0..width {
            sums[i] += sums[i + width];
        }
    }
    sums[0]
}

#[inline]
#[track_caller]
fn same_length(first: usize, second: usize) {
    assert!(first == second, "slices of {first} and {second} elements: the lengths must be equal");
}
