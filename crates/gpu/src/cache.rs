//! Compiled kernels on disk. A file is a checksum and an image; one that is missing or damaged is compiled again.

use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use xxhash_rust::xxh3::xxh3_128;

use crate::error::Result;
use crate::nvrtc::Compiler;

/// The image that [`compile`](crate::compile) gives for `source`, from the cache if it is there.
pub(crate) fn cubin(source: &str, capability: (u32, u32)) -> Result<Vec<u8>> {
    let compiler = Compiler::select(capability)?;
    let key = xxh3_128(format!("{} {source}", compiler.format_cache_key()).as_bytes());
    // The key does not cover the files that a source includes.
    let Some(directory) =
        directory().filter(|_| !source.lines().any(|line| line.contains('#') && line.contains("include")))
    else {
        return compiler.compile(source);
    };
    let path = directory.join(format!("{key:032x}.kernel"));
    if let Some(image) = read(&path) {
        return Ok(image);
    }
    let image = compiler.compile(source)?;
    if let Err(error) = write(&directory, &path, &image) {
        tracing::debug!(%error, path = %path.display(), "could not cache a compiled kernel");
    }
    Ok(image)
}

fn directory() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("RANKWIRE_CACHE_DIR")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("rankwire")))
        .or_else(|| Some(variable("HOME")?.join(".cache/rankwire")))
}

/// The driver takes an image without its length, so a truncated one must never reach it. Nor must another user's.
fn read(path: &Path) -> Option<Vec<u8>> {
    let (mut file, mut bytes) = (fs::File::open(path).ok()?, Vec::new());
    file.metadata().ok().filter(|it| it.uid() == rustix::process::geteuid().as_raw() && it.mode() & 0o022 == 0)?;
    file.read_to_end(&mut bytes).ok()?;
    let (checksum, image) = bytes.split_first_chunk()?;
    (u128::from_le_bytes(*checksum) == xxh3_128(image)).then(|| image.to_vec())
}

fn write(directory: &Path, path: &Path, image: &[u8]) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&xxh3_128(image).to_le_bytes())?;
    file.write_all(image)?;
    file.persist(path)?;
    Ok(())
}
