//! Compression formats.
//!
//! Every one of them allows streams to be joined end to end. So each rank compresses its own batch, and the decoders
//! read on past the end of a stream.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use bzip2::bufread::BzDecoder;
use liblzma::bufread::XzDecoder;
use sirocco::Format;
use sirocco::deflate::Level;
use zstd::zstd_safe::zstd_sys::ZSTD_ErrorCode::ZSTD_error_frameParameter_windowTooLarge as WINDOW_TOO_LARGE;

use super::members::{GzipReader, MemberReader};

/// How much compressed input is read at a time.
const COMPRESSED_READ: usize = 128 << 10;

/// A BGZF block's gzip header, up to the field that holds the block's size.
const BGZF_HEADER: [u8; 16] = [0x1f, 0x8b, 8, 4, 0, 0, 0, 0, 0, 0xff, 6, 0, b'B', b'C', 2, 0];

/// The most text in a BGZF block, so that it fits 64 KiB even if it does not shrink.
const BGZF_BLOCK: usize = 0xff00;

/// Higher levels take several times as long on reads, for files a few percent smaller.
const GZIP_LEVEL: Level = Level::new(2);

/// The largest window that zstd has. Sets of genomes are often made with `--long=31`, which it refuses by default.
const ZSTD_WINDOW_LOG: u32 = if usize::BITS > 32 { 31 } else { 30 };

/// A compression format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Codec {
    Plain,
    Gzip,
    Bgzf,
    Zstd,
    Xz,
    Bzip2,
}

impl Codec {
    /// How many leading bytes [`Codec::of_content`] needs.
    pub(crate) const MAGIC_LEN: usize = 6;

    /// The format of data that starts with `head`.
    pub(crate) fn of_content(head: &[u8]) -> Self {
        match head {
            [0x1f, 0x8b, ..] => Self::Gzip,
            // The second is a skippable frame, with which pzstd starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [b'B', b'Z', b'h', ..] => Self::Bzip2,
            _ => Self::Plain,
        }
    }

    /// The format that a file's name asks for.
    pub(crate) fn of_name(path: &Path) -> Self {
        match path.extension().unwrap_or_default().to_ascii_lowercase().as_encoded_bytes() {
            b"gz" | b"gzip" => Self::Gzip,
            b"bgz" | b"bgzf" => Self::Bgzf,
            b"zst" | b"zstd" => Self::Zstd,
            b"xz" => Self::Xz,
            b"bz2" => Self::Bzip2,
            _ => Self::Plain,
        }
    }

    /// The text in `source`.
    pub(crate) fn decode(self, source: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
        let buffered = |source| BufReader::with_capacity(COMPRESSED_READ, source);
        Ok(match self {
            Self::Plain => Box::new(source),
            Self::Gzip | Self::Bgzf => Box::new(GzipReader::new(buffered(source))),
            Self::Zstd => {
                let create_decoder = |source| {
                    let mut decoder = zstd::Decoder::with_buffer(source)?.single_frame();
                    decoder.window_log_max(ZSTD_WINDOW_LOG).map(|()| decoder)
                };
                Box::new(MemberReader::new(buffered(source), create_decoder, zstd::Decoder::into_inner)?)
            }
            Self::Xz => {
                Box::new(MemberReader::new(buffered(source), |it| Ok(XzDecoder::new(it)), XzDecoder::into_inner)?)
            }
            Self::Bzip2 => {
                Box::new(MemberReader::new(buffered(source), |it| Ok(BzDecoder::new(it)), BzDecoder::into_inner)?)
            }
        })
    }

    /// Says what a decoder's terse error means for the user.
    pub(crate) fn explain(self, cause: io::Error) -> io::Error {
        if self == Self::Plain || cause.raw_os_error().is_some() {
            return cause;
        }
        let xz = cause.get_ref().and_then(|inner| inner.downcast_ref::<liblzma::stream::Error>());
        let zstd = cause.get_ref().and_then(|inner| inner.downcast_ref::<zstd::Error>());
        let meaning = if cause.kind() == io::ErrorKind::OutOfMemory || xz == Some(&liblzma::stream::Error::Mem) {
            "there is no memory for its compression window; allow more, or compress it with a smaller window".into()
        } else if zstd.is_some_and(|error| error.is(WINDOW_TOO_LARGE)) {
            format!("its compression window is over {} GiB; it may be damaged", 1 << (ZSTD_WINDOW_LOG - 30))
        } else {
            format!("its compressed data is damaged or cut short ({cause}); get a fresh copy")
        };
        io::Error::new(cause.kind(), meaning)
    }

    /// Appends `text` to `out` as a complete stream.
    pub(crate) fn encode(self, text: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Plain => out.extend_from_slice(text),
            Self::Gzip => out.extend(sirocco::compress(Format::Gzip, GZIP_LEVEL, text)),
            Self::Bgzf => text.chunks(BGZF_BLOCK).for_each(|block| encode_bgzf_block(block, out)),
            Self::Zstd => {
                let mut encoder = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
                encoder.include_checksum(true)?;
                out.extend(encoder.compress(text)?);
            }
            Self::Xz => {
                // Preset 1 has a dictionary of 1 MiB, which already holds a whole batch.
                let mut encoder = liblzma::write::XzEncoder::new(out, 1);
                encoder.write_all(text)?;
                encoder.finish()?;
            }
            Self::Bzip2 => {
                let mut encoder = bzip2::write::BzEncoder::new(out, bzip2::Compression::default());
                encoder.write_all(text)?;
                encoder.finish()?;
            }
        }
        Ok(())
    }

    /// What ends a file: BGZF's end marker, or the empty stream without which an empty file is not valid.
    pub(crate) fn trailer(self, file_is_empty: bool) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        if self == Self::Bgzf {
            // An empty deflate stream, spelled as readers expect to find it.
            frame_bgzf_block(&[], &[3, 0], &mut out);
        } else if file_is_empty {
            self.encode(&[], &mut out)?;
        }
        Ok(out)
    }
}

fn encode_bgzf_block(text: &[u8], out: &mut Vec<u8>) {
    frame_bgzf_block(text, &sirocco::compress(Format::Deflate, GZIP_LEVEL, text), out);
}

fn frame_bgzf_block(text: &[u8], deflated: &[u8], out: &mut Vec<u8>) {
    let last_byte = BGZF_HEADER.len() + 2 + deflated.len() + 8 - 1;
    out.extend(BGZF_HEADER);
    out.extend((last_byte as u16).to_le_bytes());
    out.extend(deflated);
    out.extend(crc32fast::hash(text).to_le_bytes());
    out.extend((text.len() as u32).to_le_bytes());
}
