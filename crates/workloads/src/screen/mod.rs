//! Keeps or drops reads by their k-mers.

mod classifier;
mod input_check;
mod summary;
mod writer;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use futures::future::OptionFuture;
use rankwire_bloom::{FileEnvelope, KmerFilter, MatchRule, Params, SimdLevel};
use rankwire_core::Comm;
use rankwire_runtime::World;

pub use summary::{ScreenParameters, ScreenSummary, Totals};

use self::classifier::ReadClassifier;
use self::input_check::InputCheck;
use self::writer::Writer;
use crate::device::{Device, DeviceCounter, DeviceFilter, DeviceStartup, Operation};
use crate::fastx::{BatchLayout, Pairing, Source};
use crate::files::{Codec, Content, Input, Meter, Output, check_distinct, check_output_name, is_same_input};
use crate::filters::{self, Shape};
use crate::spread::{Pipeline, ProcessState, SharedJob, WorkerGroup, run_to_end};
use crate::{Error, Progress};

/// The reads to screen: FASTA or FASTQ, plain or compressed. `-` is standard input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reads {
    /// Reads with no mates. If their names show that they are interleaved pairs, a job that writes reads fails, unless
    /// [`ScreenOptions::ignore_mate_names`] is set.
    Single(PathBuf),
    /// Two files with the mates in the same order.
    Paired(PathBuf, PathBuf),
    /// One file in which each read is followed by its mate.
    Interleaved(PathBuf),
}

impl Default for Reads {
    fn default() -> Self {
        Self::Single("-".into())
    }
}

impl Reads {
    fn paths(&self) -> Vec<&Path> {
        match self {
            Self::Single(reads) | Self::Interleaved(reads) => vec![reads],
            Self::Paired(reads, mates) => vec![reads, mates],
        }
    }
}

/// What to screen, and what to write. See [`Screen`].
///
/// An output is compressed if its extension is `.gz`, `.bgz`, `.zst`, `.xz` or `.bz2`. `-` is standard output.
/// An extension that names another format than the output has, such as `.bam`, or `.fastq` for FASTA, is an error.
#[derive(Clone, Default)]
pub struct ScreenOptions {
    /// The input.
    pub reads: Reads,
    /// Where the kept reads go, if anywhere.
    pub output: Option<PathBuf>,
    /// Where the second read of each kept pair goes. Without it, pairs are interleaved in `output`.
    pub mates_output: Option<PathBuf>,
    /// Where a table with a line for each read goes.
    pub hits: Option<PathBuf>,
    /// Where the [`ScreenSummary`] goes, as JSON.
    pub summary: Option<PathBuf>,
    /// Keeps what does not match, rather than what does.
    pub deplete: bool,
    /// The hits that make a read match. With neither threshold, [`MatchRule::for_params`] decides.
    pub min_hits: Option<u64>,
    /// The share of a read's k-mers that must be hits, from 0 to 1.
    pub min_fraction: Option<f64>,
    /// Takes `reads` as paired or single whatever their names say: mates are paired by their indexes alone.
    pub ignore_mate_names: bool,
    /// Stops a read's lookups once its verdict is certain, unless `hits` or `summary` is written. This is faster and
    /// keeps the same reads, but leaves the returned [`Totals::kmers`] and [`Totals::kmer_hits`] inexact.
    pub stop_early: bool,
    /// What looks up the k-mers.
    pub device: Device,
    /// Told how far the job has read.
    pub progress: Option<Progress>,
}

enum FilterSource {
    File(PathBuf),
    Memory(Arc<KmerFilter>),
}

/// The job behind `rankwire bloom screen`.
///
/// Make one in each process, with the same filter and options, and give a clone to each of its ranks. Only the process
/// with rank 0 opens the reads and the outputs, which do not depend on the ranks or processes.
///
/// A pair matches if either of its reads does, and is kept or dropped whole.
#[derive(Clone)]
pub struct Screen(Arc<(FilterSource, ScreenOptions, ProcessState<DeviceCounter, Writer>)>);

/// A process's filter.
struct LoadedFilter {
    filter: DeviceFilter,
    params: Params,
    shape: Shape,
    /// That of its file. It is always there if the job spans processes.
    checksum: Option<[u8; 4]>,
}

/// The files that rank 0 has checked and opened.
struct Files {
    inputs: Vec<Input>,
    /// The reads, the mates and the table.
    outputs: [Option<Output>; 3],
}

impl Screen {
    /// A job that screens with a filter file, which every process must be able to read.
    pub fn new(filter: impl Into<PathBuf>, options: ScreenOptions) -> Self {
        Self(Arc::new((FilterSource::File(filter.into()), options, ProcessState::default())))
    }

    /// A job that screens with a filter in memory.
    pub fn with_filter(filter: Arc<KmerFilter>, options: ScreenOptions) -> Self {
        Self(Arc::new((FilterSource::Memory(filter), options, ProcessState::default())))
    }

    /// Runs the job on all of a world's ranks. The result is `None` in every process but rank 0's.
    pub fn run_on(self, world: World) -> Result<Option<ScreenSummary>, Error> {
        run_to_end(world, move |comm| {
            let job = self.clone();
            async move { job.run(&comm).await }
        })
    }

    /// Does one rank's part. This is a collective: every rank must call it, and if it fails on one it fails on all.
    /// The result is `None` on every rank but 0.
    ///
    /// It blocks the rank's own thread while it computes, reads and writes.
    pub async fn run(&self, comm: &Comm) -> Result<Option<ScreenSummary>, Error> {
        let start = Instant::now();
        let (source, options, process_state) = &*self.0;
        let group = WorkerGroup::form(comm, &process_state.leader).await?;
        let opened = group.is_root().then(|| options.open(source, group.count_local_ranks()));
        let (files, summary_file) = group.agree(opened.transpose()).await?.unzip();
        let inputs = files.as_ref().map_or(&[][..], |files| &files.inputs);
        let loading = group.is_leader().then(|| source.load(options.device, &group, inputs));
        let loaded = group.agree(OptionFuture::from(loading).await.transpose()).await?;
        if group.spans_processes() {
            check_same_filter(&group, loaded.as_ref().and_then(|loaded| loaded.checksum), source).await?;
        }

        let shape = loaded.as_ref().map(|loaded| loaded.shape.clone());
        let job = loaded.map(|LoadedFilter { filter, params, .. }| {
            let engine = filter.into_counter(options.rule(&params));
            let pipeline = files.map(|files| options.pipeline(files, params, engine.device(), &group)).transpose()?;
            Ok(SharedJob { engine, pipeline })
        });
        let job = process_state.work(&group, job.transpose()).await?;
        let device = job.as_ref().map_or(Device::Cpu, |job| job.engine.device());
        let pipeline = job.and_then(|job| job.pipeline);

        let summary = pipeline.zip(shape).map(|(pipeline, shape)| {
            let (totals, outputs) = pipeline.sink.finish();
            let summary = ScreenSummary {
                totals,
                parameters: options.parameters(shape),
                ranks: group.size(),
                device,
                simd: source.simd_level().to_string(),
                seconds: start.elapsed().as_secs_f64(),
            };
            let mut summary_file = summary_file.flatten();
            summary_file.as_mut().map_or(Ok(()), |file| summary.write(file))?;
            Output::commit_all(outputs.into_iter().flatten().chain(summary_file)).map(|()| summary)
        });
        group.agree(summary.transpose()).await
    }
}

impl fmt::Debug for Screen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Screen").field("reads", &self.0.1.reads).finish_non_exhaustive()
    }
}

/// On different machines one path may lead to different files, and the result would then depend on who gets a batch.
async fn check_same_filter(group: &WorkerGroup, checksum: Option<[u8; 4]>, source: &FilterSource) -> Result<(), Error> {
    let ours = checksum.map(u32::from_le_bytes);
    let roots = group.share(ours.unwrap_or(0)).await?;
    let outcome = match ours {
        Some(ours) if ours != roots => {
            Err(Error::Options(format!("{} is not the same as rank 0's; copy it from there", source.name())))
        }
        _ => Ok(()),
    };
    group.agree(outcome).await
}

impl FilterSource {
    fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            Self::Memory(_) => None,
        }
    }

    fn name(&self) -> String {
        self.path().map_or("the filter".to_owned(), |path| format!("the filter {}", path.display()))
    }

    fn simd_level(&self) -> SimdLevel {
        match self {
            Self::File(_) => SimdLevel::detect(),
            Self::Memory(filter) => filter.simd_level(),
        }
    }

    /// Puts the filter on the device of a leader's process, and refuses a useless one.
    async fn load(&self, device: Device, group: &WorkerGroup, inputs: &[Input]) -> Result<LoadedFilter, Error> {
        let start_device = |params| DeviceStartup::begin(device, group, Operation::Screen, inputs, params);
        let (filter, checksum) = match self {
            Self::File(path) => {
                let file = filters::open(path)?;
                let (filter, checksum) = start_device(*file.params())?.load_filter(file).await?;
                (filter, Some(checksum))
            }
            Self::Memory(filter) => {
                let startup = start_device(*filter.params())?;
                let checksum = group.spans_processes().then(|| {
                    let envelope = FileEnvelope::new(filter.params(), filter.block_count());
                    envelope.add_chunk(0, bytemuck::cast_slice(filter.words()));
                    envelope.compute_trailer()
                });
                (startup.copy_filter(Arc::clone(filter)).await?, checksum)
            }
        };
        let statistics = filter.compute_statistics().await?;
        statistics.check_useful(&self.name())?;
        Ok(LoadedFilter { filter, params: statistics.params, shape: statistics.shape(), checksum })
    }
}

impl ScreenOptions {
    fn pairing(&self) -> Pairing {
        match self.reads {
            Reads::Single(_) => Pairing::Single,
            _ if self.ignore_mate_names => Pairing::Unchecked,
            _ => Pairing::Named,
        }
    }

    fn check(&self) -> Result<(), Error> {
        let problem = match (self.min_hits, self.min_fraction) {
            (Some(0), _) => "the least number of hits is 0, but must be 1 or more".to_owned(),
            (_, Some(fraction)) if !(0.0..=1.0).contains(&fraction) => {
                format!("the least share of hits is {fraction}, but must be from 0 to 1")
            }
            _ if self.mates_output.is_some() && self.pairing() == Pairing::Single => {
                "an output for mates needs paired reads: a second file, or interleaved ones".to_owned()
            }
            _ => return Ok(()),
        };
        Err(Error::Options(problem))
    }

    /// The files, and apart from them the summary's.
    fn open(&self, filter: &FilterSource, thread_count: usize) -> Result<(Files, Option<Output>), Error> {
        self.check()?;
        let paths = [&self.output, &self.mates_output, &self.hits, &self.summary].map(Option::as_deref);
        check_distinct(self.reads.paths().into_iter().chain(filter.path()), paths.into_iter().flatten())?;
        if let Reads::Paired(reads, mates) = &self.reads
            && is_same_input(reads, mates)
        {
            let (reads, mates) = (reads.display(), mates.display());
            return Err(Error::Options(format!("the reads {reads} and their mates {mates} are the same file")));
        }
        // Which of the two formats the reads have is checked with their first batch.
        let read_formats = &[Content::Fastq, Content::Fasta][..];
        for (path, candidates) in
            paths.into_iter().zip([read_formats, read_formats, &[Content::Table], &[Content::Json]])
        {
            path.map_or(Ok(()), |path| check_output_name(path, candidates))?;
        }
        let inputs = self.reads.paths().into_iter().map(Input::new).collect::<Result<_, _>>()?;
        let create = |index: usize| paths[index].map(|path| Output::create(path, thread_count)).transpose();
        Ok((Files { inputs, outputs: [create(0)?, create(1)?, create(2)?] }, create(3)?))
    }

    fn rule(&self, params: &Params) -> MatchRule {
        match (self.min_hits, self.min_fraction) {
            (None, None) => MatchRule::for_params(params),
            (hits, fraction) => MatchRule::at_least(hits.unwrap_or(1), fraction.unwrap_or(0.0)),
        }
    }

    fn pipeline(
        &self,
        files: Files,
        params: Params,
        device: Device,
        group: &WorkerGroup,
    ) -> Result<Pipeline<Writer>, Error> {
        let stop_early = self.stop_early && self.hits.is_none() && self.summary.is_none();
        let classifier = ReadClassifier {
            rule: self.rule(&params),
            deplete: self.deplete,
            stop_early,
            mates: self.pairing().mates(),
        };
        let meter = Meter::new(&files.inputs, 1, self.progress.clone());
        // Each batch is compressed on its own, so the bytes would otherwise depend on the device.
        let is_compressed = files.outputs.iter().flatten().any(|output| output.codec() != Codec::Plain);
        let size = if is_compressed { BatchLayout::DEFAULT_SIZE } else { device.batch_size() };
        let layout = BatchLayout { params, pairing: self.pairing(), size };
        let input_check = InputCheck::new(self, files.inputs[0].name());
        let source = Source::new(&files.inputs, layout, group.count_local_ranks(), meter)
            .with_first_batch_check(move |batch| input_check.check_first_batch(batch));
        Ok(Pipeline::new(source, Writer::new(classifier, files.outputs)?, group.size()))
    }

    fn parameters(&self, filter: Shape) -> ScreenParameters {
        let Self { deplete, min_hits, min_fraction, .. } = *self;
        let paired = self.pairing() != Pairing::Single;
        ScreenParameters { filter, deplete, paired, min_hits, min_fraction }
    }
}
