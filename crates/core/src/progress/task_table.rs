//! The table of started collectives that own their data, and so can be polled by anyone.
//!
//! A task is at first polled only by its *owner*, the operation that the program holds. If the rank waits for
//! something else meanwhile, the task is *adopted*: it gets a waker of its own, and the rank's drivers poll it too.

use std::any::Any;
use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

use super::poll_owner::DriverId;
use crate::transport::Wakes;

/// How many finished tasks are kept, so that a loop over a few collectives allocates nothing.
const MAX_SPARE_TASKS: usize = 4;

/// A future that keeps its output for its owner.
pub(crate) trait Task: Any + Send {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

#[derive(Default)]
pub(super) struct Entry {
    /// `None` while a thread polls it, and in a free entry.
    pub task: Option<Box<dyn Task>>,
    /// Present once it has been adopted.
    pub waker: Option<Waker>,
    /// May be left from the entry's last user.
    pub owner_waker: Option<Waker>,
    /// It is also polled while its rank computes.
    pub is_detached: bool,
    /// It has been woken since its last poll began.
    pub is_woken: bool,
    /// How a poll by another than its owner ended it.
    pub outcome: Option<std::thread::Result<()>>,
    /// The thread that polls it for another than its owner.
    pub polling_thread: Option<usize>,
    /// Its owner was dropped from inside such a poll.
    pub is_cancelled: bool,
}

#[derive(Default)]
pub(crate) struct TaskTable {
    pub(super) entries: Vec<Entry>,
    free_indices: Vec<usize>,
    pub(super) unadopted: SmallVec<usize, 4>,
    /// Includes every task that has been woken and is not being polled.
    pub(super) ready: VecDeque<usize>,
    /// The drivers that may be asleep.
    pub(super) drivers: SmallVec<(DriverId, Waker), 1>,
    /// How many requests exist. One may hold the output of a task that has left the table.
    pub request_count: usize,
    spare: SmallVec<Box<dyn Task>, MAX_SPARE_TASKS>,
}

impl TaskTable {
    /// A finished task of this type, to use again.
    #[inline]
    pub fn take_spare<T: Task>(&mut self) -> Option<Box<T>> {
        let index = self.spare.iter().rposition(|task| (&**task as &dyn Any).is::<T>())?;
        let task = if index + 1 == self.spare.len() { self.spare.pop()? } else { self.spare.remove(index) };
        (task as Box<dyn Any>).downcast().ok()
    }

    /// Returns the oldest spare task if that has to make room.
    #[inline]
    pub(super) fn keep_spare(&mut self, task: Box<dyn Task>) -> Option<Box<dyn Task>> {
        let oldest = (self.spare.len() == MAX_SPARE_TASKS).then(|| self.spare.remove(0));
        self.spare.push(task);
        oldest
    }

    #[inline]
    pub(super) fn insert(&mut self, task: Box<dyn Task>) -> usize {
        let index = self.free_indices.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() - 1
        });
        self.entries[index].task = Some(task);
        self.unadopted.push(index);
        index
    }

    /// Frees an entry whose task has been taken.
    #[inline]
    pub(super) fn remove(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        if entry.waker.is_some() {
            *entry = Entry { owner_waker: entry.owner_waker.take(), ..Entry::default() };
        } else if let Some(position) = self.unadopted.iter().rposition(|&other| other == index) {
            self.unadopted.swap_remove(position);
        }
        self.free_indices.push(index);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.free_indices.len() == self.entries.len()
    }

    /// Whether some task is neither adopted nor being polled.
    #[inline]
    pub fn has_idle_task(&self) -> bool {
        self.unadopted.iter().any(|&index| self.entries[index].task.is_some())
    }

    /// Queues an adopted task, and adds those who can poll it to `wakes`. Returns whether it did.
    pub(super) fn schedule(&mut self, index: usize, wakes: &mut Wakes) -> bool {
        let entry = &mut self.entries[index];
        let is_pending = entry.waker.is_some() && entry.outcome.is_none();
        // Whoever is polling it schedules it again afterwards.
        if !is_pending || std::mem::replace(&mut entry.is_woken, true) || entry.task.is_none() {
            return false;
        }
        self.ready.push_back(index);
        wakes.extend(entry.owner_waker.take());
        wakes.extend(self.drivers.iter().map(|(_, waker)| waker.clone()));
        true
    }

    /// Takes out everything that refers to the endpoint. Owners find their tasks where they are.
    pub(super) fn close(&mut self, wakes: &mut Wakes) -> Vec<Box<dyn Task>> {
        wakes.extend(self.entries.iter_mut().filter_map(|entry| entry.owner_waker.take()));
        self.spare.drain(..).collect()
    }
}
