//! Reduces slices that are all in this address space, in the order of the [`Tree`], a block at a time.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use rankwire_core::Element;

use crate::flow::count_elements;
use crate::operator::{Operator, is_direct, load, vectorised};
use crate::tree::Tree;

/// Small enough that a block for each level of the tree stays in the first-level cache.
const BLOCK_BYTES: usize = 2 << 10;

/// Replaces every rank's slice by the reduction of them all.
pub(super) fn replace_all<T: Element, O: Operator<T>>(slices: &mut [&mut [T]], op: &O) {
    if let [left, right] = slices {
        if is_direct::<T, O>() {
            return replace_both(cast_slice_mut(left), cast_slice_mut(right), op);
        }
        if let Some(pair) = O::PAIR {
            let block = count_elements::<T>(BLOCK_BYTES);
            return left.chunks_mut(block).zip(right.chunks_mut(block)).for_each(|(left, right)| {
                pair(left, right);
                right.copy_from_slice(left);
            });
        }
    }
    let (tree, block, count) = (Tree::new(slices.len()), count_elements::<O::Partial>(BLOCK_BYTES), slices[0].len());
    let mut stack = vec![O::Partial::zeroed(); block.min(count) * (tree.leaves.ilog2() as usize + 2)];
    for range in (0..count).step_by(block).map(|start| start..count.min(start + block)) {
        BlockReduction { tree, slices, range: range.clone(), op }.reduce_leaves(0, tree.leaves, &mut stack);
        let (result, [first, rest @ ..]) = (&stack[..range.len()], &mut *slices) else { return };
        let first = &mut first[range.clone()];
        if is_direct::<T, O>() {
            first.copy_from_slice(cast_slice(result))
        } else {
            op.narrow(result, first)
        }
        rest.iter_mut().for_each(|slice| slice[range.clone()].copy_from_slice(first));
    }
}

fn replace_both<T: Element, O: Operator<T>>(left: &mut [O::Partial], right: &mut [O::Partial], op: &O) {
    vectorised(
        left.len(),
        #[inline(always)]
        || {
            for (left, right) in left.iter_mut().zip(right) {
                let result = op.apply(*left, *right);
                (*left, *right) = (result, result);
            }
        },
    );
}

struct BlockReduction<'a, T, O> {
    tree: Tree,
    slices: &'a [&'a mut [T]],
    range: Range<usize>,
    op: &'a O,
}

impl<T: Element, O: Operator<T>> BlockReduction<'_, T, O> {
    /// Reduces `width` leaves into the start of `stack`, and uses the rest as scratch space.
    fn reduce_leaves(&self, first: usize, width: usize, stack: &mut [O::Partial]) {
        let len = self.range.len();
        match &self.slices[self.tree.get_subtree(first, width)] {
            [only] => load(self.op, &only[self.range.clone()], &mut stack[..len]),
            [left, right] => self.reduce_pair(&left[self.range.clone()], &right[self.range.clone()], stack),
            _ => {
                self.reduce_leaves(first, width / 2, stack);
                let (left, rest) = stack.split_at_mut(len);
                self.reduce_leaves(first + width / 2, width / 2, rest);
                self.op.combine(left, &rest[..len]);
            }
        }
    }

    fn reduce_pair(&self, left: &[T], right: &[T], stack: &mut [O::Partial]) {
        let (out, rest) = stack.split_at_mut(left.len());
        if !is_direct::<T, O>() {
            let rest = &mut rest[..left.len()];
            self.op.widen(left, out);
            self.op.widen(right, rest);
            return self.op.combine(out, rest);
        }
        let operands = cast_slice(left).iter().zip(cast_slice(right));
        vectorised(
            out.len(),
            #[inline(always)]
            || out.iter_mut().zip(operands).for_each(|(out, (&left, &right))| *out = self.op.apply(left, right)),
        );
    }
}
