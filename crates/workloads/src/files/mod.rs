//! Bytes in and out: files, pipes and standard streams, compressed or not.

mod codec;
mod content;
mod identity;
mod input;
mod members;
mod output;
mod plain_file;
mod positional;

pub(crate) use codec::Codec;
pub(crate) use content::{Content, check_output_name};
pub(crate) use identity::{check_distinct, is_same_input};
pub use input::Progress;
pub(crate) use input::{Input, Meter};
pub(crate) use output::{Extent, Output};
pub(crate) use plain_file::PlainFile;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

/// Whether `path` stands for standard input or output.
pub(crate) fn is_standard(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// A standard stream as a file, which has metadata and no buffer.
fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// What messages call `path`.
fn describe(path: &Path, standard: &str) -> String {
    if is_standard(path) { standard.to_owned() } else { path.display().to_string() }
}

/// Fills `buffer`, unless the source ends first. Batches then do not depend on how a pipe splits its data.
pub(crate) fn read_fully(source: &mut dyn Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match source.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(len) => filled += len,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
