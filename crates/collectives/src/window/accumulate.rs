//! Applies an epoch's accumulates.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use rankwire_core::{Element, OperatorId};

use crate::operator::{Operator, get_operator_id, is_direct};

/// An operator without its type of partial results, so that an epoch's type need not name it.
pub(super) trait Accumulator<T>: Send + Sync {
    /// Its code differs from that of a fence with no operator.
    fn get_id(&self) -> OperatorId;

    /// Whether each [`accumulate`](Self::accumulate) rounds, so that there must be only one.
    fn rounds(&self) -> bool;

    /// Combines each operand, in order, into the elements from its offset on.
    fn accumulate(&self, elements: &mut [T], operands: &[(usize, &[T])]);
}

impl<T: Element, O: Operator<T>> Accumulator<T> for O {
    fn get_id(&self) -> OperatorId {
        OperatorId { code: !self.code(), ..get_operator_id(self) }
    }

    fn rounds(&self) -> bool {
        !is_direct::<T, O>()
    }

    fn accumulate(&self, elements: &mut [T], operands: &[(usize, &[T])]) {
        if is_direct::<T, O>() {
            for &(offset, operand) in operands {
                self.combine(cast_slice_mut(&mut elements[offset..][..operand.len()]), cast_slice(operand));
            }
            return;
        }
        let widened = |values: &[T]| {
            let mut wide = vec![O::Partial::zeroed(); values.len()];
            self.widen(values, &mut wide);
            wide
        };
        let spans = merged(operands.iter().map(|(offset, operand)| *offset..offset + operand.len()).collect());
        let mut totals: Vec<_> = spans.iter().map(|span| widened(&elements[span.clone()])).collect();
        for &(offset, operand) in operands {
            let span = spans.partition_point(|span| span.end <= offset);
            self.combine(&mut totals[span][offset - spans[span].start..][..operand.len()], &widened(operand));
        }
        spans.into_iter().zip(totals).for_each(|(span, total)| self.narrow(&total, &mut elements[span]));
    }
}

/// The union of the ranges, as disjoint ones in ascending order.
fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
    ranges
}
