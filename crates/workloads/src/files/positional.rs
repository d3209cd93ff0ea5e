//! Writes to a new file at given offsets, from several threads.
//!
//! Linux lets one `write` into a file at a time, and in memory (tmpfs) that is the limit of a whole job. Page faults
//! take no such lock, so there a thread that would have to wait copies into a mapping of the file instead.

#![allow(unsafe_code, reason = "copying into a mapping")]

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use memmap2::{MmapOptions, MmapRaw};
use rustix::process::{Resource, getrlimit};

use crate::sync::lock;

/// The bytes that are mapped at a time. Unmapping interrupts every core, and mapped pages count as resident memory.
const WINDOW_SIZE: u64 = 16 << 20;

/// Concurrent writes lie close together, on both sides of at most one window boundary.
const CACHED_WINDOWS: usize = 2;

/// A mapped write takes several times as long as `write`, so fewer threads than this add little to the one in `write`.
const MIN_MAPPING_THREADS: usize = 4;

type IndexedWindow = (u64, Arc<MmapRaw>);

pub(super) struct PositionalWriter {
    file: File,
    /// Held for each `write`, since threads that wait for the kernel's lock spin.
    write_lock: Mutex<()>,
    /// The length that a mapped file has been given. It is set ahead of every write, so that it never shrinks.
    file_len: Mutex<u64>,
    /// The mapped windows, the oldest first. `None` if the file is not to be mapped.
    windows: Option<Mutex<VecDeque<IndexedWindow>>>,
}

impl PositionalWriter {
    /// A writer for `thread_count` threads. `file` is empty, open for reading too, and used by no other process.
    pub(super) fn new(file: File, thread_count: usize) -> Self {
        // The file grows by whole windows, which could exceed a size limit that the output itself respects.
        let has_size_limit = getrlimit(Resource::Fsize).current.is_some();
        let is_mapped = thread_count >= MIN_MAPPING_THREADS && is_in_memory(&file) && !has_size_limit;
        Self { file, write_lock: Mutex::new(()), file_len: Mutex::new(0), windows: is_mapped.then(Mutex::default) }
    }

    /// Whether several threads write faster than one.
    pub(super) fn is_parallel(&self) -> bool {
        self.windows.is_some()
    }

    /// Writes `bytes` at `offset`. The ranges of concurrent calls must not overlap.
    pub(super) fn write_at(&self, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
        if !self.is_parallel() {
            let _guard = lock(&self.write_lock);
            return self.file.write_all_at(bytes, offset);
        }
        while !bytes.is_empty() {
            let piece = &bytes[..bytes.len().min((WINDOW_SIZE - offset % WINDOW_SIZE) as usize)];
            self.extend_file(offset / WINDOW_SIZE)?;
            // If the pages cannot be allocated, `write` reports the cause, such as a full file system.
            let guard = self.write_lock.try_lock();
            if guard.is_ok() || self.write_mapped(piece, offset).is_none() {
                self.file.write_all_at(piece, offset)?;
            }
            (bytes, offset) = (&bytes[piece.len()..], offset + piece.len() as u64);
        }
        Ok(())
    }

    /// Allocates the pages of one window ahead of their writes, which are then only copies. Returns `false` if the
    /// window lies beyond `file_len` or cannot be allocated.
    pub(super) fn preallocate_window(&self, index: u64, file_len: u64) -> bool {
        let offset = index * WINDOW_SIZE;
        offset < file_len && self.populate(offset, WINDOW_SIZE.min(file_len - offset) as usize).is_some()
    }

    /// Cuts the file to `len` bytes, once every write has returned.
    pub(super) fn finish(&self, len: u64) -> io::Result<()> {
        let Some(windows) = &self.windows else { return Ok(()) };
        lock(windows).clear();
        self.file.set_len(len).map(|()| *lock(&self.file_len) = len)
    }

    fn write_mapped(&self, piece: &[u8], offset: u64) -> Option<()> {
        let window = self.populate(offset, piece.len())?;
        // SAFETY: `populate` has checked that the range lies in the mapping, which `window` keeps alive, and has given
        // it pages. No reference to the mapping exists, so it cannot overlap `piece`. `write_at`'s callers have
        // disjoint ranges, so no other call writes there.
        unsafe {
            window
                .as_mut_ptr()
                .add((offset % WINDOW_SIZE) as usize)
                .copy_from_nonoverlapping(piece.as_ptr(), piece.len());
        }
        Some(())
    }

    /// The window around `len` bytes at `offset`, with their pages present, so that a store cannot raise `SIGBUS`.
    fn populate(&self, offset: u64, len: usize) -> Option<Arc<MmapRaw>> {
        let (window, start) = (self.map_window(offset / WINDOW_SIZE)?, (offset % WINDOW_SIZE) as usize);
        assert!(start + len <= window.len(), "{len} bytes at offset {offset} cross the end of a window");
        populate_pages(&window, start, len).ok().map(|()| window)
    }

    fn map_window(&self, index: u64) -> Option<Arc<MmapRaw>> {
        let mut windows = lock(self.windows.as_ref()?);
        if let Some((_, window)) = windows.iter().find(|(cached, _)| *cached == index) {
            return Some(Arc::clone(window));
        }
        self.extend_file(index).ok()?;
        let mut options = MmapOptions::new();
        let window = Arc::new(options.offset(index * WINDOW_SIZE).len(WINDOW_SIZE as usize).map_raw(&self.file).ok()?);
        windows.push_back((index, Arc::clone(&window)));
        let evicted = (windows.len() > CACHED_WINDOWS).then(|| windows.pop_front());
        // Unmapping is slow, so it happens outside the lock.
        drop(windows);
        drop(evicted);
        Some(window)
    }

    /// Makes the file cover the window with this index.
    fn extend_file(&self, window_index: u64) -> io::Result<()> {
        let min_len = (window_index + 1) * WINDOW_SIZE;
        let mut file_len = lock(&self.file_len);
        if *file_len < min_len {
            self.file.set_len(min_len)?;
            *file_len = min_len;
        }
        Ok(())
    }
}

cfg_select! {
    target_os = "linux" => {
        fn is_in_memory(file: &File) -> bool {
            const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
            rustix::fs::fstatfs(file).is_ok_and(|file_system| file_system.f_type == TMPFS_MAGIC)
        }

        fn populate_pages(window: &MmapRaw, start: usize, len: usize) -> io::Result<()> {
            window.advise_range(memmap2::Advice::PopulateWrite, start, len)
        }
    }
    _ => {
        fn is_in_memory(_: &File) -> bool {
            false
        }

        fn populate_pages(_: &MmapRaw, _: usize, _: usize) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::SmallRng;
    use rand::seq::SliceRandom;
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;
    use crate::sync::run_on_threads;

    #[test]
    fn shuffled_concurrent_writes_give_the_same_file_with_and_without_a_mapping() {
        const PIECE_LEN: usize = 300_007;
        let expected: Vec<u8> = (0..3 * WINDOW_SIZE + 5).map(|offset| (offset % 251) as u8).collect();
        for thread_count in [2, MIN_MAPPING_THREADS] {
            let file = File::from(memfd_create("output", MemfdFlags::CLOEXEC).unwrap());
            let writer = PositionalWriter::new(file.try_clone().unwrap(), thread_count);
            assert_eq!(writer.is_parallel(), thread_count == MIN_MAPPING_THREADS);
            assert_eq!(writer.preallocate_window(3, expected.len() as u64), writer.is_parallel());
            assert!(!writer.preallocate_window(4, expected.len() as u64));

            let mut pieces: Vec<_> = expected.chunks(PIECE_LEN).zip((0..).step_by(PIECE_LEN)).collect();
            pieces.shuffle(&mut SmallRng::seed_from_u64(1));
            if writer.is_parallel() {
                // Whatever the schedule, these go through the mapping.
                let _guard = lock(&writer.write_lock);
                pieces.drain(..100).for_each(|(piece, offset)| writer.write_at(piece, offset).unwrap());
            }
            let pieces = Mutex::new(pieces);
            run_on_threads(thread_count, || {
                for (piece, offset) in std::iter::from_fn(|| lock(&pieces).pop()) {
                    writer.write_at(piece, offset).unwrap();
                }
            });
            writer.finish(expected.len() as u64).unwrap();

            let mut written = vec![0; file.metadata().unwrap().len() as usize];
            file.read_exact_at(&mut written, 0).unwrap();
            assert!(written == expected, "with {thread_count} threads");
        }
    }
}
