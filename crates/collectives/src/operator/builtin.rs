//! The operators on numbers.

use rankwire_numeric::{self as numeric, Float16, bf16, f16};

use super::{Operator, Pair};

macro_rules! declare {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;
    )*};
}

declare! {
    /// Addition. Integers wrap.
    Sum,
    /// Multiplication. Integers wrap.
    Product,
    /// The least. For floats, a NaN anywhere gives NaN, and -0 is below +0.
    Min,
    /// The greatest. For floats, a NaN anywhere gives NaN, and -0 is below +0.
    Max,
    /// Bitwise and, of integers.
    BitAnd,
    /// Bitwise or, of integers.
    BitOr,
    /// Bitwise exclusive or, of integers.
    BitXor,
    /// Whether all are true. Any integer but 0 is true.
    LogicalAnd,
    /// Whether any is true. Any integer but 0 is true.
    LogicalOr,
    /// Whether an odd number are true. Any integer but 0 is true.
    LogicalXor,
}

macro_rules! operator {
    ($name:ident = $code:literal for $($type:ty),*: |$left:ident, $right:ident| $apply:expr) => {$(
        impl Operator<$type> for $name {
            type Partial = $type;
            const IS_BUILTIN: bool = true;

            fn code(&self) -> u64 {
                $code
            }

            #[inline(always)]
            fn apply(&self, $left: $type, $right: $type) -> $type {
                $apply
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty),*) => {
        operator!(Sum = 1 for $($type),*: |a, b| a.wrapping_add(b));
        operator!(Product = 2 for $($type),*: |a, b| a.wrapping_mul(b));
        operator!(Min = 3 for $($type),*: |a, b| a.min(b));
        operator!(Max = 4 for $($type),*: |a, b| a.max(b));
        operator!(BitAnd = 5 for $($type),*: |a, b| a & b);
        operator!(BitOr = 6 for $($type),*: |a, b| a | b);
        operator!(BitXor = 7 for $($type),*: |a, b| a ^ b);
        operator!(LogicalAnd = 8 for $($type),*: |a, b| ((a != 0) & (b != 0)).into());
        operator!(LogicalOr = 9 for $($type),*: |a, b| ((a != 0) | (b != 0)).into());
        operator!(LogicalXor = 10 for $($type),*: |a, b| ((a != 0) ^ (b != 0)).into());
    };
}

integers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
operator!(Sum = 1 for f32, f64: |a, b| a + b);
operator!(Product = 2 for f32, f64: |a, b| a * b);
operator!(Min = 3 for f32, f64: |a, b| if a < b || a.is_nan() || a == b && a.is_sign_negative() { a } else { b });
operator!(Max = 4 for f32, f64: |a, b| if a > b || a.is_nan() || a == b && a.is_sign_positive() { a } else { b });

/// Makes an operator on `f32`, such as a closure, into one on `f16` and `bf16` that rounds only the final result.
/// [`Sum`], [`Product`], [`Min`] and [`Max`] work that way by themselves.
#[derive(Clone, Copy, Debug)]
pub struct ThroughF32<O>(pub O);

/// The items of an operator on `$type` that works by the `f32` operator `$inner`.
macro_rules! through_f32 {
    ($type:ty, |$this:ident| $inner:expr) => {
        type Partial = f32;

        fn code(&self) -> u64 {
            let $this = self;
            Operator::<f32>::code($inner)
        }

        #[inline(always)]
        fn apply(&self, left: f32, right: f32) -> f32 {
            let $this = self;
            Operator::<f32>::apply($inner, left, right)
        }

        fn widen(&self, values: &[$type], out: &mut [f32]) {
            numeric::widen(values, out);
        }

        fn narrow(&self, partials: &[f32], out: &mut [$type]) {
            numeric::narrow(partials, out);
        }
    };
}

impl<T: Float16 + rankwire_core::Element, O: Operator<f32, Partial = f32>> Operator<T> for ThroughF32<O> {
    const IS_BUILTIN: bool = O::IS_BUILTIN;

    through_f32!(T, |this| &this.0);
}

macro_rules! floats16 {
    ($($type:ty),*) => {$(
        floats16!($type: Sum = Add, Product = Mul, Min = Min, Max = Max);
    )*};
    ($type:ty: $($name:ident = $op:ident),*) => {$(
        impl Operator<$type> for $name {
            const IS_BUILTIN: bool = true;
            const PAIR: Option<Pair<$type>> =
                Some(|mine, theirs| numeric::combine_assign(numeric::Op::$op, mine, theirs));

            through_f32!($type, |this| this);
        }
    )*};
}

floats16!(f16, bf16);
