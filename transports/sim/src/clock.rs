//! Timeouts in virtual time.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rankwire_core::{Clock, Sleep};

use crate::network::{Event, Net, Slot};
use crate::time::nanoseconds;

impl Clock for Net {
    fn sleep(&self, duration: Duration) -> Sleep {
        Box::pin(Timer { net: self.clone(), slot: self.lock().slot_after(nanoseconds(duration).max(1)) })
    }

    fn is_virtual(&self) -> bool {
        true
    }
}

struct Timer {
    net: Net,
    slot: Slot,
}

impl Future for Timer {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut network = self.net.lock();
        if network.now >= self.slot.time {
            return Poll::Ready(());
        }
        let replaced = network.agenda.insert(self.slot, Event::Timer(cx.waker().clone()));
        drop(network);
        drop(replaced);
        Poll::Pending
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let cancelled = self.net.lock().agenda.remove(&self.slot);
        drop(cancelled);
    }
}
