//! Forwards the ranks' output in whole lines.
//!
//! One thread writes everything, the launcher's own messages included, so that lines stay whole even where standard
//! output and error are one file, and so that a reader who is slow holds up no supervision.

use std::io::{self, IsTerminal, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// A longer line is passed on in pieces, and is broken if another rank writes meanwhile.
const LONGEST_LINE: usize = 16 << 20;
/// On a terminal, the start of a line is shown after this long, since it may be a prompt or a progress bar.
const PROMPT: Duration = Duration::from_millis(200);

pub struct Output {
    notes: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
}

/// One pipe.
struct Source {
    pipe: Option<OwnedFd>,
    sink: usize,
    tag: String,
    /// The start of a line, and when it began.
    pending: Vec<u8>,
    since: Instant,
}

/// Standard output or error.
struct Sink {
    file: OwnedFd,
    is_terminal: bool,
    /// The source whose line has been started and not ended.
    open: Option<usize>,
    error: Option<Errno>,
}

impl Output {
    pub fn start(pipes: Vec<[OwnedFd; 2]>, tagged: bool) -> io::Result<Output> {
        let source =
            |pipe, sink, tag| Source { pipe: Some(pipe), sink, tag, pending: Vec::new(), since: Instant::now() };
        let mut sources = Vec::new();
        for (rank, pipes) in pipes.into_iter().enumerate() {
            let tag = if tagged { format!("[{rank}] ") } else { String::new() };
            sources.extend(pipes.into_iter().enumerate().map(|(sink, pipe)| source(pipe, sink, tag.clone())));
        }
        // Last, so that a note about a rank follows what the rank wrote.
        let (reader, notes) = io::pipe()?;
        sources.push(source(reader.into(), 1, "rankwire: ".into()));
        let sink = |file: OwnedFd| Sink { is_terminal: file.is_terminal(), file, open: None, error: None };
        let sinks = [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?].map(sink);
        let thread = std::thread::Builder::new().name("output".into()).spawn(move || forward(sources, sinks))?;
        Ok(Output { notes, thread })
    }

    /// Writes one of the launcher's own lines to standard error.
    pub fn note(&mut self, text: std::fmt::Arguments<'_>) {
        let _ = self.notes.write_all(format!("{text}\n").as_bytes());
    }

    /// Has the thread pass on what the pipes hold now, and end.
    pub fn finish(self) -> JoinHandle<io::Result<()>> {
        self.thread
    }
}

/// Runs until the last source, which is the launcher's own, closes.
fn forward(mut sources: Vec<Source>, mut sinks: [Sink; 2]) -> io::Result<()> {
    let (mut buffer, notes) = (vec![0; 64 << 10], sources.len() - 1);
    while sources[notes].pipe.is_some() {
        let prompts = sources.iter().filter(|source| sinks[source.sink].is_terminal && !source.pending.is_empty());
        let timeout = prompts.map(|source| PROMPT.saturating_sub(source.since.elapsed())).min();
        for index in readable(&sources, timeout) {
            let source = &mut sources[index];
            source.read(index, &mut buffer, &mut sinks[source.sink]);
        }
        for (index, source) in sources.iter_mut().enumerate() {
            let sink = &mut sinks[source.sink];
            if sink.error.is_some() && index != notes {
                // The rank then fails to write, as it would have without us.
                source.pipe = None;
            } else if sink.is_terminal && source.since.elapsed() >= PROMPT {
                source.flush(index, source.pending.len(), sink);
            }
        }
    }
    for (index, source) in sources.iter_mut().enumerate() {
        // A process that has left the job may keep its pipe open, and even keep writing.
        let mut left =
            source.pipe.as_ref().and_then(|pipe| rustix::io::ioctl_fionread(pipe).ok()).unwrap_or(0) as usize;
        while left > 0 && source.pipe.is_some() {
            left = left.saturating_sub(source.read(index, &mut buffer, &mut sinks[source.sink]));
        }
        source.flush(index, source.pending.len(), &mut sinks[source.sink]);
    }
    sinks
        .iter()
        .filter_map(|sink| sink.error)
        .find(|&error| error != Errno::PIPE)
        .map_or(Ok(()), |error| Err(error.into()))
}

fn readable(sources: &[Source], timeout: Option<Duration>) -> Vec<usize> {
    let open = sources.iter().enumerate().filter_map(|(index, source)| Some((index, source.pipe.as_ref()?)));
    let (indexes, mut pipes): (Vec<_>, Vec<_>) =
        open.map(|(index, pipe)| (index, PollFd::new(pipe, PollFlags::IN))).unzip();
    // After a signal none is ready, and the caller comes back.
    let _ = poll(&mut pipes, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
    indexes.into_iter().zip(pipes).filter(|(_, pipe)| !pipe.revents().is_empty()).map(|(index, _)| index).collect()
}

impl Source {
    /// Reads once, passes on the lines that are complete, and returns how much it read.
    fn read(&mut self, index: usize, buffer: &mut [u8], sink: &mut Sink) -> usize {
        let read = |pipe| rustix::io::retry_on_intr(|| rustix::io::read(pipe, &mut *buffer)).ok();
        let (len, held) = (self.pipe.as_ref().and_then(read).unwrap_or(0), self.pending.len());
        self.pending.extend_from_slice(&buffer[..len]);
        if len == 0 {
            self.pipe = None;
        }
        let lines = buffer[..len].iter().rposition(|&byte| byte == b'\n').map(|last| held + last + 1);
        if held == 0 || lines.is_some() {
            self.since = Instant::now();
        }
        let all = (len == 0 || held + len > LONGEST_LINE).then_some(held + len);
        self.flush(index, lines.or(all).unwrap_or(0), sink);
        len
    }

    /// Passes on the first `len` pending bytes.
    fn flush(&mut self, index: usize, len: usize, sink: &mut Sink) {
        let mut text = Vec::with_capacity(len);
        for line in self.pending[..len].split_inclusive(|&byte| byte == b'\n') {
            if sink.open != Some(index) {
                text.extend(sink.open.map(|_| b'\n'));
                text.extend_from_slice(self.tag.as_bytes());
            }
            text.extend_from_slice(line);
            sink.open = (!line.ends_with(b"\n")).then_some(index);
        }
        self.pending.drain(..len);
        sink.write(&text);
    }
}

impl Sink {
    fn write(&mut self, mut text: &[u8]) {
        while !text.is_empty() && self.error.is_none() {
            match rustix::io::write(&self.file, text) {
                Ok(len) => text = &text[len..],
                Err(Errno::INTR | Errno::AGAIN) => _ = poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None),
                Err(error) => self.error = Some(error),
            }
        }
    }
}
