//! The operators of reductions, and the loops that apply them.

mod builtin;
mod located;

use std::any::TypeId;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use rankwire_core::{Element, OperatorId, Rank};
use rankwire_numeric::SimdLevel;
use smallvec::SmallVec;

pub use builtin::{BitAnd, BitOr, BitXor, LogicalAnd, LogicalOr, LogicalXor, Max, Min, Product, Sum, ThroughF32};
pub use located::{Located, MaxLoc, MinLoc};

type Pair<T> = fn(&mut [T], &[T]);

/// A way to combine two elements. It must be associative, and need not be commutative.
///
/// Any `Fn(T, T) -> T` that borrows nothing is one: a reduction may apply it while its operation is not polled.
/// Its first argument comes from the lower ranks.
pub trait Operator<T: Element>: Send + Sync + 'static {
    /// The type in which partial results are kept and sent: `f32` for 16-bit floats, and otherwise `T`.
    type Partial: Element;

    /// Widens, combines and narrows in one pass, for a commutative operator on just two ranks.
    #[doc(hidden)]
    const PAIR: Option<Pair<T>> = None;

    /// Whether [`code`](Self::code) names one of the operators on numbers, which a GPU can apply too.
    #[doc(hidden)]
    const IS_BUILTIN: bool = false;

    /// Tells operators apart, so that ranks which use different ones get an error. All closures have the same code.
    fn code(&self) -> u64;

    /// `left ∘ right`, where `left` comes from the lower ranks.
    fn apply(&self, left: Self::Partial, right: Self::Partial) -> Self::Partial;

    /// Sets each `left[i]` to `left[i] ∘ right[i]`.
    #[doc(hidden)]
    #[inline]
    fn combine(&self, left: &mut [Self::Partial], right: &[Self::Partial]) {
        vectorised(
            left.len(),
            #[inline(always)]
            || left.iter_mut().zip(right).for_each(|(left, &right)| *left = self.apply(*left, right)),
        );
    }

    /// Converts elements to partial results. Not called if the two types are the same.
    fn widen(&self, values: &[T], out: &mut [Self::Partial]) {
        out.copy_from_slice(cast_slice(values));
    }

    /// Converts final results back. Not called if the two types are the same.
    fn narrow(&self, partials: &[Self::Partial], out: &mut [T]) {
        out.copy_from_slice(cast_slice(partials));
    }
}

impl<T: Element, F: Fn(T, T) -> T + Send + Sync + 'static> Operator<T> for F {
    type Partial = T;

    fn code(&self) -> u64 {
        0
    }

    #[inline(always)]
    fn apply(&self, left: T, right: T) -> T {
        self(left, right)
    }
}

#[inline(always)]
pub(crate) fn get_operator_id<T: Element, O: Operator<T>>(op: &O) -> OperatorId {
    OperatorId { code: op.code(), get_type_name: std::any::type_name::<O> }
}

/// Whether elements are their own partial results.
#[inline]
pub(crate) fn is_direct<T: Element, O: Operator<T>>() -> bool {
    TypeId::of::<T>() == TypeId::of::<O::Partial>()
}

/// Runs a loop over `len` elements, compiled for this processor when that is worth the dispatch.
#[inline(always)]
pub(crate) fn vectorised(len: usize, kernel: impl FnOnce()) {
    if len < 16 { kernel() } else { SimdLevel::detect().run(kernel) }
}

/// Which operand another rank's values are.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Left,
    Right,
}

impl Side {
    #[inline]
    pub fn of(other: Rank, rank: Rank) -> Side {
        if other < rank { Side::Left } else { Side::Right }
    }
}

/// Combines `theirs` into `mine`.
#[inline]
pub(crate) fn merge<T: Element, O: Operator<T>>(op: &O, mine: &mut [O::Partial], theirs: &[O::Partial], side: Side) {
    match side {
        Side::Right => op.combine(mine, theirs),
        Side::Left => vectorised(
            mine.len(),
            #[inline(always)]
            || mine.iter_mut().zip(theirs).for_each(|(mine, &theirs)| *mine = op.apply(theirs, *mine)),
        ),
    }
}

/// Converts elements to partial results, or copies them.
#[inline]
pub(crate) fn load<T: Element, O: Operator<T>>(op: &O, values: &[T], out: &mut [O::Partial]) {
    if is_direct::<T, O>() { out.copy_from_slice(cast_slice(values)) } else { op.widen(values, out) }
}

/// Scratch space for partial results.
pub(crate) struct Partials<T: Element, O: Operator<T>>(SmallVec<O::Partial, 4>);

impl<T: Element, O: Operator<T>> Partials<T, O> {
    #[inline]
    pub fn new() -> Self {
        Partials(SmallVec::from([O::Partial::zeroed(); 4]))
    }

    /// Room for `count`, holding anything.
    #[inline]
    pub fn room(&mut self, count: usize) -> &mut [O::Partial] {
        if self.0.len() < count {
            self.0 = smallvec::from_elem(Zeroable::zeroed(), count);
        }
        &mut self.0[..count]
    }

    /// A copy of `values` as partial results.
    #[inline]
    pub fn copy(&mut self, op: &O, values: &[T]) -> &mut [O::Partial] {
        let room = self.room(values.len());
        load(op, values, room);
        room
    }

    /// `values` as partial results: themselves if possible. [`close`](Self::close) makes sure that they get the
    /// changes.
    #[inline]
    pub fn open<'a>(&'a mut self, op: &O, values: &'a mut [T]) -> &'a mut [O::Partial] {
        if is_direct::<T, O>() { cast_slice_mut(values) } else { self.copy(op, values) }
    }

    #[inline]
    pub fn close(&self, op: &O, values: &mut [T], range: Range<usize>) {
        if !is_direct::<T, O>() {
            op.narrow(&self.0[range.clone()], &mut values[range]);
        }
    }
}
