//! Refuses outputs that would overwrite an input or each other.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use super::{describe, duplicate, is_standard};
use crate::Error;

/// The same for every path to one file, whether by symbolic link, hard link or redirection.
#[derive(PartialEq)]
struct Identity {
    device: u64,
    inode: u64,
    /// For a file that does not exist yet, its name in the directory that the numbers stand for.
    entry: Option<OsString>,
}

impl Identity {
    fn new(metadata: &Metadata, entry: Option<OsString>) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino(), entry }
    }

    /// `None` for devices and sockets, such as `/dev/null` or a terminal, which may be used more than once.
    fn of(path: &Path, standard: impl std::os::fd::AsFd) -> Option<Self> {
        let metadata = if is_standard(path) { duplicate(standard).and_then(|f| f.metadata()) } else { path.metadata() };
        match metadata {
            Ok(metadata) => (metadata.is_file() || metadata.file_type().is_fifo()).then(|| Self::new(&metadata, None)),
            Err(_) => {
                let path = std::path::absolute(path).ok()?;
                Some(Self::new(&fs::metadata(path.parent()?).ok()?, Some(path.file_name()?.to_owned())))
            }
        }
    }
}

/// Whether two inputs are one file.
pub(crate) fn is_same_input(first: &Path, second: &Path) -> bool {
    let [first, second] = [first, second].map(|path| Identity::of(path, io::stdin()));
    first.is_some_and(|first| first.entry.is_none() && Some(first) == second)
}

/// Checks that no output is an input or another output, and that standard input is read at most once.
pub(crate) fn check_distinct<'a>(
    inputs: impl IntoIterator<Item = &'a Path>,
    outputs: impl IntoIterator<Item = &'a Path>,
) -> Result<(), Error> {
    let inputs: Vec<_> = inputs.into_iter().collect();
    if inputs.iter().filter(|path| is_standard(path)).count() > 1 {
        return Err(Error::Options("standard input can be read only once; name the other inputs".to_owned()));
    }
    let read: Vec<_> = inputs.iter().map(|path| Identity::of(path, io::stdin())).collect();
    let mut written = Vec::new();
    for path in outputs {
        let Some(identity) = Identity::of(path, io::stdout()) else { continue };
        let output = describe(path, "standard output");
        if let Some(at) = read.iter().position(|input| input.as_ref() == Some(&identity)) {
            return Err(Error::OutputIsInput { output, input: describe(inputs[at], "standard input") });
        } else if written.contains(&identity) {
            return Err(Error::Options(format!("two outputs go to {output}; give each a file of its own")));
        }
        written.push(identity);
    }
    Ok(())
}
