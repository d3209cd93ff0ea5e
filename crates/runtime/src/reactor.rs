//! Lets a rank on a host's runtime sleep on descriptors that the runtime's own reactor watches.

use std::fs::File;
use std::future::poll_fn;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::panic::catch_unwind;
use std::pin::pin;
use std::task::{Context, Poll};

use rankwire_core::Endpoint;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Runs a rank's `future`. Without a descriptor or a reactor, the transport's own thread wakes it.
pub(crate) async fn run_with_reactor<F: Future>(endpoint: Endpoint, future: F) -> F::Output {
    // tokio has no way to ask whether a runtime has I/O enabled, and panics if it has not.
    let register = |descriptor: OwnedFd| {
        // SAFETY: a `File` owns its descriptor, which stays open and the same until the `AsyncFd` drops it.
        catch_unwind(|| unsafe { AsyncFd::register_with_interest(File::from(descriptor), Interest::READABLE) })
            .ok()?
            .ok()
    };
    let descriptors: Option<Vec<_>> = endpoint.open_wakeup_descriptors().into_iter().map(register).collect();
    let Some(descriptors) = descriptors.filter(|descriptors| !descriptors.is_empty()) else { return future.await };
    let mut future = pin!(future);
    poll_fn(|cx| {
        // The future may block this thread, and with it the reactor.
        endpoint.set_descriptor_watched(false);
        if descriptors.iter().filter(|descriptor| take_wakeups(descriptor, cx)).count() > 0 {
            endpoint.trigger_alarm();
        }
        let poll = future.as_mut().poll(cx);
        endpoint.set_descriptor_watched(poll.is_pending());
        poll
    })
    .await
}

/// Returns whether there were any, and has `cx` woken by the next.
fn take_wakeups(descriptor: &AsyncFd<File>, cx: &mut Context<'_>) -> bool {
    let mut has_wakeups = false;
    while let Poll::Ready(Ok(mut readiness)) = descriptor.poll_read_ready(cx) {
        readiness.clear_ready();
        while let Ok(1..) = descriptor.get_ref().read(&mut [0; 8]) {}
        has_wakeups = true;
    }
    has_wakeups
}
