//! The loops that AVX2 and AVX-512 share. They are a macro because a function cannot be generic over CPU features.
//!
//! The calling module supplies `LANES` and `Floats`, a register of that many `f32`, and these functions:
//!
//! - `apply`: [`Op::apply`](crate::Op::apply) on each lane.
//! - `widen_f16`, `widen_bf16`, `narrow_f16`: convert one register. `narrow_bf16` converts two.
//! - `split_bf16`, `join_bf16`: convert a block to and from its even and odd elements, which needs no shuffle.
//!   `join_bf16` does not look for NaNs: one that comes from `bf16` operands has 16 zero bits at its end, so rounding
//!   leaves it as it is.

macro_rules! loops {
    ($features:literal) => {
        use bytemuck::cast;

        use super::{PARTIALS, portable};
        use crate::{Float16, Op};

        /// As many 16-bit values as fill a register.
        const BLOCK: usize = 2 * LANES;

        /// How many values to take singly, so that no later store straddles two cache lines. It pays only if many follow.
        #[inline]
        fn lead(out: &[f32]) -> usize {
            if out.len() < 1024 { 0 } else { out.as_ptr().align_offset(size_of::<Floats>()) % LANES }
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn widen_lanes<T: Float16>(values: [T; LANES]) -> Floats {
            if T::IS_BF16 { widen_bf16(cast(values)) } else { widen_f16(cast(values)) }
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn narrow_block<T: Float16>([first, second]: [Floats; 2]) -> [T; BLOCK] {
            if T::IS_BF16 { cast(narrow_bf16(first, second)) } else { cast([narrow_f16(first), narrow_f16(second)]) }
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn combine_block<T: Float16>(op: Op, left: [T; BLOCK], right: [T; BLOCK]) -> [T; BLOCK] {
            if T::IS_BF16 {
                let (left, right) = (split_bf16(cast(left)), split_bf16(cast(right)));
                cast(join_bf16(apply(op, left[0], right[0]), apply(op, left[1], right[1])))
            } else {
                let [left, right]: [[[T; LANES]; 2]; 2] = cast([left, right]);
                let half = |i: usize| apply(op, widen_lanes(left[i]), widen_lanes(right[i]));
                narrow_block([half(0), half(1)])
            }
        }

        #[target_feature(enable = $features)]
        pub(crate) fn widen<T: Float16>(source: &[T], out: &mut [f32]) {
            let ((source_lead, source), (out_lead, out)) = (source.split_at(lead(out)), out.split_at_mut(lead(out)));
            portable::widen(source_lead, out_lead);
            let ((source, source_tail), (out, out_tail)) = (source.as_chunks(), out.as_chunks_mut::<LANES>());
            for (out, &values) in out.iter_mut().zip(source) {
                *out = cast(widen_lanes(values));
            }
            portable::widen(source_tail, out_tail);
        }

        #[target_feature(enable = $features)]
        pub(crate) fn narrow<T: Float16>(source: &[f32], out: &mut [T]) {
            let ((source, source_tail), (out, out_tail)) = (source.as_chunks::<BLOCK>(), out.as_chunks_mut());
            for (out, &values) in out.iter_mut().zip(source) {
                *out = narrow_block(cast(values));
            }
            portable::narrow(source_tail, out_tail);
        }

        #[target_feature(enable = $features)]
        pub(crate) fn combine<T: Float16>(op: Op, left: Option<&[T]>, right: &[T], out: &mut [T]) {
            let ((right, right_tail), (out, out_tail)) = (right.as_chunks(), out.as_chunks_mut());
            specialise!(op, OP => match left {
                Some(left) => {
                    for ((out, &left), &right) in out.iter_mut().zip(left.as_chunks().0).zip(right) {
                        *out = combine_block(OP, left, right);
                    }
                }
                None => {
                    for (out, &right) in out.iter_mut().zip(right) {
                        *out = combine_block(OP, *out, right);
                    }
                }
            });
            if !out_tail.is_empty() {
                portable::combine(op, left.map(|left| left.as_chunks::<BLOCK>().1), right_tail, out_tail);
            }
        }

        #[target_feature(enable = $features)]
        pub(crate) fn accumulate<T: Float16>(op: Op, totals: &mut [f32], right: &[T]) {
            let lead = lead(totals);
            let ((right_lead, right), (totals_lead, totals)) = (right.split_at(lead), totals.split_at_mut(lead));
            if lead > 0 {
                portable::accumulate(op, totals_lead, right_lead);
            }
            let ((right, right_tail), (totals, totals_tail)) = (right.as_chunks(), totals.as_chunks_mut::<LANES>());
            specialise!(op, OP => for (totals, &right) in totals.iter_mut().zip(right) {
                *totals = cast(apply(OP, cast(*totals), widen_lanes(right)));
            });
            if !totals_tail.is_empty() {
                portable::accumulate(op, totals_tail, right_tail);
            }
        }

        #[target_feature(enable = $features)]
        pub(crate) fn partial_sums<T: Float16>(
            values: &[[T; PARTIALS]],
            weights: Option<&[[T; PARTIALS]]>,
        ) -> [f32; PARTIALS] {
            let mut sums: [Floats; PARTIALS / LANES] = cast([0.0f32; PARTIALS]);
            let register = |row: &[T; PARTIALS], i: usize| widen_lanes(row.as_chunks().0[i]);
            match weights {
                Some(weights) => {
                    for (values, weights) in values.iter().zip(weights) {
                        for (i, sum) in sums.iter_mut().enumerate() {
                            // Not fused: that would differ from the portable level where a product underflows.
                            *sum = apply(Op::Add, *sum, apply(Op::Mul, register(values, i), register(weights, i)));
                        }
                    }
                }
                None => {
                    for values in values {
                        for (i, sum) in sums.iter_mut().enumerate() {
                            *sum = apply(Op::Add, *sum, register(values, i));
                        }
                    }
                }
            }
            cast(sums)
        }
    };
}
