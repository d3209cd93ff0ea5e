//! Plain loops for the compiler to vectorise. They define the results, and finish the tails of the other levels.

use super::PARTIALS;
use crate::{Float16, Op};

#[inline]
pub(crate) fn widen<T: Float16>(source: &[T], out: &mut [f32]) {
    for (out, value) in out.iter_mut().zip(source) {
        *out = value.to();
    }
}

#[inline]
pub(crate) fn narrow<T: Float16>(source: &[f32], out: &mut [T]) {
    for (out, &value) in out.iter_mut().zip(source) {
        *out = T::nearest(value);
    }
}

/// With no `left`, `out` is the left operand.
pub(crate) fn combine<T: Float16>(op: Op, left: Option<&[T]>, right: &[T], out: &mut [T]) {
    specialise!(op, OP => match left {
        Some(left) => {
            for ((out, left), right) in out.iter_mut().zip(left).zip(right) {
                *out = T::nearest(OP.apply(left.to(), right.to()));
            }
        }
        None => {
            for (out, right) in out.iter_mut().zip(right) {
                *out = T::nearest(OP.apply(out.to(), right.to()));
            }
        }
    })
}

pub(crate) fn accumulate<T: Float16>(op: Op, totals: &mut [f32], right: &[T]) {
    specialise!(op, OP => for (total, right) in totals.iter_mut().zip(right) {
        *total = OP.apply(*total, right.to());
    })
}

/// The partial sums of `values`, each multiplied by its weight if there are weights.
pub(crate) fn partial_sums<T: Float16>(values: &[[T; PARTIALS]], weights: Option<&[[T; PARTIALS]]>) -> [f32; PARTIALS] {
    let mut sums = [0.0; PARTIALS];
    match weights {
        Some(weights) => {
            for (values, weights) in values.iter().zip(weights) {
                for ((sum, value), weight) in sums.iter_mut().zip(values).zip(weights) {
                    *sum += value.to::<f32>() * weight.to::<f32>();
                }
            }
        }
        None => {
            for values in values {
                for (sum, value) in sums.iter_mut().zip(values) {
                    *sum += value.to::<f32>();
                }
            }
        }
    }
    sums
}
