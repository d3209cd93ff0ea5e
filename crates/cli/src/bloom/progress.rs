//! The progress bar.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};
use rankwire_workloads::Progress;

/// A bar on standard error, if that is a terminal. It appears with the first input, and is cleared when dropped.
pub struct Bar(Option<ProgressBar>);

impl Bar {
    pub fn new(wanted: bool) -> Self {
        let bar = || {
            let template = "{spinner} {bytes} read, {bytes_per_sec} [{elapsed}]";
            ProgressBar::no_length().with_style(style(template))
        };
        Self((wanted && io::stderr().is_terminal()).then(bar))
    }

    pub fn callback(&self) -> Option<Progress> {
        let bar = self.0.clone()?;
        Some(Arc::new(move |read, total| {
            if let (None, Some(total)) = (bar.length(), total) {
                bar.set_style(style("{wide_bar} {percent}%, {bytes_per_sec}, {eta} left"));
                bar.set_length(total);
            }
            bar.set_position(read);
        }))
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        // After a failure a thread may still wait on a pipe, and hold a clone.
        self.0.iter().for_each(ProgressBar::finish_and_clear);
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}
