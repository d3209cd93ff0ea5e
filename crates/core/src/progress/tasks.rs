//! Polls the tasks of the [table](super::task_table), for their owners and for everyone else.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use super::poll_owner::{Marker, is_polled_by_driver};
use super::shared::{Locked, Shared};
use super::task_table::Task;
use super::timer::TimerKind;
use super::wakers::replace_waker;
use crate::get_thread_id;

struct TaskWaker {
    shared: Weak<Shared>,
    index: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.shared.upgrade() {
            shared.lock().schedule_task(self.index);
        }
    }
}

impl Locked<'_> {
    /// Adopts the tasks that their owners are not polling just now.
    #[inline]
    pub(super) fn adopt_idle_tasks(&mut self) {
        if self.tasks.has_idle_task() {
            self.adopt_tasks(|task_is_idle, _| task_is_idle);
        }
    }

    #[cold]
    fn adopt_tasks(&mut self, should_adopt: impl Fn(bool, usize) -> bool) {
        for index in std::mem::take(&mut self.tasks.unadopted) {
            if should_adopt(self.tasks.entries[index].task.is_some(), index) {
                let waker = TaskWaker { shared: Arc::downgrade(self.shared), index };
                self.tasks.entries[index].waker = Some(Arc::new(waker).into());
                self.schedule_task(index);
            } else {
                self.tasks.unadopted.push(index);
            }
        }
        self.publish_unadopted();
    }

    #[inline]
    fn publish_unadopted(&self) {
        self.shared.has_unadopted_tasks.store(!self.tasks.unadopted.is_empty(), Relaxed);
    }

    fn schedule_task(&mut self, index: usize) {
        let (shared, engine) = (self.shared, &mut **self);
        if engine.tasks.schedule(index, &mut engine.wakers.pending) {
            shared.has_ready_tasks.store(true, Relaxed);
            engine.protocol.notifications.record_event();
            if engine.tasks.entries[index].is_detached {
                self.offload_ready_tasks();
            } else {
                // Every driver may be blocked, for instance in another executor's `block_on`.
                engine.request_timer(TimerKind::SlowWait);
            }
        }
    }

    /// Has the ready tasks polled on another thread.
    pub(super) fn offload_ready_tasks(&mut self) {
        let (shared, clock) = (self.shared.clone(), self.shared.settings.clock.clone());
        self.protocol.defer(move || clock.offload(Box::new(move || shared.poll_ready_tasks())));
    }

    /// Puts back a task that has not ended.
    #[inline]
    fn return_task(&mut self, index: usize, task: Box<dyn Task>) {
        let entry = &mut self.tasks.entries[index];
        entry.task = Some(task);
        if std::mem::take(&mut entry.is_woken) {
            self.schedule_task(index);
        }
    }
}

impl Shared {
    /// Polls the adopted tasks that have been woken so far.
    #[cold]
    pub(super) fn poll_ready_tasks(self: &Arc<Self>) {
        let ready = {
            let mut engine = self.lock();
            self.has_ready_tasks.store(false, Relaxed);
            std::mem::take(&mut engine.tasks.ready)
        };
        ready.into_iter().for_each(|index| self.poll_adopted_task(index));
    }

    fn poll_adopted_task(self: &Arc<Self>, index: usize) {
        let mut engine = self.lock();
        let entry = &mut engine.tasks.entries[index];
        let Some((waker, mut task)) =
            entry.waker.clone().filter(|_| entry.is_woken).and_then(|waker| Some((waker, entry.task.take()?)))
        else {
            return;
        };
        (entry.is_woken, entry.polling_thread) = (false, Some(get_thread_id()));
        drop(engine);
        let poll = catch_unwind(AssertUnwindSafe(|| task.poll(&mut Context::from_waker(&waker))));
        let mut engine = self.lock();
        let entry = &mut engine.tasks.entries[index];
        entry.polling_thread = None;
        if entry.is_cancelled {
            engine.tasks.remove(index);
            drop(engine);
            return drop(task);
        }
        if !matches!(poll, Ok(Poll::Pending)) {
            entry.outcome = Some(poll.map(drop));
            let owner_waker = entry.owner_waker.take();
            engine.wakers.pending.extend(owner_waker);
            engine.protocol.notifications.record_event();
        }
        engine.return_task(index, task);
    }
}

/// The owner's handle on a task. Dropping it drops the task.
pub(crate) struct TaskHandle<'a> {
    shared: &'a Arc<Shared>,
    /// `None` once the task has left the table.
    index: Option<usize>,
}

impl<'a> TaskHandle<'a> {
    #[inline]
    pub fn insert(engine: &mut Locked<'a>, task: Box<dyn Task>) -> TaskHandle<'a> {
        let index = engine.tasks.insert(task);
        engine.publish_unadopted();
        // An operation that is asleep already would not adopt it.
        if engine.has_sleeping_operations() {
            engine.request_timer(TimerKind::SlowWait);
        }
        TaskHandle { shared: engine.shared, index: Some(index) }
    }

    /// Polls the task, which is a `T`. Once that has ended, returns what `take_output` takes from it.
    #[inline(always)]
    pub fn poll<T: Task, R>(&mut self, cx: &mut Context<'_>, take_output: impl FnOnce(&mut T) -> R) -> Poll<R> {
        let mut task = std::task::ready!(self.poll_task(cx));
        let output = take_output((&mut *task as &mut dyn Any).downcast_mut().expect("the task has its owner's type"));
        self.recycle(task);
        Poll::Ready(output)
    }

    #[inline(never)]
    fn poll_task(&mut self, cx: &mut Context<'_>) -> Poll<Box<dyn Task>> {
        let index = self.index.expect("a collective was polled after it completed");
        let mut engine = self.shared.lock();
        let entry = &mut engine.tasks.entries[index];
        let Some(mut task) = entry.task.take() else {
            self.wait(&mut engine, index, cx.waker());
            return Poll::Pending;
        };
        let poll = match entry.waker.clone() {
            None => {
                drop(engine);
                task.poll(cx)
            }
            Some(waker) => {
                let outcome = entry.outcome.take();
                entry.is_woken = false;
                drop(engine);
                match outcome {
                    None => task.poll(&mut Context::from_waker(&waker)),
                    Some(Ok(())) => Poll::Ready(()),
                    Some(Err(panic)) => resume_unwind(panic),
                }
            }
        };
        if poll.is_ready() {
            return Poll::Ready(task);
        }
        let mut engine = self.shared.lock();
        self.wait(&mut engine, index, cx.waker());
        engine.return_task(index, task);
        Poll::Pending
    }

    #[inline]
    fn wait(&self, engine: &mut Locked<'_>, index: usize, waker: &Waker) {
        if is_polled_by_driver(self.shared, waker) {
            return;
        }
        if Marker::Start.is(waker) {
            engine.tasks.entries[index].is_detached = true;
            return engine.adopt_tasks(|_, other| other == index);
        }
        let engine = &mut **engine;
        replace_waker(&mut engine.tasks.entries[index].owner_waker, waker, &mut engine.wakers.pending);
    }

    #[inline(never)]
    fn recycle(&mut self, task: Box<dyn Task>) {
        let mut engine = self.shared.lock();
        self.index.take().into_iter().for_each(|index| engine.tasks.remove(index));
        engine.publish_unadopted();
        let unused = if engine.transport.is_some() { engine.tasks.keep_spare(task) } else { Some(task) };
        drop(engine);
        drop(unused);
    }

    #[cold]
    fn cancel(&mut self, index: usize) {
        let mut engine = self.shared.lock();
        // The call must have ended when the drop returns, so that its id is free. No poll waits for a peer.
        while engine.tasks.entries[index].polling_thread.is_some_and(|thread| thread != get_thread_id()) {
            drop(engine);
            std::thread::yield_now();
            engine = self.shared.lock();
        }
        let entry = &mut engine.tasks.entries[index];
        let (task, outcome) = (entry.task.take(), entry.outcome.take());
        if entry.polling_thread.is_some() {
            entry.is_cancelled = true;
        } else {
            engine.tasks.remove(index);
            engine.publish_unadopted();
        }
        drop(engine);
        drop((task, outcome));
    }
}

impl Drop for TaskHandle<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(index) = self.index {
            self.cancel(index);
        }
    }
}
