//! A lock that costs its usual thread no locked instruction.
//!
//! A locked instruction waits for all earlier stores, and a rank's latest store is usually to a cache line that
//! another core is reading. So once one thread has been the only user for a while, the lock is *biased* to it: it
//! enters with plain stores, and any other thread must first take the bias away with a [`Barrier`](super::Barrier).

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::{
    AtomicBool, AtomicU32, AtomicUsize, Backoff, execute_heavy_fence, execute_light_fence, get_thread_id,
    has_asymmetric_fences,
};

/// Entries in a row by the home thread that earn it the bias. They take longer than one barrier does.
const BIAS_THRESHOLD: u32 = if cfg!(loom) { 1 } else { 512 };
const NO_THREAD: usize = 0;

pub(crate) struct BiasedLock<T> {
    /// `home` while the lock is biased. Written only with `held` set.
    bias: AtomicUsize,
    /// The home thread is inside by its bias. Written only by that thread.
    inside: AtomicBool,
    /// The ordinary spin lock.
    held: AtomicBool,
    entry_count: AtomicU32,
    /// The only thread that is ever given the bias. Set once.
    home: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a `Guard`, and `lock` lets one of those exist at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    pub fn new(value: T) -> BiasedLock<T> {
        let (bias, inside, held, entry_count, home) = Default::default();
        BiasedLock { bias, inside, held, entry_count, home, value: UnsafeCell::new(value) }
    }

    /// Makes this thread the one that can earn the bias, unless another is already.
    #[inline]
    pub fn set_home_thread(&self) {
        if self.home.load(Relaxed) == NO_THREAD && has_asymmetric_fences() {
            let _ = self.home.compare_exchange(NO_THREAD, get_thread_id(), Relaxed, Relaxed);
        }
    }

    /// Gives up the bias if this thread has it, so that whoever comes next needs no barrier.
    pub fn release_bias(&self) {
        if self.bias.load(Relaxed) == get_thread_id() {
            drop(self.lock_unbiased(false));
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let me = get_thread_id();
        if self.bias.load(Relaxed) == me && !self.inside.load(Relaxed) {
            // A thread that takes the bias away clears it, executes a barrier and reads `inside`. Whether the barrier
            // falls before or after this store, one of the two sees the other.
            self.inside.store(true, Relaxed);
            execute_light_fence();
            if self.bias.load(Acquire) == me {
                return Guard { lock: self, flag: &self.inside, _thread: PhantomData };
            }
            self.inside.store(false, Release);
        }
        self.lock_unbiased(true)
    }

    #[inline(never)]
    fn lock_unbiased(&self, may_bias: bool) -> Guard<'_, T> {
        let (me, backoff) = (get_thread_id(), Backoff::new());
        while self.held.compare_exchange(false, true, Acquire, Relaxed).is_err() {
            while self.held.load(Relaxed) {
                backoff.snooze();
            }
        }
        let bias = self.bias.load(Relaxed);
        if bias != NO_THREAD {
            self.bias.store(NO_THREAD, Relaxed);
            if bias != me {
                execute_heavy_fence();
            }
            while self.inside.load(Acquire) {
                backoff.snooze();
            }
        }
        let entry_count =
            if may_bias && self.home.load(Relaxed) == me { self.entry_count.load(Relaxed) + 1 } else { 0 };
        self.entry_count.store(entry_count % BIAS_THRESHOLD, Relaxed);
        if entry_count < BIAS_THRESHOLD {
            return Guard { lock: self, flag: &self.held, _thread: PhantomData };
        }
        self.inside.store(true, Relaxed);
        self.bias.store(me, Relaxed);
        self.held.store(false, Release);
        Guard { lock: self, flag: &self.inside, _thread: PhantomData }
    }
}

pub(crate) struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// The flag that keeps the others out.
    flag: &'a AtomicBool,
    _thread: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(false, Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::sync::Barrier;

    #[test]
    fn no_update_is_lost_while_the_bias_comes_and_goes() {
        Barrier::Threads.enable();
        let (lock, done) = (BiasedLock::new(0u64), AtomicBool::new(false));
        let add = || {
            let mut count = lock.lock();
            *count = std::hint::black_box(*count) + 1;
        };
        let at_home = std::thread::scope(|scope| {
            let home = scope.spawn(|| {
                lock.set_home_thread();
                (0..).take_while(|_| !done.load(Relaxed)).map(|_: u64| add()).count() as u64
            });
            for _ in 0..2000 {
                std::thread::sleep(std::time::Duration::from_micros(20));
                add();
            }
            done.store(true, Relaxed);
            home.join().unwrap()
        });
        assert_eq!(*lock.lock(), at_home + 2000);
    }
}

#[cfg(all(test, loom))]
mod loom_model {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn taking_the_bias_away_never_admits_two_threads() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            // loom reports any two accesses to the cell that the lock has not ordered.
            let lock = Arc::new(BiasedLock::new(loom::cell::UnsafeCell::new(0)));
            // SAFETY: the guard is held.
            let increment =
                |lock: &BiasedLock<loom::cell::UnsafeCell<u32>>| lock.lock().with_mut(|it| unsafe { *it += 1 });
            lock.set_home_thread();
            increment(&lock);
            assert_eq!(lock.bias.load(Relaxed), get_thread_id());
            let shared = lock.clone();
            let other = loom::thread::spawn(move || increment(&shared));
            increment(&lock);
            increment(&lock);
            lock.release_bias();
            other.join().unwrap();
            // SAFETY: the guard is held.
            assert_eq!(lock.lock().with(|it| unsafe { *it }), 4);
        });
    }
}
