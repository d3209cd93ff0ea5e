//! One copy instead of two, shared between two cores, for a long message whose sender and receiver are both ready.
//!
//! The sender offers its slice from inside its call. The receiver, from inside its poll, adds its buffer, and both copy
//! blocks until none is left. Neither returns while the other could still touch its memory, so to each caller the
//! borrowed buffer is still used only within the call.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::primitives::{AtomicPtr, AtomicU8, AtomicUsize, Backoff};
use crate::{Buffer, Lease};

/// The most that is claimed at a time: long enough for the prefetchers, short enough to share out evenly.
const MAX_BLOCK_LEN: usize = 128 << 10;

const OFFERED: u8 = 0;
const ACCEPTED: u8 = 1;
const WITHDRAWN: u8 = 2;

/// Copies its second argument over its first, and does not panic if their lengths are equal. If it uses
/// non-temporal stores it fences them, since a release store does not order those.
pub(crate) type CopyFn = fn(&mut [u8], &[u8]);

struct Transfer {
    state: AtomicU8,
    source: AtomicPtr<u8>,
    /// Set before the state becomes `ACCEPTED`.
    destination: AtomicPtr<u8>,
    len: usize,
    copy: CopyFn,
    claimed_len: AtomicUsize,
    copied_len: AtomicUsize,
}

/// The receiver's half, which travels as an empty chunk. There is one for each transfer.
pub(crate) struct SingleCopyTransfer(Option<Arc<Transfer>>);

impl Transfer {
    /// Copies blocks until all are claimed, and then waits until all are copied. The state must be `ACCEPTED`.
    fn copy_blocks(&self) {
        let block_len = self.len.div_ceil(2).next_multiple_of(64).min(MAX_BLOCK_LEN);
        let (source, destination) = (self.source.load(Relaxed), self.destination.load(Relaxed));
        loop {
            let start = self.claimed_len.fetch_add(block_len, Relaxed);
            let len = self.len.saturating_sub(start).min(block_len);
            if len == 0 {
                break;
            }
            #[cfg(all(test, loom))]
            loom_model::record_copy(start / block_len);
            // SAFETY: both slices are `self.len` long, and they are a shared and an exclusive borrow, so they do not
            // overlap. Their owners wait below until this block is counted, and nobody else has claimed it.
            let (to, from) =
                unsafe { (from_raw_parts_mut(destination.add(start), len), from_raw_parts(source.add(start), len)) };
            (self.copy)(to, from);
            self.copied_len.fetch_add(len, Release);
        }
        let backoff = Backoff::new();
        while self.copied_len.load(Acquire) < self.len {
            backoff.snooze();
        }
    }
}

/// Ends the sender's part, also when a panic unwinds through it.
struct SenderGuard<'a>(&'a Transfer);

impl Drop for SenderGuard<'_> {
    fn drop(&mut self) {
        if self.0.state.compare_exchange(OFFERED, WITHDRAWN, Acquire, Acquire).is_err() {
            self.0.copy_blocks();
        }
    }
}

/// Offers `data` through the buffer given to `send`, while `should_wait` returns true. Returns whether it was copied.
pub(crate) fn offer_single_copy(
    data: &[u8],
    copy: CopyFn,
    send: impl FnOnce(Buffer),
    mut should_wait: impl FnMut() -> bool,
) -> bool {
    let (state, claimed_len, copied_len) = Default::default();
    let (source, destination) = (AtomicPtr::new(data.as_ptr().cast_mut()), AtomicPtr::new(std::ptr::null_mut()));
    let transfer = Arc::new(Transfer { state, source, destination, len: data.len(), copy, claimed_len, copied_len });
    let guard = SenderGuard(&transfer);
    send(Buffer::from_lease(SingleCopyTransfer(Some(transfer.clone()))));
    while transfer.state.load(Relaxed) == OFFERED && should_wait() {
        std::hint::spin_loop();
    }
    drop(guard);
    transfer.state.load(Relaxed) == ACCEPTED
}

impl SingleCopyTransfer {
    /// Copies the data to the start of `buffer`, if it is still offered. Returns the number of bytes.
    pub fn copy_to(&mut self, buffer: &mut [u8]) -> usize {
        let Some(transfer) = self.0.take().filter(|transfer| transfer.len <= buffer.len()) else { return 0 };
        transfer.destination.store(buffer.as_mut_ptr(), Relaxed);
        if transfer.state.compare_exchange(OFFERED, ACCEPTED, AcqRel, Relaxed).is_err() {
            return 0;
        }
        transfer.copy_blocks();
        transfer.len
    }
}

impl Lease for SingleCopyTransfer {
    fn bytes(&self) -> &[u8] {
        &[]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut []
    }
}

#[cfg(all(test, loom))]
mod loom_model {
    use loom::cell::UnsafeCell;

    use super::*;

    /// Stands for one block of a buffer, since loom cannot see plain memory.
    #[derive(Default)]
    struct Block(UnsafeCell<()>);

    // SAFETY: it holds no data, and loom reports any access that is not ordered.
    unsafe impl Sync for Block {}

    loom::lazy_static! {
        static ref SOURCE: [Block; 2] = Default::default();
        static ref DESTINATION: [Block; 2] = Default::default();
    }

    pub(super) fn record_copy(block_index: usize) {
        SOURCE[block_index].0.with(|_| ());
        DESTINATION[block_index].0.with_mut(|_| ());
    }

    fn record_write(blocks: &[Block; 2]) {
        blocks.iter().for_each(|block| block.0.with_mut(|_| ()));
    }

    #[test]
    fn neither_buffer_is_touched_outside_its_owners_call() {
        loom::model(|| {
            let (data, mut receiver, mut poll_count) = ([7u8; 128], None, 0);
            record_write(&SOURCE);
            record_write(&DESTINATION);
            let send = |mut chunk: Buffer| {
                receiver = Some(loom::thread::spawn(move || {
                    let mut buffer = [0u8; 128];
                    record_write(&DESTINATION);
                    let len = chunk.lease_mut::<SingleCopyTransfer>().unwrap().copy_to(&mut buffer);
                    record_write(&DESTINATION);
                    (len, buffer)
                }));
            };
            let was_copied = offer_single_copy(&data, <[u8]>::copy_from_slice, send, || {
                poll_count += 1;
                poll_count < 2
            });
            record_write(&SOURCE);
            let expected = if was_copied { (128, data) } else { (0, [0; 128]) };
            assert_eq!(receiver.unwrap().join().unwrap(), expected);
        });
    }
}
