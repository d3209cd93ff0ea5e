//! The result of comparing vectors.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use super::{Lane, Vector, each};

/// One `bool` for each of `N` lanes. Masks combine with `&`, `|`, `^` and `!`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mask<const N: usize>(pub [bool; N]);

impl<const N: usize> Mask<N> {
    /// Whether every lane is true.
    #[inline(always)]
    pub fn all(self) -> bool {
        !(!self).any()
    }

    /// Whether some lane is true.
    #[inline(always)]
    pub fn any(self) -> bool {
        self.0.iter().fold(false, |any, &lane| any | lane)
    }

    /// How many lanes are true.
    #[inline(always)]
    pub fn count(self) -> usize {
        self.0.iter().filter(|&&lane| lane).count()
    }

    /// Takes each lane from `if_true` or `if_false`.
    #[inline(always)]
    pub fn select<T: Lane>(self, if_true: Vector<T, N>, if_false: Vector<T, N>) -> Vector<T, N> {
        Vector(each(|i| std::hint::select_unpredictable(self.0[i], if_true.0[i], if_false.0[i])))
    }
}

impl<const N: usize> Not for Mask<N> {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(each(|i| !self.0[i]))
    }
}

macro_rules! logic {
    ($($trait:ident $method:ident),+) => {$(
        impl<const N: usize> $trait for Mask<N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(each(|i| self.0[i].$method(other.0[i])))
            }
        }
    )+};
}

logic!(BitAnd bitand, BitOr bitor, BitXor bitxor);
