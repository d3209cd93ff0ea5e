//! Checks the options against the start of the reads, before any read is looked up or written.

use std::path::PathBuf;

use super::{Reads, ScreenOptions};
use crate::Error;
use crate::fastx::{Batch, BatchLayout, detect_interleaving, excerpt, record_name};
use crate::files::{Content, check_output_name};

/// The most reads whose headers decide whether a file is interleaved.
const MAX_SAMPLED_READS: usize = 100;

/// What the first batch must agree with.
pub(super) struct InputCheck {
    input_name: String,
    read_outputs: Vec<PathBuf>,
    /// Whether the job would write one read of a pair without the other.
    rejects_pairs: bool,
}

impl InputCheck {
    pub(super) fn new(options: &ScreenOptions, input_name: &str) -> Self {
        let is_single = matches!(options.reads, Reads::Single(_));
        Self {
            input_name: input_name.to_owned(),
            read_outputs: options.output.iter().chain(&options.mates_output).cloned().collect(),
            rejects_pairs: is_single && options.output.is_some() && !options.ignore_mate_names,
        }
    }

    pub(super) fn check_first_batch(&self, batch: &Batch) -> Result<(), Error> {
        let Some(first_part) = batch.parts.first() else { return Ok(()) };
        let content = if batch.text(first_part).starts_with(b">") { Content::Fasta } else { Content::Fastq };
        self.read_outputs.iter().try_for_each(|path| check_output_name(path, &[content]))?;
        if self.rejects_pairs { self.check_not_interleaved(batch) } else { Ok(()) }
    }

    fn check_not_interleaved(&self, batch: &Batch) -> Result<(), Error> {
        // A GPU's batches are larger, and the outcome must not depend on the device.
        let (mut headers, mut byte_count) = (Vec::new(), 0);
        for text in batch.parts.iter().map(|part| batch.text(part)).take(MAX_SAMPLED_READS) {
            if byte_count < BatchLayout::DEFAULT_SIZE {
                headers.push(&text[..memchr::memchr(b'\n', text).unwrap_or(text.len())]);
                byte_count += text.len();
            }
        }
        let is_cut = headers.len() == MAX_SAMPLED_READS || byte_count >= BatchLayout::DEFAULT_SIZE;
        let Some(index) = detect_interleaving(&headers, is_cut) else { return Ok(()) };
        let [name, mate_name] = [index, index + 1].map(|index| excerpt(record_name(headers[index])));
        Err(Error::Options(format!(
            "{} holds interleaved pairs, such as records {} and {} (`{name}` and `{mate_name}`); pass --interleaved \
             to keep each pair whole, or --ignore-mate-names to screen each read on its own",
            self.input_name,
            index + 1,
            index + 2
        )))
    }
}
