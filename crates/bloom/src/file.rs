//! The filter file: a header, the blocks, and a CRC-32 of both.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::num::NonZero;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::thread;

use bytemuck::{Pod, Zeroable};
use crc32fast::Hasher;

use crate::{Alphabet, Error, KmerFilter, Params, Result};

const _: () = assert!(cfg!(target_endian = "little"), "filter files are read and written as they lie in memory");

const MAGIC: [u8; 8] = *b"\x89RWBLOOM";
const VERSION: u32 = 1;
/// An alphabet's number is its place here. A custom one's is the next.
const ALPHABETS: [Alphabet; 4] = [Alphabet::Dna, Alphabet::DnaForward, Alphabet::Protein, Alphabet::Triplet];
/// Small enough that the checksum and the copy share one trip to memory.
const CHUNK: usize = 256 << 10;
/// A thread is worth starting for this many bytes. It is a whole number of huge pages.
const SHARE: usize = 16 << 20;
/// More readers than this only queue for memory.
const READERS: usize = 16;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    blocks: u32,
    alphabet: u8,
    k: u8,
    s: u8,
    m: u8,
    hashes: u8,
    reserved: [u8; 11],
    codes: [u8; 128],
}

impl Header {
    fn new(params: &Params, blocks: u32) -> Self {
        let alphabet = ALPHABETS.iter().position(|named| named == params.alphabet()).unwrap_or(ALPHABETS.len());
        let [alphabet, k, s, m, hashes] =
            [alphabet, params.k(), params.s(), params.m(), params.hashes()].map(|n| n as u8);
        let codes = *params.alphabet().table();
        Self { magic: MAGIC, version: VERSION, blocks, alphabet, k, s, m, hashes, reserved: [0; 11], codes }
    }

    /// The parameters, if this is a header that `new` can have made.
    fn params(&self) -> Option<Params> {
        let alphabet =
            ALPHABETS.get(usize::from(self.alphabet)).copied().or_else(|| Alphabet::from_table(&self.codes))?;
        let params = Params::new(alphabet, self.k.into(), self.s.into(), self.m.into(), self.hashes.into()).ok()?;
        let same = bytemuck::bytes_of(self) == bytemuck::bytes_of(&Self::new(&params, self.blocks));
        (same && self.blocks > 0).then_some(params)
    }
}

impl KmerFilter {
    /// Writes the filter to a file. The file appears, or replaces an older one, only once it is whole and on disk.
    /// A symbolic link is followed, and a pipe or device is written to directly.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.replace(path).map_err(|cause| Error::Io { action: "write", path: path.into(), cause })
    }

    fn replace(&self, path: &Path) -> io::Result<()> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return self.write_to(File::options().write(true).open(path)?);
        }
        let path = if existing.is_some() { fs::canonicalize(path)? } else { std::path::absolute(path)? };
        let mut builder = tempfile::Builder::new();
        builder.prefix(".rankwire-").suffix(".partial").permissions(fs::Permissions::from_mode(0o666));
        let partial = builder.tempfile_in(path.parent().unwrap_or(&path))?;
        if let Some(existing) = existing {
            partial.as_file().set_permissions(existing.permissions())?;
        }
        self.write_to(partial.as_file())?;
        partial.as_file().sync_all()?;
        partial.persist(&path)?;
        Ok(())
    }

    /// Writes the bytes of a filter file, for a caller that manages its own output.
    pub fn write_to(&self, mut writer: impl Write) -> io::Result<()> {
        let envelope = FileEnvelope::new(self.params(), self.block_count());
        writer.write_all(envelope.header())?;
        for (index, chunk) in bytemuck::cast_slice(self.words()).chunks(CHUNK).enumerate() {
            envelope.add_chunk(index * CHUNK, chunk);
            writer.write_all(chunk)?;
        }
        writer.write_all(&envelope.compute_trailer())
    }

    /// Reads a filter from a file or pipe, and checks every byte. A large file is read by several threads.
    ///
    /// A damaged, truncated or newer file is refused, having used no more memory than its own length.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        FilterFile::open(path)?.read_filter()
    }

    /// As [`load`](Self::load) and then [`merge`](Self::merge), without holding the second filter in memory.
    ///
    /// Damage shows only once the file's bits have been added, so an error takes this filter with it.
    pub fn merge_file(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let file = FilterFile::open(path)?;
        self.check_fits(&file.params, file.block_count())?;
        let mut buffer = vec![0u64; CHUNK / 8];
        for (index, ours) in self.words_mut().chunks_mut(CHUNK / 8).enumerate() {
            file.read_chunk(index * CHUNK, bytemuck::cast_slice_mut(&mut buffer[..ours.len()]))?;
            ours.iter_mut().zip(&buffer).for_each(|(ours, theirs)| *ours |= theirs);
        }
        file.verify_checksum().map(|()| self)
    }
}

/// What a filter file has before and after its blocks, for blocks that come in chunks from any threads in any order.
#[derive(Debug)]
pub struct FileEnvelope {
    header: Header,
    /// The end and the checksum of each contiguous range of bytes that has been added, by its start.
    ranges: Mutex<BTreeMap<usize, (usize, Hasher)>>,
}

impl FileEnvelope {
    /// The envelope of a filter with `block_count` blocks, of which none has been added.
    pub fn new(params: &Params, block_count: u32) -> Self {
        Self { header: Header::new(params, block_count), ranges: Mutex::default() }
    }

    /// The bytes before the blocks.
    pub fn header(&self) -> &[u8] {
        bytemuck::bytes_of(&self.header)
    }

    /// Adds the bytes of the blocks from `offset` on. Each byte must be added once.
    pub fn add_chunk(&self, offset: usize, chunk: &[u8]) {
        let mut checksum = Hasher::new();
        checksum.update(chunk);
        let mut ranges = self.ranges.lock().unwrap_or_else(PoisonError::into_inner);
        match ranges.range_mut(..=offset).next_back() {
            Some((_, (end, earlier))) if *end == offset => {
                earlier.combine(&checksum);
                *end += chunk.len();
            }
            _ => drop(ranges.insert(offset, (offset + chunk.len(), checksum))),
        }
    }

    /// The bytes after the blocks, once all of those have been added: a checksum of the header and the blocks.
    pub fn compute_trailer(&self) -> [u8; 4] {
        let mut checksum = Hasher::new();
        checksum.update(self.header());
        let ranges = self.ranges.lock().unwrap_or_else(PoisonError::into_inner);
        ranges.values().for_each(|(_, range)| checksum.combine(range));
        checksum.finalize().to_le_bytes()
    }
}

/// An open filter file whose header has been checked, for reading its blocks into other memory than a [`KmerFilter`].
#[derive(Debug)]
pub struct FilterFile {
    path: PathBuf,
    file: File,
    is_seekable: bool,
    params: Params,
    envelope: FileEnvelope,
}

fn damaged(path: &Path, reason: &str) -> Error {
    Error::Damaged { path: path.into(), reason: reason.into() }
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => damaged(path, "it is truncated"),
        _ => Error::Io { action: "read", path: path.into(), cause },
    }
}

impl FilterFile {
    /// Opens a file or pipe. One that is newer, or has an invalid header or length, is refused.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (damaged, failed) = (|reason: &str| damaged(path, reason), |cause| unreadable(path, cause));
        let file = File::open(path).map_err(failed)?;
        let start = read_up_to(&file, size_of::<Header>()).map_err(failed)?;
        if !start.starts_with(&MAGIC) {
            return Err(Error::NotAFilter { path: path.into() });
        }
        let version = start.get(8..12).map_or(0, bytemuck::pod_read_unaligned);
        if version > VERSION {
            return Err(Error::Newer { path: path.into(), version });
        }
        let header: Header = bytemuck::try_pod_read_unaligned(&start).map_err(|_| damaged("it is truncated"))?;
        let params = header.params().ok_or_else(|| damaged("its header is invalid"))?;
        let metadata = file.metadata().map_err(failed)?;
        let end = start.len() as u64 + u64::from(header.blocks) * 32;
        if metadata.is_file() && metadata.len() != end + 4 {
            let fault = if metadata.len() < end + 4 { "truncated" } else { "too long" };
            return Err(damaged(&format!("it is {fault}, with {} bytes and not {}", metadata.len(), end + 4)));
        }
        let envelope = FileEnvelope::new(&params, header.blocks);
        Ok(Self { path: path.into(), file, is_seekable: metadata.is_file(), params, envelope })
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The filter's parameters.
    pub fn params(&self) -> &Params {
        &self.params
    }

    /// The filter's number of blocks.
    pub fn block_count(&self) -> u32 {
        self.envelope.header.blocks
    }

    /// Whether threads may read chunks in any order. A pipe's must be read in order.
    pub fn is_seekable(&self) -> bool {
        self.is_seekable
    }

    /// The envelope of the chunks that have been read.
    pub fn envelope(&self) -> &FileEnvelope {
        &self.envelope
    }

    /// Reads a seekable file into the system's cache for as long as `should_continue` returns `true`.
    pub fn prefetch_while(&self, mut should_continue: impl FnMut() -> bool) {
        let (mut chunk, mut offset) = (vec![0; CHUNK], 0);
        // A failed read is reported when the chunk is needed.
        while should_continue() && self.file.read_exact_at(&mut chunk, offset).is_ok() {
            offset += CHUNK as u64;
        }
    }

    /// Fills `chunk` with the bytes of the blocks from `offset` on. Read each byte once, and then call
    /// [`verify_checksum`](Self::verify_checksum).
    pub fn read_chunk(&self, offset: usize, chunk: &mut [u8]) -> Result<()> {
        for (piece, offset) in chunk.chunks_mut(CHUNK).zip((offset..).step_by(CHUNK)) {
            let outcome = match self.is_seekable {
                true => self.file.read_exact_at(piece, (size_of::<Header>() + offset) as u64),
                false => (&self.file).read_exact(piece),
            };
            outcome.map_err(|cause| unreadable(&self.path, cause))?;
            self.envelope.add_chunk(offset, piece);
        }
        Ok(())
    }

    /// Checks the end of the file against the chunks that have been read.
    pub fn verify_checksum(&self) -> Result<()> {
        let (mut file, expected) = (&self.file, self.envelope.compute_trailer());
        let end = SeekFrom::Start(size_of::<Header>() as u64 + u64::from(self.block_count()) * 32);
        let position = if self.is_seekable { file.seek(end) } else { Ok(0) };
        let trailer = position.and_then(|_| read_up_to(file, expected.len() + 1));
        if trailer.map_err(|cause| unreadable(&self.path, cause))? != expected {
            return Err(damaged(&self.path, "its checksum is wrong"));
        }
        Ok(())
    }

    /// Reads and verifies all the blocks, of which none has been read yet. A large file is read by several threads.
    pub fn read_filter(&self) -> Result<KmerFilter> {
        let mut filter = KmerFilter::new(self.params, self.block_count())?;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(filter.words_mut());
        let core_count = if self.is_seekable { thread::available_parallelism().map_or(1, NonZero::get) } else { 1 };
        let share = bytes.len().div_ceil(core_count.min(READERS)).next_multiple_of(SHARE / 8).max(SHARE);
        let (own, rest) = bytes.split_at_mut(share.min(bytes.len()));
        thread::scope(|scope| {
            let mut readers = Vec::new();
            for (part, offset) in rest.chunks_mut(share).zip((share..).step_by(share)) {
                let builder = thread::Builder::new().name("rankwire-load".into());
                let reader = builder.spawn_scoped(scope, move || self.read_chunk(offset, part));
                readers.push(reader.map_err(|cause| unreadable(&self.path, cause))?);
            }
            self.read_chunk(0, own)?;
            readers.into_iter().try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        self.verify_checksum().map(|()| filter)
    }
}

fn read_up_to(file: &File, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit);
    file.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
