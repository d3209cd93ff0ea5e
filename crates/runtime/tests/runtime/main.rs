//! Tests of settings and of worlds inside a host program.

mod adapters;
mod call_all;
mod cancellation;
mod config;
mod healing;
mod host_runtime;
mod observing;
mod operating;
mod restart;
mod scripted;
mod service;
#[cfg(feature = "trace")]
mod timeline;
mod topology;

use std::time::Duration;

use rankwire_core::Tag;

const TAG: Tag = Tag::new(4, 2);
/// Reached only by a hang.
const HANG: Duration = Duration::from_secs(120);

/// Panics without the noise of the panic hook.
fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("on purpose"))
}

/// Waits until `condition` gives something.
async fn wait_until<T>(mut condition: impl FnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match condition() {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    };
    tokio::time::timeout(HANG, poll).await.expect("the condition never held")
}
