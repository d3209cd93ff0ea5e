//! Restores a window whose fence fails part of the way through writes that are not atomic for each element.

use std::ops::Range;

use rankwire_core::Element;

use super::plan::{Accesses, Verb};

/// No transport cuts a message inside an element whose size is a power of two up to this.
const MAX_UNSPLIT_SIZE: usize = 16;

pub(super) struct UndoLog<'a, T: Element> {
    pub elements: &'a mut Vec<T>,
    saved_ranges: Vec<(usize, Vec<T>)>,
}

impl<'a, T: Element> UndoLog<'a, T> {
    /// Saves what `accesses` will overwrite, if an element could otherwise be left neither old nor new.
    pub fn new(elements: &'a mut Vec<T>, accesses: &Accesses<'_>) -> Self {
        let writes = accesses.iter().filter(|(_, access)| access.verb != Verb::Get);
        let mut ranges: Vec<Range<usize>> = writes.map(|(_, access)| access.range.clone()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let mut has_overlap = false;
        ranges.dedup_by(|next, merged| {
            let overlaps = next.start < merged.end;
            if overlaps {
                (merged.end, has_overlap) = (merged.end.max(next.end), true);
            }
            overlaps
        });
        if !has_overlap && size_of::<T>().is_power_of_two() && size_of::<T>() <= MAX_UNSPLIT_SIZE {
            ranges.clear();
        }
        let saved_ranges = ranges.into_iter().map(|range| (range.start, elements[range].to_vec())).collect();
        UndoLog { elements, saved_ranges }
    }

    pub fn commit(mut self) {
        self.saved_ranges.clear();
    }
}

impl<T: Element> Drop for UndoLog<'_, T> {
    fn drop(&mut self) {
        for (offset, values) in &self.saved_ranges {
            self.elements[*offset..][..values.len()].copy_from_slice(values);
        }
    }
}
