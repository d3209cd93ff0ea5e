//! Decodes every member of a compressed file: the streams that were concatenated to make it.
//!
//! Zero bytes after a member are skipped, since tapes and block devices pad files with them. The input may end after
//! any member. That includes BGZF, which bcl2fastq writes with no end-of-file block.

use std::io::{self, BufRead, Read};

use sirocco::{Format, inflate};

/// Consumes zero bytes, and returns whether any other byte follows.
fn skip_padding(source: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let input = source.fill_buf()?;
        match input.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!input.is_empty()),
            zero_count => source.consume(zero_count),
        }
    }
}

/// Applies a decoder of one member to each member in turn.
pub(super) struct MemberReader<R, D> {
    /// `None` after the last member.
    decoder: Option<D>,
    create_decoder: fn(R) -> io::Result<D>,
    into_source: fn(D) -> R,
}

impl<R: BufRead, D: Read> MemberReader<R, D> {
    pub(super) fn new(source: R, create_decoder: fn(R) -> io::Result<D>, into_source: fn(D) -> R) -> io::Result<Self> {
        Ok(Self { decoder: Some(create_decoder(source)?), create_decoder, into_source })
    }
}

impl<R: BufRead, D: Read> Read for MemberReader<R, D> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = self.decoder.as_mut().filter(|_| !out.is_empty()) {
            if let len @ 1.. = decoder.read(out)? {
                return Ok(len);
            }
            // Callers retry after `Interrupted`, which would look like the end of the text with no decoder left.
            let mut source = (self.into_source)(self.decoder.take().expect("the loop has checked it"));
            let has_member = loop {
                match skip_padding(&mut source) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    result => break result?,
                }
            };
            self.decoder = has_member.then(|| (self.create_decoder)(source)).transpose()?;
        }
        Ok(0)
    }
}

/// As [`MemberReader`] for gzip, with one decoder and window for all members: BGZF has one for every 64 KiB.
pub(super) struct GzipReader<R> {
    source: R,
    decoder: Box<inflate::Decoder>,
    window: Vec<u8>,
    /// Decoded text that the caller had no room for.
    surplus: io::Cursor<Vec<u8>>,
    is_window_full: bool,
    is_between_members: bool,
}

impl<R: BufRead> GzipReader<R> {
    pub(super) fn new(source: R) -> Self {
        Self {
            source,
            decoder: Box::new(inflate::Decoder::new(Format::Gzip)),
            window: vec![0; 256 << 10],
            surplus: io::Cursor::default(),
            is_window_full: false,
            is_between_members: true,
        }
    }
}

impl<R: BufRead> Read for GzipReader<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut len = self.surplus.read(out)?;
        while len == 0 && !out.is_empty() {
            if self.is_between_members {
                if !skip_padding(&mut self.source)? {
                    break;
                }
                self.decoder.reset();
            } else if self.is_window_full {
                self.decoder.make_room(&mut self.window);
            }
            (self.is_between_members, self.is_window_full) = (false, false);
            let input = self.source.fill_buf()?;
            let step = self.decoder.decompress(input, &mut self.window, input.is_empty())?;
            len = step.output.len().min(out.len());
            out[..len].copy_from_slice(&step.output[..len]);
            self.surplus.set_position(0);
            step.output[len..].clone_into(self.surplus.get_mut());
            (self.is_between_members, self.is_window_full) = (step.done, step.full);
            self.source.consume(step.consumed);
        }
        Ok(len)
    }
}
