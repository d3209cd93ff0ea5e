//! The jobs as a library. Ranks with separate jobs behave as separate processes do, so threads stand in for those.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_bloom::{KeyFilter, KmerFilter, Params};
use rankwire_core::Comm;
use rankwire_runtime::World;
use rankwire_workloads::{
    Build, BuildOptions, Error, Reads, Screen, ScreenOptions, Size, insert_file, query_file, union_across_ranks,
};
use tempfile::TempDir;

/// The process of each rank.
const LAYOUTS: [&[usize]; 4] = [&[0, 1], &[0, 1, 2, 3, 4], &[0, 0, 1, 1, 2, 2], &[0, 1, 0, 2, 1]];

const GENOME: usize = 2_500_000;

fn dna(seed: u64, len: usize) -> String {
    let mut random = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| ['A', 'C', 'G', 'T'][random.random_range(..4usize)]).collect()
}

/// `ref.fa`, and `reads.fa` in which every other read is from it. The last of those is longer than a batch.
fn inputs() -> (TempDir, PathBuf, PathBuf) {
    let (dir, genome) = (TempDir::new().unwrap(), dna(0, GENOME));
    let pair = |n: usize| format!(">host{n}\n{}\n>other{n}\n{}\n", &genome[n * 300..][..200], dna(1 + n as u64, 200));
    let (reference, reads) = (dir.path().join("ref.fa"), dir.path().join("reads.fa"));
    fs::write(&reference, format!(">chr\n{genome}\n")).unwrap();
    fs::write(&reads, (0..5000).map(pair).collect::<String>() + ">long\n" + &genome[..1_200_000]).unwrap();
    (dir, reference, reads)
}

fn build_options(reference: &Path) -> BuildOptions {
    BuildOptions { references: vec![reference.to_owned()], ..Default::default() }
}

fn build_alone(reference: &Path) -> KmerFilter {
    Build::new(build_options(reference)).run_on(World::threads(1)).unwrap().unwrap().filter
}

/// Every rank's result, with a job from `job` for each process.
fn run_in<J, T, F>(layout: &'static [usize], job: impl Fn(usize) -> J, run: fn(J, Comm) -> F) -> Vec<Result<T, Error>>
where
    J: Clone + Send + Sync + 'static,
    T: Send + 'static,
    F: Future<Output = Result<T, Error>> + Send + 'static,
{
    let jobs: Vec<_> = (0..layout.len()).map(job).collect();
    let body = move |comm: Comm| {
        let part = run(jobs[layout[comm.rank()]].clone(), comm);
        async move { Ok(part.await) }
    };
    World::threads(layout.len()).run(body).unwrap()
}

#[test]
fn processes_share_out_a_reference_and_build_what_one_rank_does() {
    let (_dir, reference, _) = inputs();
    let expected = build_alone(&reference);
    for layout in LAYOUTS {
        // Only rank 0's process can see the file.
        let job = |process| Build::new(build_options(if process == 0 { &reference } else { Path::new("elsewhere") }));
        let mut results = run_in(layout, job, |job, comm| async move { job.run(&comm).await }).into_iter();
        let built = results.next().unwrap().unwrap().unwrap();
        assert!(built.filter == expected && built.kmers == GENOME as u64 - 30, "{layout:?}");
        assert!(results.all(|result| matches!(result, Ok(None))));
    }
}

#[test]
fn processes_share_out_reads_and_write_what_one_rank_does() {
    let (dir, reference, reads) = inputs();
    let filter = Arc::new(build_alone(&reference));
    let (output, hits) = (dir.path().join("out.fa"), dir.path().join("hits.tsv"));
    let (reads, files) = (Reads::Single(reads), [output.clone(), hits.clone()]);
    let options = ScreenOptions { reads, output: Some(output), hits: Some(hits), ..Default::default() };
    let job = |_| Screen::with_filter(Arc::clone(&filter), options.clone());
    let expected = job(0).run_on(World::threads(1)).unwrap().unwrap().totals;
    let written = files.each_ref().map(|file| fs::read(file).unwrap());
    assert_eq!((expected.records_in, expected.records_out), (10_001, 5001));
    for layout in LAYOUTS {
        files.iter().for_each(|file| fs::remove_file(file).unwrap());
        let results = run_in(layout, job, |job, comm| async move { job.run(&comm).await });
        assert_eq!(results[0].as_ref().unwrap().as_ref().unwrap().totals, expected);
        assert!(files.each_ref().map(|file| fs::read(file).unwrap()) == written, "{layout:?}");
    }
}

#[test]
fn bad_input_fails_every_rank_with_its_cause() {
    let (dir, _, reads) = inputs();
    fs::write(&reads, fs::read_to_string(&reads).unwrap() + "\n>bad\nAC\0GT\n").unwrap();
    let output = dir.path().join("filter");
    let options = BuildOptions { size: Size::Bytes(8 << 20), output: Some(output.clone()), ..build_options(&reads) };
    for layout in LAYOUTS {
        for result in run_in(layout, |_| Build::new(options.clone()), |job, comm| async move { job.run(&comm).await }) {
            assert!(result.unwrap_err().to_string().contains("reads.fa, record 10002 (`bad`)"));
        }
    }
    let error = Build::new(options).run_on(World::threads(5)).unwrap_err();
    assert!(matches!(error, Error::Malformed { record: 10_002, .. }), "{error}");
    assert!(!output.exists());
}

#[test]
fn a_process_with_another_filter_is_refused() {
    let (_dir, _, reads) = inputs();
    let job = |process: usize| {
        let mut filter = KmerFilter::new(Params::default(), 100).unwrap();
        filter.insert(dna(process as u64, 100).as_bytes());
        Screen::with_filter(filter.into(), ScreenOptions { reads: Reads::Single(reads.clone()), ..Default::default() })
    };
    let results = run_in(&[0, 1], job, |job, comm| async move { job.run(&comm).await });
    let message = results[0].as_ref().unwrap_err().to_string();
    assert!(message.starts_with("rank 1 failed: the filter is not the same"), "{message}");
}

#[test]
fn a_panic_on_one_rank_ends_the_job() {
    let (dir, reference, _) = inputs();
    let progress = Arc::new(|read, _| assert!(read < GENOME as u64 / 2, "on purpose"));
    let (size, output) = (Size::Bytes(8 << 20), dir.path().join("filter"));
    let options =
        BuildOptions { size, output: Some(output.clone()), progress: Some(progress), ..build_options(&reference) };
    let message = Build::new(options).run_on(World::threads(4)).unwrap_err().to_string();
    assert!(message.contains("on purpose") && !output.exists(), "{message}");
}

#[test]
fn progress_ends_at_the_total() {
    let (_dir, reference, _) = inputs();
    let last = Arc::new(Mutex::new((0, None)));
    let seen = Arc::clone(&last);
    let progress = Arc::new(move |read, total| *seen.lock().unwrap() = (read, total));
    Build::new(BuildOptions { progress: Some(progress), ..build_options(&reference) })
        .run_on(World::threads(2))
        .unwrap();
    let twice = 2 * reference.metadata().unwrap().len();
    assert_eq!(*last.lock().unwrap(), (twice, Some(twice)));
}

#[test]
fn a_file_is_inserted_and_queried_without_ranks() {
    let (_dir, reference, reads) = inputs();
    let expected = build_alone(&reference);
    let mut filter = KmerFilter::new(Params::default(), expected.block_count()).unwrap();
    assert_eq!(insert_file(&mut filter, &reference).unwrap(), GENOME as u64 - 30);
    assert!(filter == expected);

    let mut records = Vec::new();
    query_file(&filter, &reads, |record| records.push(record.clone())).unwrap();
    assert_eq!((records.len(), &records[10_000].name[..], records[10_000].bases), (10_001, &b"long"[..], 1_200_000));
    for record in records {
        assert_eq!(record.hits.kmers, record.bases - 30);
        assert_eq!(record.hits.hits == record.hits.kmers, !record.name.starts_with(b"other"));
    }
}

#[test]
fn key_filters_are_united_if_they_are_equally_large() {
    let unite = |extra_blocks: u32| {
        World::threads(5).run(move |comm| async move {
            // More than one chunk.
            let mut filter = KeyFilter::new(70_000 + extra_blocks * comm.rank() as u32).unwrap();
            filter.insert_batch(&(0..9000i64).skip(comm.rank()).step_by(5).collect::<Vec<_>>());
            union_across_ranks(&comm, &mut filter).await.map(|()| filter)
        })
    };
    let mut expected = KeyFilter::new(70_000).unwrap();
    expected.insert_batch(&(0..9000i64).collect::<Vec<_>>());
    assert!(unite(0).unwrap().iter().all(|filter| filter.words() == expected.words()));
    assert!(unite(1).unwrap_err().to_string().contains("from 70000 to 70004 blocks"));
}
