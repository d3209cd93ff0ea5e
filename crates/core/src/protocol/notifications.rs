//! What the protocol has to tell the layer that runs it.

use smallvec::SmallVec;

use super::Protocol;
use super::queue::Id;

#[derive(Clone, Copy)]
pub(crate) enum OperationId {
    Receive(Id),
    /// A rendezvous send, by its transfer number.
    Send(u32),
}

#[derive(Default)]
pub(crate) struct Notifications {
    /// The watched operations that have changed. Each has stopped being watched.
    pub changed: SmallVec<OperationId, 4>,
    pub watched_count: usize,
    /// Counts changes to operations, watched or not.
    pub event_count: u32,
    /// Work that may block or call back into the protocol.
    pub deferred: Vec<Box<dyn FnOnce() + Send>>,
    /// [`Protocol::send_drop_notices`] must be called after a delay.
    pub needs_drop_timer: bool,
    /// One of these fields, or the outbox, has changed.
    pub is_dirty: bool,
}

impl Notifications {
    #[inline]
    pub fn record_event(&mut self) {
        self.event_count = self.event_count.wrapping_add(1);
        self.is_dirty = true;
    }

    /// Reports a change to the operation that owns `is_watched`.
    #[inline]
    pub(super) fn notify(&mut self, operation: OperationId, is_watched: &mut bool) {
        self.record_event();
        if std::mem::take(is_watched) {
            self.watched_count -= 1;
            self.changed.push(operation);
        }
    }

    #[inline]
    pub(super) fn unwatch(&mut self, is_watched: &mut bool) {
        if *is_watched {
            *is_watched = false;
            self.watched_count -= 1;
        }
    }
}

impl Protocol {
    /// Says whether the next change to `operation` is to be listed in [`Notifications::changed`].
    #[inline]
    pub fn set_watched(&mut self, operation: OperationId, should_watch: bool) {
        let is_watched = match operation {
            OperationId::Receive(receive) => &mut self.receives[receive].is_watched,
            OperationId::Send(transfer) => &mut self.rendezvous.get_send(transfer).is_watched,
        };
        if !should_watch {
            self.notifications.unwatch(is_watched);
        } else if !std::mem::replace(is_watched, true) {
            self.notifications.watched_count += 1;
            self.statistics.waits += 1;
        }
    }

    #[inline]
    pub(super) fn notify_receive(&mut self, receive: Id) {
        self.notifications.notify(OperationId::Receive(receive), &mut self.receives[receive].is_watched);
    }

    /// Makes every operation check again whether it can complete.
    pub(super) fn notify_all(&mut self) {
        self.notifications.record_event();
        for (id, _, receive) in self.receives.iter_mut() {
            self.notifications.notify(OperationId::Receive(id), &mut receive.is_watched);
        }
        for (&transfer, send) in &mut self.rendezvous.sends {
            self.notifications.notify(OperationId::Send(transfer), &mut send.is_watched);
        }
    }

    pub fn defer(&mut self, work: impl FnOnce() + Send + 'static) {
        self.notifications.deferred.push(Box::new(work));
        self.notifications.is_dirty = true;
    }

    pub fn defer_drop(&mut self, value: impl Send + 'static) {
        self.defer(move || drop(value));
    }
}
