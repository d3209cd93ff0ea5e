//! The buffers that a core has just read.
//!
//! Reading a cache line that another core wrote moves it to this core. Filling such a buffer next therefore takes half
//! the traffic between the cores that filling any other does.

use smallvec::SmallVec;

/// How many are kept.
pub const RECENT_BUFFER_COUNT: usize = 4;

/// The last few buffers that were read, each with how many of its bytes were.
pub struct RecentBufferCache<T>(SmallVec<(T, usize), RECENT_BUFFER_COUNT>);

impl<T> Default for RecentBufferCache<T> {
    fn default() -> Self {
        RecentBufferCache(SmallVec::new())
    }
}

impl<T> RecentBufferCache<T> {
    /// Keeps `buffer`, and returns the oldest one if that has to make room.
    pub fn keep(&mut self, buffer: T, len: usize) -> Option<T> {
        let oldest = (self.0.len() == RECENT_BUFFER_COUNT).then(|| self.0.remove(0).0);
        self.0.push((buffer, len));
        oldest
    }

    /// The buffer that is best for `len` bytes, unless they would reach well past what was read of any.
    pub fn take(&mut self, len: usize) -> Option<T> {
        let enough = self.0.iter().enumerate().rev().filter(|(_, (_, read))| read + read / 4 >= len);
        let (best, _) = enough.min_by_key(|(_, (_, read))| read.abs_diff(len))?;
        Some(self.0.remove(best).0)
    }

    /// Gives them all up.
    pub fn drain(&mut self) -> impl Iterator<Item = T> {
        self.0.drain(..).map(|(buffer, _)| buffer)
    }
}
