//! A memory fence that one thread executes on behalf of others.
//!
//! Where two threads each write a flag and then read the other's, both need a fence. If one of them does so rarely,
//! it can have the kernel fence the other, which then needs only to keep its compiler from reordering the two.

use std::sync::OnceLock;

/// Whose threads are fenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// This process's.
    Threads,
    /// Those of every process that has [enabled](Barrier::enable) it.
    Processes,
}

impl Barrier {
    /// Asks the kernel for this barrier, once, and returns whether it has it. Quickest before any thread is started.
    pub fn enable(self) -> bool {
        *self.enabled().get_or_init(|| self.call(true))
    }

    /// Whether [`enable`](Barrier::enable) has succeeded.
    pub fn is_enabled(self) -> bool {
        self.enabled().get() == Some(&true)
    }

    fn enabled(self) -> &'static OnceLock<bool> {
        static ENABLED: [OnceLock<bool>; 2] = [const { OnceLock::new() }; 2];
        &ENABLED[self as usize]
    }

    /// Takes some microseconds. Once enabled, it fails only while the kernel is out of memory.
    pub fn execute(self) {
        while !self.call(false) {
            std::thread::yield_now();
        }
    }

    #[cfg(target_os = "linux")]
    fn call(self, register: bool) -> bool {
        use rustix::thread::{MembarrierCommand as Command, membarrier};
        let command = match (self, register) {
            (Barrier::Threads, true) => Command::RegisterPrivateExpedited,
            (Barrier::Threads, false) => Command::PrivateExpedited,
            (Barrier::Processes, true) => Command::RegisterGlobalExpedited,
            (Barrier::Processes, false) => Command::GlobalExpedited,
        };
        membarrier(command).is_ok()
    }

    #[cfg(not(target_os = "linux"))]
    fn call(self, _register: bool) -> bool {
        false
    }
}
