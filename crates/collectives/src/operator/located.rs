//! The least and the greatest value, with where it came from.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};
use rankwire_core::{Datatype, Element};

use super::Operator;

/// A value and a location, such as a rank or an index: the element of [`MinLoc`] and [`MaxLoc`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Located<T> {
    value: T,
    location: u64,
}

impl<T: Element> Located<T> {
    /// `value`, found at `location`.
    pub fn new(value: T, location: usize) -> Self {
        Located { value, location: location as u64 }
    }

    /// The value.
    pub fn value(self) -> T {
        self.value
    }

    /// Where it was found.
    pub fn location(self) -> usize {
        self.location as usize
    }
}

impl<T: Element> Element for Located<T> {
    const DATATYPE: Datatype = Datatype::generic::<Self>("Located", T::DATATYPE);
}

impl<T: Element + PartialEq> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.value(), self.location()) == (other.value(), other.location())
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.value(), self.location())
    }
}

/// The least [`Located`] value (`MPI_MINLOC`). A NaN wins, and a tie goes to the lowest location.
#[derive(Clone, Copy, Debug)]
pub struct MinLoc;

/// The greatest [`Located`] value (`MPI_MAXLOC`). A NaN wins, and a tie goes to the lowest location.
#[derive(Clone, Copy, Debug)]
pub struct MaxLoc;

/// `orient` turns the order of two values so that the winner is the lesser.
#[inline]
fn winner<T: Element + PartialOrd>(
    left: Located<T>,
    right: Located<T>,
    orient: fn(Ordering) -> Ordering,
) -> Located<T> {
    let (a, b) = (left.value(), right.value());
    let is_number = |value: T| value.partial_cmp(&value).is_some();
    let order = a.partial_cmp(&b).map_or_else(|| is_number(a).cmp(&is_number(b)), orient);
    if order.then(left.location().cmp(&right.location())).is_le() { left } else { right }
}

macro_rules! located {
    ($($name:ident = $code:literal: $orient:expr),*) => {$(
        impl<T: Element + PartialOrd> Operator<Located<T>> for $name {
            type Partial = Located<T>;

            fn code(&self) -> u64 {
                $code
            }

            #[inline]
            fn apply(&self, left: Located<T>, right: Located<T>) -> Located<T> {
                winner(left, right, $orient)
            }
        }
    )*};
}

located!(MinLoc = 11: std::convert::identity, MaxLoc = 12: Ordering::reverse);
