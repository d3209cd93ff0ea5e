//! One origin's accesses to one target, and the request that lists them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::allocation::pod_collect_to_vec;
use bytemuck::{cast_slice, pod_read_unaligned};
use rankwire_core::{Buffer, Element, Error, Rank, Result};

/// Data of this many bytes or more is *bulk*: a message of its own, which is not copied into a request or a reply.
const BULK: usize = 4 << 10;

/// By target.
pub(super) type Plans<'a, T> = BTreeMap<Rank, Plan<'a, T>>;
/// Accesses to this rank with their origins, in the order of those.
pub(super) type Accesses<'r> = [(Rank, Access<'r>)];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Get,
    Put,
    Accumulate,
}

pub(super) fn is_bulk<T>(count: usize) -> bool {
    count * size_of::<T>() >= BULK
}

pub(super) struct Plan<'a, T: Element> {
    /// For each access: its offset, its count times four plus its verb, and the data of a short write.
    pub request: Vec<u8>,
    pub gets: Vec<&'a mut [T]>,
    pub bulk: Vec<(Verb, Cow<'a, [T]>)>,
}

impl<T: Element> Default for Plan<'_, T> {
    fn default() -> Self {
        Plan { request: Vec::new(), gets: Vec::new(), bulk: Vec::new() }
    }
}

impl<'a, T: Element> Plan<'a, T> {
    pub fn read(&mut self, offset: usize, buffer: &'a mut [T]) {
        self.list(Verb::Get, offset, buffer.len());
        self.gets.push(buffer);
    }

    pub fn write(&mut self, verb: Verb, offset: usize, data: Cow<'a, [T]>) {
        self.list(verb, offset, data.len());
        match is_bulk::<T>(data.len()) {
            true => self.bulk.push((verb, data)),
            false => self.request.extend_from_slice(cast_slice(&data)),
        }
    }

    /// The bulk accesses that are still to do. Short gets must have been done.
    pub fn bulk_count(&self, verb: Verb) -> usize {
        if verb == Verb::Get { self.gets.len() } else { self.bulk.iter().filter(|it| it.0 == verb).count() }
    }

    /// Whether any bulk access is still to do. Short gets must have been done.
    pub fn has_bulk(&self) -> bool {
        !self.gets.is_empty() || !self.bulk.is_empty()
    }

    fn list(&mut self, verb: Verb, offset: usize, count: usize) {
        self.request.reserve(64);
        self.request.extend_from_slice(cast_slice(&[offset as u64, (count as u64) << 2 | verb as u64]));
    }
}

/// An access as its target sees it.
pub(super) struct Access<'r> {
    pub verb: Verb,
    pub range: Range<usize>,
    pub is_bulk: bool,
    /// The data of a short write. It may be unaligned.
    pub data: &'r [u8],
}

impl Access<'_> {
    /// A short accumulate's offset, and its data, aligned.
    pub fn operand<T: Element>(&self) -> (usize, Buffer) {
        (self.range.start, Buffer::from_vec(pod_collect_to_vec::<u8, T>(self.data)))
    }
}

/// Takes the next access off a request for a window of `len` elements.
pub(super) fn take_access<'r, T>(request: &mut &'r [u8], len: usize) -> Result<Access<'r>> {
    let mut parse = || {
        let [offset, word]: [u64; 2] = pod_read_unaligned(request.split_off(..16)?);
        let verb = *[Verb::Get, Verb::Put, Verb::Accumulate].get(word as usize & 3)?;
        let range = offset as usize..(offset as usize).checked_add((word >> 2) as usize).filter(|&end| end <= len)?;
        let is_bulk = is_bulk::<T>(range.len());
        let data = request.split_off(..if is_bulk || verb == Verb::Get { 0 } else { range.len() * size_of::<T>() })?;
        Some(Access { verb, range, is_bulk, data })
    };
    parse().ok_or_else(|| Error::transport("a window's request is damaged"))
}
