//! A block for each rank, one after another in a slice.

use std::ops::Range;

use rankwire_core::{Error, Rank, Step};
use smallvec::SmallVec;

use crate::call::Scope;

/// Refuses the call unless `len` is `count` for each rank.
#[inline]
pub(crate) fn check_equal(scope: Scope<'_>, call: &str, len: usize, count: usize) -> Step {
    let size = scope.comm.size();
    if count.checked_mul(size) == Some(len) {
        return Ok(());
    }
    refuse(scope, move || {
        format!("{call} needs the same share for each of {size} ranks ({count} each), but got {len} in all")
    })
}

/// Refuses the call unless there is a count for each rank, and they add up to `len`.
#[inline]
pub(crate) fn check(scope: Scope<'_>, call: &str, counts: &[usize], len: usize) -> Step {
    let (given, size) = (counts.len(), scope.comm.size());
    let sum = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
    if (given, sum) == (size, len) {
        return Ok(());
    }
    refuse(scope, move || {
        format!("{call} needs {size} counts that add up to {len}, but got {given} that add up to {sum}")
    })
}

/// Like [`check`], and this rank's count must be `own`.
#[inline]
pub(crate) fn check_own(scope: Scope<'_>, call: &str, counts: &[usize], len: usize, own: usize) -> Step {
    check(scope, call, counts, len)?;
    match counts[scope.comm.rank()] {
        count if count == own => Ok(()),
        count => refuse(scope, move || format!("{call} has a count of {count} for this rank's own block of {own}")),
    }
}

#[cold]
fn refuse(scope: Scope<'_>, problem: impl FnOnce() -> String) -> Step {
    scope.refuse(Error::invalid(problem()))
}

/// Each rank and its block, for counts that have been checked.
#[inline]
pub(crate) fn blocks(counts: impl Iterator<Item = usize>) -> impl Iterator<Item = (Rank, Range<usize>)> {
    let mut end = 0;
    counts
        .map(move |count| {
            end += count;
            end - count..end
        })
        .enumerate()
}

/// Where each block starts, and where the last one ends.
pub(crate) struct Starts(SmallVec<usize, 4>);

impl Starts {
    #[inline]
    pub fn new(counts: &[usize]) -> Starts {
        let mut starts = smallvec::from_elem::<usize, 4>(0, counts.len() + 1);
        for (rank, &count) in counts.iter().enumerate() {
            starts[rank + 1] = starts[rank].saturating_add(count);
        }
        Starts(starts)
    }

    #[inline]
    pub fn at(&self, rank: Rank) -> usize {
        self.0[rank]
    }

    #[inline]
    pub fn block(&self, rank: Rank) -> Range<usize> {
        self.0[rank]..self.0[rank + 1]
    }
}
