//! A rank's spill file. It never has a name, so nothing is left behind however the job ends.
//!
//! Each extent starts with the place of the one before it in its stream. So the index in memory is one entry for each
//! stream, however much is spilled.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use rankwire_core::{Error, Result};

const BUFFER: usize = 64 << 10;

/// A run of records in the file. The default is no extent.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Extent {
    start: u64,
    len: u64,
}

pub(super) struct SpillFile {
    pub file: File,
    pub directory: PathBuf,
}

impl SpillFile {
    pub fn create(directory: PathBuf) -> Result<SpillFile> {
        let file = tempfile::tempfile_in(&directory).map_err(|error| cannot_write(&directory, error))?;
        Ok(SpillFile { file, directory })
    }

    /// Lets `write` append extents from `end`, and moves that.
    pub fn append(&self, end: &mut u64, write: impl FnOnce(&mut Appender<'_>) -> io::Result<()>) -> Result<()> {
        let mut appender = Appender { out: BufWriter::with_capacity(BUFFER, &self.file), end };
        write(&mut appender).and_then(|()| appender.out.flush()).map_err(|error| cannot_write(&self.directory, error))
    }

    /// The extents of the stream that ends with `last`, latest first.
    pub fn chain(&self, mut last: Extent) -> io::Result<Vec<Extent>> {
        let mut chain = Vec::new();
        while last.len > 0 {
            chain.push(last);
            let link = last.start - size_of::<Extent>() as u64;
            self.file.read_exact_at(bytes_of_mut(&mut last), link)?;
        }
        Ok(chain)
    }

    pub fn open(self: &Arc<Self>, extent: Extent) -> BufReader<ExtentReader> {
        BufReader::with_capacity(BUFFER.min(extent.len as usize), ExtentReader { spill: self.clone(), rest: extent })
    }
}

fn cannot_write(directory: &Path, error: io::Error) -> Error {
    let advice = "free some space there, or give the shuffle another spill_dir or a larger budget";
    io::Error::new(error.kind(), format!("cannot spill to {}: {error}; {advice}", directory.display())).into()
}

pub(super) struct Appender<'a> {
    out: BufWriter<&'a File>,
    end: &'a mut u64,
}

impl Appender<'_> {
    /// Writes `parts` as the extent after `previous`.
    pub fn extent<'p>(&mut self, previous: Extent, parts: impl Iterator<Item = &'p [u8]>) -> io::Result<Extent> {
        self.out.write_all(bytes_of(&previous))?;
        let mut extent = Extent { start: *self.end + size_of::<Extent>() as u64, len: 0 };
        for part in parts {
            self.out.write_all(part)?;
            extent.len += part.len() as u64;
        }
        *self.end = extent.start + extent.len;
        Ok(extent)
    }
}

pub(super) struct ExtentReader {
    spill: Arc<SpillFile>,
    rest: Extent,
}

impl Read for ExtentReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(self.rest.len as usize);
        self.spill.file.read_exact_at(&mut buffer[..len], self.rest.start)?;
        self.rest = Extent { start: self.rest.start + len as u64, len: self.rest.len - len as u64 };
        Ok(len)
    }
}
