//! A hash index from a key to its entries, oldest first.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::{Id, Key};

#[derive(Clone, Copy)]
struct Link {
    key: Key,
    age: u64,
    previous: Id,
    next: Id,
}

/// The entries of one key form a circular list through `links`, which is indexed by entry.
#[derive(Default)]
pub(crate) struct Chains {
    /// Only the ids, so that the part that is visited at random stays small.
    oldest: HashTable<Id>,
    links: Vec<Link>,
}

impl Chains {
    #[inline]
    pub fn first(&self, key: &Key) -> Option<Id> {
        self.oldest.find(key.compute_hash(), |&id| self.links[id as usize].key == *key).copied()
    }

    /// The entries of `key`, oldest first.
    pub fn iter(&self, key: &Key) -> impl Iterator<Item = Id> {
        let first = self.first(key);
        std::iter::successors(first, move |&id| Some(self.links[id as usize].next).filter(|&next| Some(next) != first))
    }

    pub fn age(&self, id: Id) -> u64 {
        self.links[id as usize].age
    }

    #[inline(always)]
    pub fn insert(&mut self, key: &Key, id: Id, age: u64) {
        let (links, alone) = (&mut self.links, || Link { key: *key, age, previous: id, next: id });
        if links.len() <= id as usize {
            links.resize(id as usize + 1, alone());
        }
        links[id as usize] = alone();
        let oldest = match self.oldest.entry(
            key.compute_hash(),
            |&id| links[id as usize].key == *key,
            |&id| links[id as usize].key.compute_hash(),
        ) {
            Entry::Vacant(entry) => {
                entry.insert(id);
                return;
            }
            Entry::Occupied(entry) => entry.into_mut(),
        };
        // New entries go last. One that is put back is nearly always among the first.
        let mut next = *oldest;
        if age < links[links[next as usize].previous as usize].age {
            while links[next as usize].age < age {
                next = links[next as usize].next;
            }
            if next == *oldest {
                *oldest = id;
            }
        }
        let previous = std::mem::replace(&mut links[next as usize].previous, id);
        links[previous as usize].next = id;
        (links[id as usize].previous, links[id as usize].next) = (previous, next);
    }

    #[inline]
    pub fn remove(&mut self, id: Id) {
        let Link { ref key, previous, next, .. } = self.links[id as usize];
        match self.oldest.find_entry(key.compute_hash(), |&oldest| oldest == id) {
            Ok(entry) if next == id => {
                entry.remove();
                return;
            }
            Ok(entry) => *entry.into_mut() = next,
            Err(_) => {}
        }
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
    }
}
