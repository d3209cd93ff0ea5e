//! Uncompressed regular files, which several threads read at different offsets.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::{Codec, read_fully};

/// An open file. Clones share its descriptor.
#[derive(Clone)]
pub(crate) struct PlainFile {
    name: Arc<str>,
    file: Arc<File>,
    len: u64,
}

impl PlainFile {
    /// Returns `None` if `file` is compressed or cannot be read at an offset.
    pub(crate) fn new(name: &str, file: File) -> Option<Self> {
        let len = file.metadata().ok()?.len();
        let (file, mut head) = (Self { name: name.into(), file: Arc::new(file), len }, Vec::new());
        file.read_range(0..Codec::MAGIC_LEN as u64, &mut head).ok()?;
        (Codec::of_content(&head) == Codec::Plain).then_some(file)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Its length when it was opened.
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The bytes from `offset` to the end of the file.
    pub(crate) fn read_from(&self, offset: u64) -> impl Read + Send + use<> {
        PositionalReader { file: Arc::clone(&self.file), offset }
    }

    /// Replaces the contents of `bytes` with as much of `range` as the file has.
    pub(crate) fn read_range(&self, range: Range<u64>, bytes: &mut Vec<u8>) -> io::Result<()> {
        bytes.resize((range.end - range.start) as usize, 0);
        let len = read_fully(&mut self.read_from(range.start), bytes)?;
        bytes.truncate(len);
        Ok(())
    }
}

struct PositionalReader {
    file: Arc<File>,
    offset: u64,
}

impl Read for PositionalReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(buffer, self.offset)?;
        self.offset += len as u64;
        Ok(len)
    }
}
