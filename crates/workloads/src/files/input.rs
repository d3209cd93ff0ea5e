//! Opens inputs, and decompresses them ahead of the ranks.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use super::{Codec, PlainFile, describe, duplicate, is_standard, read_fully};
use crate::Error;

/// How much text a reading thread hands over at a time.
const BLOCK: usize = 256 << 10;

/// Blocks decoded ahead from a file: enough to ride out a time slice without the core.
const FILE_BLOCKS: usize = 16;

/// Blocks read ahead from a pipe. A program that feeds two pipes may write this much more to one than to the other.
const PIPE_BLOCKS: usize = 64;

/// Told the bytes of input read so far and, unless a pipe is among the inputs, how many there will be.
///
/// It is called often, and from several threads.
pub type Progress = Arc<dyn Fn(u64, Option<u64>) + Send + Sync>;

/// Adds up the bytes that a job reads.
#[derive(Default)]
pub(crate) struct Meter {
    read: AtomicU64,
    total: Option<u64>,
    progress: Option<Progress>,
}

impl Meter {
    /// A meter for reading all of `inputs`, `passes` times.
    pub(crate) fn new(inputs: &[Input], passes: u64, progress: Option<Progress>) -> Arc<Self> {
        let total = inputs.iter().map(|input| Some(input.len? * passes)).sum();
        Arc::new(Self { read: AtomicU64::new(0), total, progress })
    }

    /// Reports that `byte_count` more bytes have been read.
    pub(crate) fn add_bytes(&self, byte_count: u64) {
        if let Some(progress) = &self.progress {
            progress(self.read.fetch_add(byte_count, Ordering::Relaxed) + byte_count, self.total);
        }
    }
}

struct Metered(File, Arc<Meter>);

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, meter) = self;
        let len = file.read(buffer)?;
        meter.add_bytes(len as u64);
        Ok(len)
    }
}

/// A file or pipe that exists and has not been opened yet.
#[derive(Clone)]
pub(crate) struct Input {
    name: String,
    path: PathBuf,
    /// What a pipe held, once [`Input::make_rereadable`] has saved it.
    copy: Option<Arc<File>>,
    /// `None` for what can be read only once.
    len: Option<u64>,
}

impl Input {
    pub(crate) fn new(path: &Path) -> Result<Self, Error> {
        let mut input = Self { name: describe(path, "standard input"), path: path.to_owned(), copy: None, len: None };
        if !is_standard(path) {
            let metadata = path.metadata().map_err(|cause| input.error(cause))?;
            if metadata.is_dir() {
                return Err(input.error(io::ErrorKind::IsADirectory.into()));
            }
            input.len = metadata.is_file().then_some(metadata.len());
        }
        Ok(input)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Its size as stored, or `None` for what can be read only once.
    pub(crate) fn len(&self) -> Option<u64> {
        self.len
    }

    pub(crate) fn error(&self, cause: io::Error) -> Error {
        Error::Read { file: self.name.clone(), cause }
    }

    /// Copies a pipe, still compressed, to a nameless temporary file.
    pub(crate) fn make_rereadable(&mut self) -> Result<(), Error> {
        if self.len.is_none() {
            let mut pipe = self.open_raw().map_err(|cause| self.error(cause))?;
            let mut copy = tempfile::tempfile().map_err(Error::temporary)?;
            self.len = Some(io::copy(&mut pipe, &mut copy).map_err(Error::temporary)?);
            self.copy = Some(Arc::new(copy));
        }
        Ok(())
    }

    /// The bytes as they are stored. Opening a FIFO waits for its writer.
    pub(crate) fn open_raw(&self) -> io::Result<File> {
        match &self.copy {
            Some(copy) => copy.try_clone().and_then(|mut copy| copy.rewind().map(|()| copy)),
            None if is_standard(&self.path) => duplicate(io::stdin()),
            None => File::open(&self.path),
        }
    }

    /// Opens an uncompressed regular file. Anything else is left to [`Input::open`], which also reports the errors.
    pub(crate) fn open_plain(&self) -> Option<PlainFile> {
        self.len?;
        PlainFile::new(&self.name, self.open_raw().ok()?)
    }

    /// The text, from its start.
    ///
    /// Compressed files are decoded on a thread, beside the ranks' work. Pipes are opened and drained on one too: a
    /// program that writes both mates would otherwise block on the pipe that we are not reading.
    pub(crate) fn open(&self, meter: &Arc<Meter>) -> Result<Box<dyn Read + Send>, Error> {
        let (input, meter) = (self.clone(), Arc::clone(meter));
        let open = move || {
            let mut source = Metered(input.open_raw()?, meter);
            let mut head = Vec::new();
            source.by_ref().take(Codec::MAGIC_LEN as u64).read_to_end(&mut head)?;
            let codec = Codec::of_content(&head);
            Ok((codec, codec.decode(Cursor::new(head).chain(source))?))
        };
        let text = match self.len {
            None => ReadAhead::spawn(PIPE_BLOCKS, open),
            Some(_) => open().and_then(|(codec, text)| match codec {
                Codec::Plain => Ok(text),
                _ => ReadAhead::spawn(FILE_BLOCKS, move || Ok((codec, text))),
            }),
        };
        text.map_err(|cause| self.error(cause))
    }
}

/// Text that another thread reads. That thread stops at the end of the text, or at its next block once this is dropped.
struct ReadAhead {
    /// An empty block marks the end, so that a thread that dies is not taken for one.
    blocks: Receiver<io::Result<Vec<u8>>>,
    spent: mpsc::Sender<Vec<u8>>,
    current: Cursor<Vec<u8>>,
    ended: bool,
}

impl ReadAhead {
    fn spawn(
        depth: usize,
        open: impl FnOnce() -> io::Result<(Codec, Box<dyn Read + Send>)> + Send + 'static,
    ) -> io::Result<Box<dyn Read + Send>> {
        let (filled, blocks) = mpsc::sync_channel(depth);
        let (spent, reusable) = mpsc::channel::<Vec<u8>>();
        thread::Builder::new().name("rankwire-read".to_owned()).spawn(move || {
            let pump = || {
                let (codec, mut text) = open()?;
                loop {
                    let mut block = reusable.try_recv().unwrap_or_default();
                    block.resize(BLOCK, 0);
                    let len = read_fully(&mut text, &mut block).map_err(|cause| codec.explain(cause))?;
                    block.truncate(len);
                    if filled.send(Ok(block)).is_err() || len == 0 {
                        return Ok(());
                    }
                }
            };
            if let Err(cause) = pump() {
                // Nobody is left to tell if this fails.
                let _ = filled.send(Err(cause));
            }
        })?;
        Ok(Box::new(Self { blocks, spent, current: Cursor::default(), ended: false }))
    }
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.ended && self.current.position() == self.current.get_ref().len() as u64 {
            let block = self.blocks.recv().map_err(|_| io::Error::other("the thread that read it has stopped"))??;
            self.ended = block.is_empty();
            // The thread is gone once it has sent the last block.
            let _ = self.spent.send(std::mem::replace(&mut self.current, Cursor::new(block)).into_inner());
        }
        self.current.read(buffer)
    }
}
