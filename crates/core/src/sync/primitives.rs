//! Atomics, fences and thread ids, which are loom's in a model check.

#[cfg(loom)]
pub use self::model::*;
#[cfg(not(loom))]
pub use self::native::*;

#[cfg(not(loom))]
mod native {
    pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};
    use std::sync::atomic::{Ordering, compiler_fence};

    pub use crossbeam_utils::Backoff;

    use crate::sync::barrier::Barrier;

    /// A number that no other running thread has. It is never 0.
    #[inline(always)]
    pub fn get_thread_id() -> usize {
        thread_local!(static MARK: u8 = const { 0 });
        MARK.with(|mark| std::ptr::from_ref(mark).addr())
    }

    pub fn has_asymmetric_fences() -> bool {
        Barrier::Threads.is_enabled()
    }

    /// Acts as a sequentially consistent fence with respect to [`execute_heavy_fence`].
    #[inline(always)]
    pub fn execute_light_fence() {
        compiler_fence(Ordering::SeqCst);
    }

    pub fn execute_heavy_fence() {
        Barrier::Threads.execute();
    }
}

#[cfg(loom)]
mod model {
    pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};
    use loom::sync::atomic::{Ordering, fence};

    pub struct Backoff;

    impl Backoff {
        pub fn new() -> Backoff {
            Backoff
        }

        pub fn snooze(&self) {
            loom::thread::yield_now();
        }
    }

    /// A number that no other running thread has. It is never 0.
    pub fn get_thread_id() -> usize {
        static NEXT_ID: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
        loom::thread_local!(static ID: usize = NEXT_ID.fetch_add(1, Ordering::Relaxed));
        ID.with(|id| *id)
    }

    pub fn has_asymmetric_fences() -> bool {
        true
    }

    pub fn execute_light_fence() {
        fence(Ordering::SeqCst);
    }

    pub fn execute_heavy_fence() {
        fence(Ordering::SeqCst);
    }
}
