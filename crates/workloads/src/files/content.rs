//! What a file's name says that it holds, so that no output is given a misleading name.

use std::fmt;
use std::path::Path;

use super::Codec;
use crate::Error;

/// Formats that no job writes, and that users might expect of one.
const UNSUPPORTED_EXTENSIONS: [&str; 33] = [
    "bam", "ubam", "sam", "cram", "sra", "ora", "2bit", "fast5", "pod5", "gb", "gbk", "embl", "bed", "vcf", "paf",
    "csv", "xls", "xlsx", "jsonl", "parquet", "html", "xml", "yaml", "yml", "zip", "tar", "tgz", "7z", "rar", "lz",
    "lz4", "lzma", "lzo",
];

/// What a job writes to a file, before compression.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    Fasta,
    Fastq,
    Table,
    Json,
    Filter,
}

impl Content {
    const ALL: [Self; 5] = [Self::Fasta, Self::Fastq, Self::Table, Self::Json, Self::Filter];

    /// The first is the one that error messages recommend.
    fn get_extensions(self) -> &'static [&'static str] {
        match self {
            Self::Fasta => &["fa", "fasta", "fas", "fsa", "fna", "faa", "ffn", "frn", "mfa"],
            Self::Fastq => &["fq", "fastq"],
            Self::Table => &["tsv", "tab"],
            Self::Json => &["json"],
            Self::Filter => &["rwb"],
        }
    }
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fasta => "FASTA",
            Self::Fastq => "FASTQ",
            Self::Table => "tab-separated text",
            Self::Json => "JSON",
            Self::Filter => "a filter",
        })
    }
}

/// Refuses an output `path` whose extension names a format other than `candidates`, one of which it will hold.
pub(crate) fn check_output_name(path: &Path, candidates: &[Content]) -> Result<(), Error> {
    let is_compressed = Codec::of_name(path) != Codec::Plain;
    let inner_name = if is_compressed { Path::new(path.file_stem().unwrap_or_default()) } else { path };
    let extension = inner_name.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let is_named = |content: &Content| content.get_extensions().contains(&&*extension);
    let is_known = Content::ALL.iter().any(is_named)
        || UNSUPPORTED_EXTENSIONS.contains(&&*extension)
        || Codec::of_name(inner_name) != Codec::Plain;
    let join = |describe: fn(&Content) -> String| candidates.iter().map(describe).collect::<Vec<_>>().join(" or ");
    let problem = if is_compressed && candidates == [Content::Filter] {
        "filters are not compressed".to_owned()
    } else if is_known && !candidates.iter().any(is_named) {
        format!("the output is {}, and is not converted to .{extension}", join(Content::to_string))
    } else {
        return Ok(());
    };
    let extensions = join(|content| format!(".{}", content.get_extensions()[0]));
    Err(Error::Options(format!("{problem}, so {} would be misnamed; use the extension {extensions}", path.display())))
}
