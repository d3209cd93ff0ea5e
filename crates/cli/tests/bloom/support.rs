//! A scratch directory to run the command in, and sequences to give it.

use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use tempfile::TempDir;

pub struct Dir(TempDir);

impl Dir {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A directory in memory if there is one, where ranks write their outputs in parallel.
    pub fn in_memory() -> Self {
        TempDir::new_in("/dev/shm").map_or_else(|_| Self::new(), Self)
    }

    /// A directory with `host.fa` and its filter, `host.rwb`. Also returns the genome.
    pub fn with_host() -> (Self, String) {
        let (dir, genome) = (Self::new(), dna(1, 20_000));
        dir.write("host.fa", fasta("host", &genome, 70));
        dir.ok("build host.fa -o host.rwb");
        (dir, genome)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn listing(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `rankwire` with the words of `line`, and all its streams piped.
    pub fn rankwire(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rankwire"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn command(&self, line: &str) -> Command {
        self.rankwire(&format!("bloom {line}"))
    }

    pub fn spawn(&self, line: &str) -> Child {
        self.command(line).spawn().unwrap()
    }

    pub fn piped(&self, line: &str, input: &[u8]) -> Output {
        feed(self.spawn(line), input)
    }

    /// Standard output of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        stdout(self.piped(line, b""))
    }

    /// Checks that a command fails, says each of `words`, and leaves the directory as it was.
    #[track_caller]
    pub fn fails(&self, line: &str, words: &[&str]) {
        let before = self.listing();
        let output = self.piped(line, b"");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)), "`{line}` ended with {}: {message}", output.status);
        assert!(words.iter().all(|word| message.contains(word)), "`{line}` should say {words:?}, not: {message}");
        assert_eq!(self.listing(), before, "after `{line}`");
    }
}

/// Gives a command its standard input, and waits for it.
pub fn feed(mut child: Child, input: &[u8]) -> Output {
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        // A command that fails may close its end first.
        scope.spawn(move || stdin.write_all(input).is_ok());
        child.wait_with_output().unwrap()
    })
}

#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn letters(seed: u64, len: usize, alphabet: &[u8]) -> String {
    let mut random = SmallRng::seed_from_u64(seed);
    String::from_utf8((0..len).map(|_| alphabet[random.random_range(..alphabet.len())]).collect()).unwrap()
}

pub fn dna(seed: u64, len: usize) -> String {
    letters(seed, len, b"ACGT")
}

pub fn reverse_complement(bases: &str) -> String {
    bases.chars().rev().map(|base| b"TGCA"["ACGT".find(base).unwrap()] as char).collect()
}

pub fn fasta(name: &str, sequence: &str, width: usize) -> String {
    let lines = sequence.as_bytes().chunks(width).flat_map(|line| [str::from_utf8(line).unwrap(), "\n"]);
    [">", name, "\n"].into_iter().chain(lines).collect()
}

pub fn fastq(name: &str, sequence: &str) -> String {
    format!("@{name}\n{sequence}\n+\n{}\n", "I".repeat(sequence.len()))
}

/// Reads of 150 bases, of which every third is from `genome`.
pub struct Sample {
    pub all: String,
    pub host: String,
    pub other: String,
}

impl Sample {
    pub fn new(genome: &str, count: usize) -> Self {
        let (mut all, mut host, mut other) = <(String, String, String)>::default();
        for number in 0..count {
            let ours = &genome[number * 37 % (genome.len() - 150)..][..150];
            let (bases, group) = match number % 6 {
                0 => (ours.to_owned(), &mut host),
                3 => (reverse_complement(ours), &mut host),
                _ => (dna(1000 + number as u64, 150), &mut other),
            };
            let record = fastq(&format!("read{number} a comment"), &bases);
            *group += &record;
            all += &record;
        }
        Self { all, host, other }
    }
}

pub fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// The block with which the SAM specification ends a BGZF file.
pub const BGZF_END: &[u8] = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0\x1b\0\x03\0\0\0\0\0\0\0\0\0";

pub fn compress(extension: &str, text: &str) -> Vec<u8> {
    let read_all = |mut encoder: Box<dyn Read + '_>| {
        let mut bytes = Vec::new();
        encoder.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    };
    let bgzf_block = |block: &[u8]| {
        let builder = flate2::GzBuilder::new().extra(*b"BC\x02\0\0\0");
        let mut bytes = read_all(Box::new(builder.read(block, flate2::Compression::fast())));
        let last = bytes.len() as u16 - 1;
        bytes[16..18].copy_from_slice(&last.to_le_bytes());
        bytes
    };
    match extension {
        "gz" => gzip(text),
        "bgz" => text.as_bytes().chunks(60_000).flat_map(bgzf_block).chain(BGZF_END.to_vec()).collect(),
        "zst" => {
            let mut encoder = zstd::stream::read::Encoder::new(text.as_bytes(), 1).unwrap();
            encoder.include_checksum(true).unwrap();
            read_all(Box::new(encoder))
        }
        "xz" => read_all(Box::new(liblzma::read::XzEncoder::new(text.as_bytes(), 0))),
        _ => read_all(Box::new(bzip2::read::BzEncoder::new(text.as_bytes(), bzip2::Compression::fast()))),
    }
}
