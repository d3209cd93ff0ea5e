//! The loop of a thread that ranks share.
//!
//! Ranks are polled in the context of the worker's tokio runtime, but outside its scheduler, which gets turns in between.
//! So a rank that blocks holds no part of the runtime, and the next thread takes it over with its tasks, timers and I/O.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rankwire_cluster::move_to_cpu;
use rankwire_core::{Spin, SpinTimeout};
use tokio::runtime::Runtime;

use super::run_queue::RunQueue;

/// tokio's own interval between polls of its timers and I/O.
const POLLS_PER_TOKIO_TURN: u32 = 61;
/// An idle thread spends most of its time on these checks, so that few messages wait for the end of a turn.
const CHECKS_PER_TOKIO_TURN: u32 = 32;

pub(crate) struct WorkerConfig {
    pub name: String,
    pub rank_count: usize,
    /// The CPU that its thread starts on, and returns to after a handoff.
    pub cpu_id: Option<usize>,
    pub spin: Spin,
    /// How long its thread spins once no rank is runnable, to spare the next message a slow wake-up.
    pub spin_timeout: SpinTimeout,
}

pub(super) struct Worker {
    pub config: WorkerConfig,
    pub queue: Arc<RunQueue>,
    pub runtime: Runtime,
    /// Threads that have been replaced, and have not ended yet.
    pub retired_thread_count: AtomicUsize,
    /// Set by the watchdog at each check, so that a series of long polls does not delay tokio's timers.
    pub needs_tokio_turn: AtomicBool,
    needs_move: AtomicBool,
}

/// What the watchdog sees of one thread.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct ThreadState {
    /// Odd while the thread is in a step: a rank's poll, or tokio's scheduler. Written only by that thread.
    step_number: AtomicU64,
    /// The thread has been replaced, and ends after its current step.
    pub is_retired: AtomicBool,
    proc_directory: OnceLock<PathBuf>,
}

impl ThreadState {
    /// Identifies the step that the thread is in.
    pub fn get_step(&self) -> Option<u64> {
        Some(self.step_number.load(Relaxed)).filter(|number| number % 2 == 1)
    }

    /// Whether the kernel has it waiting, so that it uses no CPU. See `proc_pid_stat(5)`.
    pub fn is_sleeping(&self) -> bool {
        let stat = self.proc_directory.get().and_then(|it| std::fs::read_to_string(it.join("stat")).ok());
        stat.is_some_and(|stat| stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with(['S', 'D'])))
    }

    #[inline]
    fn run_step(&self, step: impl FnOnce()) {
        let number = self.step_number.load(Relaxed);
        self.step_number.store(number + 1, Relaxed);
        step();
        self.step_number.store(number + 2, Relaxed);
    }
}

impl Worker {
    pub fn new(config: WorkerConfig, queue: Arc<RunQueue>, runtime: Runtime) -> Worker {
        let (retired_thread_count, needs_tokio_turn) = Default::default();
        Worker { config, queue, runtime, retired_thread_count, needs_tokio_turn, needs_move: AtomicBool::new(true) }
    }

    /// Serves the queue until it is finished or this thread is retired.
    pub fn run(&self, thread: &ThreadState) {
        let _context = self.runtime.enter();
        if let Ok(directory) = std::fs::read_link("/proc/thread-self") {
            let _ = thread.proc_directory.set(Path::new("/proc").join(directory));
        }
        let (metrics, mut idle_since, mut poll_count) = (self.runtime.metrics(), None, 0);
        let mut spin_timeout = self.config.spin_timeout;
        let has_woken_tasks = || metrics.global_queue_depth() > 0;
        while !thread.is_retired.load(Relaxed) {
            if let Some(runnable) = self.queue.pop() {
                self.move_if_needed();
                thread.run_step(|| _ = runnable.run());
                (idle_since, poll_count) = (None, poll_count + 1);
                if poll_count < POLLS_PER_TOKIO_TURN && !self.needs_tokio_turn.load(Relaxed) && !has_woken_tasks() {
                    continue;
                }
            } else if self.queue.is_finished() {
                break;
            } else if !self.should_spin(*idle_since.get_or_insert_with(Instant::now), spin_timeout) {
                let parked_at = Instant::now();
                thread.run_step(|| self.queue.park(&self.runtime, &thread.is_retired));
                spin_timeout.record_sleep(parked_at.elapsed());
                continue;
            } else if self.spin(has_woken_tasks) {
                continue;
            }
            poll_count = 0;
            self.needs_tokio_turn.store(false, Relaxed);
            // tokio's own `yield_now` would allocate in every `block_on`.
            thread.run_step(|| self.runtime.block_on(futures_lite::future::yield_now()));
        }
        // While threads competed for the worker's CPU, the kernel may have moved the successor to another worker's.
        if thread.is_retired.load(SeqCst) && self.retired_thread_count.fetch_sub(1, SeqCst) == 1 {
            self.needs_move.store(true, Relaxed);
        }
    }

    fn should_spin(&self, idle_since: Instant, timeout: SpinTimeout) -> bool {
        // Beside a retired thread that computes, each yield would lose a whole time slice, while a wake-up preempts it.
        let has_own_core = self.retired_thread_count.load(Relaxed) == 0;
        has_own_core && self.config.spin.should_retry(idle_since.elapsed(), timeout)
    }

    /// Returns whether a rank has become runnable.
    fn spin(&self, has_woken_tasks: impl Fn() -> bool) -> bool {
        (0..CHECKS_PER_TOKIO_TURN).take_while(|_| !has_woken_tasks()).any(|_| {
            std::hint::spin_loop();
            !self.queue.is_empty()
        })
    }

    /// Call it just before a poll: a thread that sleeps after its move may be woken on any CPU.
    #[inline]
    fn move_if_needed(&self) {
        if self.needs_move.load(Relaxed) {
            self.needs_move.store(false, Relaxed);
            self.config.cpu_id.into_iter().for_each(move_to_cpu);
        }
    }
}
