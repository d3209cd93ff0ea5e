//! Standard input for rank 0.

use std::io::{IsTerminal, Write};
use std::process::Stdio;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// A file or a pipe is handed over as it is. A terminal is relayed, since only the foreground process group may read it.
pub fn for_rank_zero() -> std::io::Result<Stdio> {
    if !std::io::stdin().is_terminal() {
        return Ok(Stdio::inherit());
    }
    let (reader, mut writer) = std::io::pipe()?;
    std::thread::Builder::new().name("input".into()).spawn(move || {
        let (terminal, mut line) = (std::io::stdin(), [0; 4096]);
        loop {
            let _ = poll(&mut [PollFd::new(&terminal, PollFlags::IN)], None);
            // In the background the input is the shell's, and reading it would stop the launcher.
            if rustix::termios::tcgetpgrp(&terminal).is_ok_and(|group| group != rustix::process::getpgrp()) {
                std::thread::sleep(Duration::from_millis(200));
                continue;
            }
            match rustix::io::read(&terminal, &mut line) {
                Ok(len @ 1..) if writer.write_all(&line[..len]).is_ok() => {}
                Err(Errno::INTR | Errno::AGAIN) => {}
                _ => return,
            }
        }
    })?;
    Ok(reader.into())
}
