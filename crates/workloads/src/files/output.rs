//! Outputs that appear only when they are complete.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use atomic_write_file::AtomicWriteFile;

use super::positional::PositionalWriter;
use super::{Codec, describe, duplicate, is_standard};
use crate::Error;
use crate::sync::run_on_threads;

/// The most that a writing thread is handed at a time.
const PIPE_BLOCK: usize = 1 << 20;

/// Blocks that may wait for a pipe's reader.
const PIPE_BLOCKS: usize = 16;

/// Paths under these name a descriptor that is already open, which must be written to and not replaced.
const DESCRIPTORS: [&str; 4] = ["/dev/fd", "/dev/stdout", "/dev/stderr", "/proc/self/fd"];

/// Where a job writes. Dropped without [`Output::commit_all`], it leaves a regular file as it was.
///
/// Its [`Write`] takes bytes that are already compressed.
pub(crate) struct Output {
    name: Arc<str>,
    codec: Codec,
    target: Target,
    /// The bytes written or reserved.
    len: u64,
}

/// A reserved range of an [`Output`], which any thread may fill. All of it must be written before the commit.
pub(crate) struct Extent {
    name: Arc<str>,
    writer: Arc<PositionalWriter>,
    range: Range<u64>,
}

impl Extent {
    /// Writes `bytes` at `offset` in the extent. No two calls may overlap.
    pub(crate) fn write_at(&self, bytes: &[u8], offset: usize) -> Result<(), Error> {
        let start = self.range.start + offset as u64;
        assert!(
            start + bytes.len() as u64 <= self.range.end,
            "{} bytes at {start} exceed {:?}",
            bytes.len(),
            self.range
        );
        self.writer.write_at(bytes, start).map_err(|cause| Error::Write { file: self.name.to_string(), cause })
    }

    /// Allocates the file's memory up to the end of the extent on `thread_count` threads, while `should_continue`.
    pub(crate) fn preallocate_while(&self, thread_count: usize, should_continue: impl Fn() -> bool + Sync) {
        let next_window = AtomicU64::new(0);
        let allocate = || self.writer.preallocate_window(next_window.fetch_add(1, Ordering::Relaxed), self.range.end);
        if self.writer.is_parallel() && should_continue() {
            run_on_threads(thread_count, || while should_continue() && allocate() {});
        }
    }
}

enum Target {
    /// A file with no name until it is committed, so that even a killed process leaves nothing behind.
    Atomic(AtomicWriteFile, Arc<PositionalWriter>),
    /// A device, or a file that the shell has opened.
    Direct(File),
    Pipe(WriteBehind),
}

impl Output {
    /// An output that is compressed if its extension says so, and that `thread_count` threads may write.
    pub(crate) fn create(path: &Path, thread_count: usize) -> Result<Self, Error> {
        let (name, codec) = (describe(path, "standard output"), Codec::of_name(path));
        match Target::open(path, thread_count) {
            Ok(target) => Ok(Self { name: name.into(), codec, target, len: 0 }),
            Err(cause) => Err(Error::Write { file: name, cause }),
        }
    }

    pub(crate) fn codec(&self) -> Codec {
        self.codec
    }

    pub(crate) fn error(&self, cause: io::Error) -> Error {
        Error::Write { file: self.name.to_string(), cause }
    }

    /// Reserves the next `len` bytes, unless this is a stream, which can only be written in order.
    pub(crate) fn reserve(&mut self, len: usize) -> Option<Extent> {
        let Target::Atomic(_, writer) = &self.target else { return None };
        let range = self.len..self.len + len as u64;
        self.len = range.end;
        Some(Extent { name: Arc::clone(&self.name), writer: Arc::clone(writer), range })
    }

    /// Whether several threads write its [`Extent`]s faster than one.
    pub(crate) fn is_parallel(&self) -> bool {
        matches!(&self.target, Target::Atomic(_, writer) if writer.is_parallel())
    }

    /// Compresses and writes `text`.
    pub(crate) fn write_text(&mut self, text: &[u8]) -> Result<(), Error> {
        let mut bytes = Vec::new();
        self.codec.encode(text, &mut bytes).and_then(|()| self.write_all(&bytes)).map_err(|cause| self.error(cause))
    }

    /// Puts the files in place, but none of them until all are safely stored.
    pub(crate) fn commit_all(outputs: impl IntoIterator<Item = Self>) -> Result<(), Error> {
        let mut outputs: Vec<_> = outputs.into_iter().collect();
        // A program that reads two of our pipes may wait for the end of one before it drains the other.
        for step in [Self::end, Self::settle] {
            for output in &mut outputs {
                step(output).map_err(|cause| output.error(cause))?;
            }
        }
        outputs.into_iter().try_for_each(|Self { name, target, .. }| match target {
            Target::Atomic(file, _) => file.commit().map_err(|cause| Error::Write { file: name.to_string(), cause }),
            Target::Direct(_) | Target::Pipe(_) => Ok(()),
        })
    }

    fn end(&mut self) -> io::Result<()> {
        let trailer = self.codec.trailer(self.len == 0)?;
        self.write_all(&trailer)?;
        if let Target::Pipe(pipe) = &mut self.target {
            pipe.blocks = None;
        }
        Ok(())
    }

    fn settle(&mut self) -> io::Result<()> {
        match &mut self.target {
            Target::Atomic(file, writer) => writer.finish(self.len).and_then(|()| file.sync_all()),
            Target::Direct(_) => Ok(()),
            Target::Pipe(pipe) => pipe.join(),
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = match &mut self.target {
            Target::Atomic(_, writer) => writer.write_at(bytes, self.len).map(|()| bytes.len()),
            Target::Direct(file) => file.write(bytes),
            Target::Pipe(pipe) => pipe.write(bytes),
        }?;
        self.len += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Target {
    fn open(path: &Path, thread_count: usize) -> io::Result<Self> {
        let owned = path.to_owned();
        let open = move || match is_standard(&owned) {
            true => duplicate(io::stdout()),
            false => File::options().append(true).open(owned),
        };
        let is_open_already = is_standard(path) || DESCRIPTORS.iter().any(|prefix| path.starts_with(prefix));
        let metadata = if is_standard(path) { duplicate(io::stdout())?.metadata() } else { path.metadata() };
        match metadata {
            Ok(metadata) if metadata.file_type().is_fifo() => WriteBehind::spawn(open).map(Self::Pipe),
            Ok(metadata) if is_open_already || !metadata.is_file() => open().map(Self::Direct),
            Ok(metadata) if metadata.permissions().readonly() => Err(io::Error::other("the file is read-only")),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ if path.as_os_str().as_encoded_bytes().ends_with(b"/") => Err(io::ErrorKind::IsADirectory.into()),
            _ => {
                let file = AtomicWriteFile::options().read(true).open(follow_links(path))?;
                let writer = PositionalWriter::new(file.as_file().try_clone()?, thread_count);
                Ok(Self::Atomic(file, Arc::new(writer)))
            }
        }
    }
}

/// Where a chain of symbolic links ends, even if nothing is there yet. The caller has ruled out a loop.
fn follow_links(path: &Path) -> PathBuf {
    match fs::read_link(path) {
        Ok(target) => follow_links(&path.with_file_name(target)),
        Err(_) => path.to_owned(),
    }
}

/// A pipe that another thread opens and writes, so that a program may read two of them in step.
struct WriteBehind {
    blocks: Option<SyncSender<Vec<u8>>>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl WriteBehind {
    fn spawn(open: impl FnOnce() -> io::Result<File> + Send + 'static) -> io::Result<Self> {
        let (blocks, queue) = mpsc::sync_channel::<Vec<u8>>(PIPE_BLOCKS);
        let thread = thread::Builder::new().name("rankwire-write".to_owned()).spawn(move || {
            let mut pipe = open()?;
            queue.iter().try_for_each(|block| pipe.write_all(&block))
        })?;
        Ok(Self { blocks: Some(blocks), thread: Some(thread) })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let block = &bytes[..bytes.len().min(PIPE_BLOCK)];
        match self.blocks.as_ref().map(|blocks| blocks.send(block.to_vec())) {
            Some(Ok(())) => Ok(block.len()),
            _ => self.join().and(Err(io::ErrorKind::BrokenPipe.into())),
        }
    }

    fn join(&mut self) -> io::Result<()> {
        self.blocks = None;
        let outcome = self.thread.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.map_err(|_| io::Error::other("the thread that wrote it has stopped"))?
    }
}
