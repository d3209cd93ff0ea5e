//! Remembers the communicators that a rank has dropped lately, for the frames that are still on their way to them.

use rustc_hash::FxHashMap;

/// How many are remembered at least.
const MIN_CAPACITY: usize = 4096;

/// The latest entries, and those before them.
pub(super) struct Recent<V>([FxHashMap<u64, V>; 2]);

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Recent(Default::default())
    }
}

impl<V> Recent<V> {
    pub fn insert(&mut self, context: u64, value: V) {
        if self.0[0].len() >= MIN_CAPACITY {
            self.0.swap(0, 1);
            self.0[0].clear();
        }
        self.0[0].insert(context, value);
    }

    #[inline]
    pub fn get(&self, context: u64) -> Option<&V> {
        self.0.iter().find_map(|map| map.get(&context))
    }
}
