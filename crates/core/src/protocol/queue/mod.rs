//! Matching on (source, tag) in constant time.
//!
//! A mailbox is two [`Queue`]s: messages that no receive has asked for, and receives that no message has come for.
//! New entries join a plain list. A search walks that list from its head, and if it has to pass more than a few, it
//! moves them into a hash index. So traffic that arrives in about the order it is asked for is never hashed.

mod chains;
#[cfg(test)]
mod tests;

use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use rustc_hash::FxBuildHasher;

use crate::transport::Class;
pub(super) use chains::Chains;

/// The wildcard in a pattern's source or tag.
pub(crate) const ANY: u32 = u32::MAX;
const NONE: u32 = u32::MAX;
/// Passing this many entries again and again is quicker than indexing them.
const LINEAR_SEARCH_LIMIT: usize = 6;

/// A message's address, or a receive's pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub context: u64,
    pub generation: u32,
    pub class: Class,
    /// A world rank.
    pub source: u32,
    pub tag: u32,
}

impl Key {
    /// Which of the four sorts of pattern this is: bit 0 for any source, bit 1 for any tag.
    #[inline]
    fn sort(&self) -> usize {
        usize::from(self.source == ANY) | usize::from(self.tag == ANY) << 1
    }

    /// The pattern of that sort which matches this address.
    #[inline]
    pub fn widened(mut self, sort: usize) -> Key {
        self.source |= if sort & 1 == 0 { 0 } else { ANY };
        self.tag |= if sort & 2 == 0 { 0 } else { ANY };
        self
    }

    #[inline]
    fn compute_hash(&self) -> u64 {
        let space = self.context ^ u64::from(self.generation) << 8 ^ u64::from(self.class.0);
        FxBuildHasher.hash_one((space, u64::from(self.source) << 32 | u64::from(self.tag)))
    }

    #[inline]
    fn matches(&self, address: &Key) -> bool {
        (self.context, self.generation, self.class) == (address.context, address.generation, address.class)
            && (self.source == address.source || self.source == ANY)
            && (self.tag == address.tag || self.tag == ANY)
    }
}

/// Names an entry of a [`Queue`] until it is removed.
pub(crate) type Id = u32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Location {
    Free,
    /// Not to be found by a search.
    Held,
    Listed,
    Indexed,
}

struct Entry<T> {
    key: Key,
    /// When it was first added. Every indexed entry is older than every listed one.
    age: u64,
    location: Location,
    previous: Id,
    next: Id,
    value: T,
}

/// Entries in the order they were added. An entry can be held out of the queue and later put back in its place.
pub(crate) struct Queue<T> {
    /// Entries are reused where they lie: moving one in or out would cost more than the rest of a receive.
    entries: Vec<Entry<T>>,
    /// The free entries, chained through `next`.
    free: Id,
    head: Id,
    tail: Id,
    added: u64,
    indexed: usize,
    /// One index for each sort of pattern, made when first needed. A queue of receives uses only the first.
    indexes: [Option<Box<Chains>>; 4],
    /// A bit for each sort of pattern that has been indexed.
    sorts: u8,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Queue {
            entries: Vec::new(),
            free: NONE,
            head: NONE,
            tail: NONE,
            added: 0,
            indexed: 0,
            indexes: [const { None }; 4],
            sorts: 0,
        }
    }
}

impl<T: Default> Queue<T> {
    /// Adds an entry, held. Its value is whatever the last user of its place left there.
    #[inline(always)]
    pub fn hold(&mut self, key: Key) -> (Id, &mut T) {
        if self.free == NONE {
            self.grow();
        }
        self.added += 1;
        let (id, entry) = (self.free, &mut self.entries[self.free as usize]);
        self.free = entry.next;
        (entry.key, entry.age, entry.location) = (key, self.added, Location::Held);
        (id, &mut entry.value)
    }

    #[cold]
    fn grow(&mut self) {
        let key = Key { context: 0, generation: 0, class: Class::USER, source: 0, tag: 0 };
        self.free = self.entries.len() as Id;
        self.entries.push(Entry {
            key,
            age: 0,
            location: Location::Free,
            previous: NONE,
            next: NONE,
            value: T::default(),
        });
    }

    /// Puts a held entry in the queue, at the place that its age gives it.
    #[inline(always)]
    pub fn enqueue(&mut self, id: Id) {
        let entry = &mut self.entries[id as usize];
        if entry.age != self.added {
            return self.put_back(id);
        }
        (entry.location, entry.previous, entry.next) = (Location::Listed, self.tail, NONE);
        match self.tail {
            NONE => self.head = id,
            tail => self.entries[tail as usize].next = id,
        }
        self.tail = id;
    }

    #[cold]
    fn put_back(&mut self, id: Id) {
        while self.head != NONE && self.entries[self.head as usize].age < self.entries[id as usize].age {
            self.move_to_index(self.head);
        }
        self.move_to_index(id);
    }

    /// Holds an entry out of the queue, if it is in it.
    #[inline(always)]
    pub fn dequeue(&mut self, id: Id) {
        let entry = &mut self.entries[id as usize];
        let (previous, next) = (entry.previous, entry.next);
        match std::mem::replace(&mut entry.location, Location::Held) {
            Location::Held | Location::Free => {}
            Location::Indexed => self.unindex(id),
            Location::Listed => {
                match previous {
                    NONE => self.head = next,
                    _ => self.entries[previous as usize].next = next,
                }
                match next {
                    NONE => self.tail = previous,
                    _ => self.entries[next as usize].previous = previous,
                }
            }
        }
    }

    /// Removes an entry. The caller takes from its value whatever should not linger.
    #[inline(always)]
    pub fn remove(&mut self, id: Id) -> &mut T {
        self.dequeue(id);
        let entry = &mut self.entries[id as usize];
        (entry.location, entry.next) = (Location::Free, std::mem::replace(&mut self.free, id));
        &mut entry.value
    }

    /// In a queue of messages, the oldest that `pattern` matches.
    #[inline(always)]
    pub fn first_matched_by(&mut self, pattern: &Key) -> Option<Id> {
        let indexed = if self.indexed > 0 { self.index_of_sort(pattern.sort()).first(pattern) } else { None };
        indexed.or_else(|| self.walk(|address| pattern.matches(address)))
    }

    /// In a queue of receives, the oldest whose pattern matches `address`.
    #[inline(always)]
    pub fn first_matching(&mut self, address: &Key) -> Option<Id> {
        let indexed = if self.indexed > 0 { self.first_indexed_matching(address) } else { None };
        indexed.or_else(|| self.walk(|pattern| pattern.matches(address)))
    }

    fn first_indexed_matching(&mut self, address: &Key) -> Option<Id> {
        let sorts = self.sorts;
        let index = self.index_of_sort(0);
        let found = (0..4).filter(|sort| sorts >> sort & 1 == 1).filter_map(|sort| index.first(&address.widened(sort)));
        found.min_by_key(|&id| index.age(id))
    }

    #[inline(always)]
    fn walk(&mut self, is_match: impl Fn(&Key) -> bool) -> Option<Id> {
        let mut id = self.head;
        for _ in 0..LINEAR_SEARCH_LIMIT {
            let entry = self.entries.get(id as usize)?;
            if is_match(&entry.key) {
                return Some(id);
            }
            id = entry.next;
        }
        self.walk_indexing(is_match)
    }

    #[inline(never)]
    fn walk_indexing(&mut self, is_match: impl Fn(&Key) -> bool) -> Option<Id> {
        while self.head != NONE {
            if is_match(&self.entries[self.head as usize].key) {
                return Some(self.head);
            }
            self.move_to_index(self.head);
        }
        None
    }

    #[inline(always)]
    fn move_to_index(&mut self, id: Id) {
        self.dequeue(id);
        let entry = &mut self.entries[id as usize];
        entry.location = Location::Indexed;
        self.indexed += 1;
        self.sorts |= 1 << entry.key.sort();
        // The first sort is apart, since copying a key that was just widened stalls.
        let [exact, wild @ ..] = &mut self.indexes;
        if let Some(index) = exact {
            index.insert(&entry.key, id, entry.age);
        }
        for (sort, index) in (1..).zip(wild) {
            if let Some(index) = index {
                index.insert(&entry.key.widened(sort), id, entry.age);
            }
        }
    }

    #[inline(never)]
    fn unindex(&mut self, id: Id) {
        self.indexed -= 1;
        self.indexes.iter_mut().flatten().for_each(|index| index.remove(id));
    }

    #[inline]
    fn index_of_sort(&mut self, sort: usize) -> &Chains {
        self.indexes[sort].get_or_insert_with(|| {
            let mut entries: Vec<_> =
                self.entries.iter().enumerate().filter(|(_, entry)| entry.location == Location::Indexed).collect();
            entries.sort_unstable_by_key(|(_, entry)| entry.age);
            let mut index = Box::<Chains>::default();
            entries.into_iter().for_each(|(id, entry)| index.insert(&entry.key.widened(sort), id as Id, entry.age));
            index
        })
    }

    /// Whether a search can find nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == NONE && self.indexed == 0
    }

    /// Whether this is certainly the oldest entry in the queue.
    #[inline]
    pub fn is_first(&self, id: Id) -> bool {
        self.head == id && self.indexed == 0
    }

    #[inline]
    pub fn key(&self, id: Id) -> &Key {
        &self.entries[id as usize].key
    }

    /// How many entries had been added up to and including this one.
    pub fn get_age(&self, id: Id) -> u64 {
        self.entries[id as usize].age
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.entries.get_mut(id as usize).filter(|entry| entry.location != Location::Free).map(|entry| &mut entry.value)
    }

    /// Every entry, with how many had been added before it.
    pub fn aged(&self) -> impl Iterator<Item = (u64, &Key, &T)> {
        let used = self.entries.iter().filter(|entry| entry.location != Location::Free);
        used.map(|entry| (entry.age - 1, &entry.key, &entry.value))
    }

    pub fn added(&self) -> u64 {
        self.added
    }

    /// How many entries [`aged`](Self::aged) looks at.
    pub fn capacity(&self) -> usize {
        self.entries.len()
    }

    /// How many entries there are, and the most that there have been.
    pub fn occupancy(&self) -> (usize, usize) {
        (self.aged().count(), self.capacity())
    }

    /// The entries that are not held, in no particular order.
    pub fn queued(&self) -> impl Iterator<Item = (Id, &Key, &T)> {
        let queued = self
            .entries
            .iter()
            .enumerate()
            .filter(|(_, entry)| matches!(entry.location, Location::Listed | Location::Indexed));
        queued.map(|(id, entry)| (id as Id, &entry.key, &entry.value))
    }

    /// Every entry, held or not, in no particular order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Id, &Key, &mut T)> {
        let used = self.entries.iter_mut().enumerate().filter(|(_, entry)| entry.location != Location::Free);
        used.map(|(id, entry)| (id as Id, &entry.key, &mut entry.value))
    }
}

impl<T> Index<Id> for Queue<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id) -> &T {
        &self.entries[id as usize].value
    }
}

impl<T> IndexMut<Id> for Queue<T> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.entries[id as usize].value
    }
}
