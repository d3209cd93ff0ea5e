//! The k-mer kernels against the scalar reference, and against every SIMD level of this CPU.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures::future::try_join_all;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rankwire_bloom::{Block, FilterFile, Hits, KmerFilter, Params, SimdLevel, reference};
use rankwire_gpu::DeviceKmerFilter;

use crate::actor::assert_says;
use crate::{Case, Runs, block_on, cases, device, size, task};

/// The k-mer positions that a warp takes. A thread block takes four times as many.
const TILE: usize = 992;

pub fn all() -> Vec<Case> {
    let mut all = Vec::from(cases![Everywhere:
        lengths_around_a_tile,
        every_byte_is_read_as_on_the_cpu,
        concurrent_inserts_lose_nothing,
        merging_is_inserting_both,
        a_file_streams_to_the_device_and_back,
        reused_batch_buffers_keep_no_earlier_records,
    ]);
    all.extend(parameter_sets().map(|params| Case {
        name: format!("kmer::{}", name(&params)),
        runs: Runs::Everywhere,
        body: Box::new(move || equals_the_cpu(params)),
    }));
    all
}

/// Every alphabet with every hash count, and n-mers of less than, exactly and more than 32 bits.
pub fn parameter_sets() -> impl Iterator<Item = Params> {
    let printable: String = ('!'..='~').filter(|&letter| letter != ',').collect();
    let alphabets = [
        ("dna", [(31, 28, 16), (32, 32, 19), (15, 9, 7), (32, 16, 1)]),
        ("dna", [(31, 28, 21), (21, 18, 21), (1, 1, 1), (27, 17, 17)]),
        ("dna-forward", [(31, 28, 16), (32, 1, 32), (20, 16, 15), (9, 8, 4)]),
        ("protein", [(12, 9, 8), (12, 12, 6), (7, 6, 7), (5, 3, 2)]),
        ("triplet", [(10, 7, 6), (10, 10, 5), (6, 5, 3), (3, 2, 1)]),
    ];
    let custom = [("AG,CT", 32, 30, 20), ("ACGTM", 21, 11, 10), ("0123456789abcdef", 16, 8, 8), (&printable, 9, 5, 4)];
    let named = alphabets.into_iter().flat_map(|(name, shapes)| shapes.map(|(k, s, m)| (name.to_owned(), k, s, m)));
    let sets = named.chain(custom.map(|(letters, k, s, m)| (format!("custom:{letters}"), k, s, m)));
    sets.zip([4, 8, 12, 16].into_iter().cycle())
        .map(|((alphabet, k, s, m), hashes)| Params::new(alphabet.parse().unwrap(), k, s, m, hashes).unwrap())
}

pub fn name(params: &Params) -> String {
    let alphabet = params.alphabet().to_string();
    let kind = alphabet.split(':').next().unwrap().replace('-', "_");
    format!("{kind}_k{}_s{}_m{}_h{}", params.k(), params.s(), params.m(), params.hashes())
}

fn letters(params: &Params, random: &mut SmallRng, len: usize) -> Vec<u8> {
    let letters: Vec<u8> = (0..=u8::MAX).filter(|&letter| params.alphabet().code(letter).is_some()).collect();
    (0..len).map(|_| *letters.choose(random).unwrap()).collect()
}

/// Random letters, with repeats that keep one minimizer across lanes and tiles, and runs of other bytes.
fn awkward_text(params: &Params, random: &mut SmallRng, len: usize) -> Vec<u8> {
    let mut text = Vec::new();
    while text.len() < len {
        let (long, short) = (random.random_range(1..1500), random.random_range(1..8));
        match random.random_range(0..8) {
            0 => text.extend(letters(params, random, short).iter().cycle().take(long)),
            1 => text.extend(std::iter::repeat_n(
                if params.alphabet().code(b'N').is_some() { b' ' } else { b'N' },
                long / 10,
            )),
            2 | 3 => text.push(random.random()),
            _ => text.extend(letters(params, random, long / 2)),
        }
    }
    text.truncate(len);
    text
}

/// Empty, short and long records that cover the text; then some that overlap and are out of order.
fn awkward_records(random: &mut SmallRng, len: usize) -> Vec<Range<usize>> {
    let (mut records, mut start) = (Vec::new(), 0);
    while start < len {
        let longest = *[1, 40, 200, 200, 5000].choose(random).unwrap();
        let end = len.min(start + random.random_range(0..longest));
        records.push(start..end);
        start = end;
    }
    records.extend([len / 2..len * 3 / 4, 1..len / 8, len..len]);
    records
}

fn new_filter(params: Params, blocks: u32) -> DeviceKmerFilter {
    block_on(DeviceKmerFilter::new(device(), params, blocks)).unwrap()
}

/// Whether each k-mer was found, and whether it was valid.
fn bitmaps(filter: &DeviceKmerFilter, text: &[u8]) -> [Vec<u32>; 2] {
    let (filter, text) = (filter.clone(), text.to_vec());
    task(move |stream| {
        let text = stream.upload(&text)?;
        let bitmaps = filter.query_text(stream, &text)?;
        Ok([stream.download(&bitmaps.found)?, stream.download(&bitmaps.valid)?])
    })
}

#[track_caller]
fn assert_bitmaps(filter: &DeviceKmerFilter, blocks: &[Block], text: &[u8]) {
    let params = filter.params();
    let pack = |bits: &mut dyn Iterator<Item = bool>| {
        let mut words = vec![0u32; (text.len() / params.alphabet().width()).div_ceil(32)];
        bits.enumerate().for_each(|(i, bit)| words[i / 32] |= u32::from(bit) << (i % 32));
        words
    };
    let found = pack(&mut reference::query(params, blocks, text).iter());
    let valid = pack(&mut reference::kmers(params, text).iter().map(Option::is_some));
    assert!(bitmaps(filter, text) == [found, valid], "the bits for {} bytes differ", text.len());
}

fn equals_the_cpu(params: Params) {
    let mut random = SmallRng::seed_from_u64(params.k() as u64);
    let len = size(20_000, 400_000) * params.alphabet().width();
    let text = awkward_text(&params, &mut random, len);
    let records = awkward_records(&mut random, len);
    // Small enough for false positives, which must be the same too.
    let count = (len / 40) as u32 | 1;
    let filter = new_filter(params, count);
    let inserted = block_on(filter.insert_batch(&text, &records)).unwrap();
    let built = block_on(filter.download()).unwrap();

    let mut blocks = vec![Block::default(); count as usize];
    let expected: u64 =
        records.iter().map(|record| reference::insert(&params, &mut blocks, &text[record.clone()])).sum();
    assert!(expected > 1000 && inserted == expected, "{inserted} k-mers were inserted, not {expected}");
    assert!(built.blocks() == blocks, "the filter differs from the scalar reference's");

    let mut reads = text.clone();
    for (at, letter) in (0..len).step_by(97).zip(letters(&params, &mut random, len)) {
        reads[at] = letter;
    }
    reads[len * 3 / 4..].copy_from_slice(&awkward_text(&params, &mut random, len / 4));
    assert_bitmaps(&filter, &blocks, &reads);
    let read_records = awkward_records(&mut random, len);
    let hits = block_on(filter.query_batch(&reads, &read_records)).unwrap();
    let count_one = |record: &Range<usize>| reference::query(&params, &blocks, &reads[record.clone()]).total();
    assert!(
        hits == read_records.iter().map(count_one).collect::<Vec<Hits>>(),
        "the counts differ from the reference's"
    );

    let differs = |&level: &SimdLevel| {
        let (mut cpu, mut cpu_hits) = (KmerFilter::new(params, count).unwrap(), Vec::new());
        cpu.set_simd_level(level).unwrap();
        let cpu_inserted = cpu.insert_batch(&text, &records);
        cpu.query_batch(&reads, &read_records, &mut cpu_hits);
        cpu_inserted != inserted || cpu != built || cpu_hits != hits
    };
    let differing: Vec<SimdLevel> = SimdLevel::available().filter(differs).collect();
    assert!(differing.is_empty(), "these CPU levels differ from the GPU and the reference: {differing:?}");
}

fn lengths_around_a_tile() {
    let mut random = SmallRng::seed_from_u64(4);
    for params in [Params::default(), parameter_sets().nth(16).unwrap()] {
        let (k, width) = (params.k(), params.alphabet().width());
        let around = |edge: usize| (edge * width).saturating_sub(2)..edge * width + 3;
        for len in [0, 16, k, 64, TILE, TILE + k - 1, 1024, 4 * TILE, 4 * TILE + k - 1].into_iter().flat_map(around) {
            let (text, filter) = (letters(&params, &mut random, len), new_filter(params, 501));
            let inputs = (filter.clone(), text.clone());
            let inserted = task(move |stream| {
                let text = stream.upload(&inputs.1)?;
                let inserted = inputs.0.insert_text(stream, &text)?;
                stream.download(&inserted)
            });
            let mut blocks = [Block::default(); 501];
            assert_eq!(inserted, [reference::insert(&params, &mut blocks, &text)], "{len} bytes");
            assert!(block_on(filter.download()).unwrap().blocks() == blocks, "the filter for {len} bytes differs");
            assert_bitmaps(&filter, &blocks, &text);
        }
        assert_eq!(block_on(new_filter(params, 1).query_batch(b"", &[])).unwrap(), []);
    }
}

/// DNA's letters are recognised by arithmetic, not by the CPU's table.
fn every_byte_is_read_as_on_the_cpu() {
    let (params, mut random) = (Params::default(), SmallRng::seed_from_u64(5));
    let mut text = letters(&params, &mut random, 4 * 256 * 65);
    for (index, byte) in (0..=u8::MAX).flat_map(|byte| [byte; 4]).enumerate() {
        text[index * 65] = byte;
    }
    let mut cpu = KmerFilter::new(params, 20_000).unwrap();
    cpu.insert(&text);
    assert_bitmaps(&block_on(DeviceKmerFilter::upload(device(), cpu.clone())).unwrap(), cpu.blocks(), &text);
}

fn concurrent_inserts_lose_nothing() {
    let params = Params::default();
    let text = letters(&params, &mut SmallRng::seed_from_u64(6), size(100_000, 8_000_000));
    let mut cpu = KmerFilter::new(params, (text.len() / 12) as u32).unwrap();
    let filter = new_filter(params, cpu.block_count());
    let inserts = params.pieces(0..text.len(), text.len() / 20).map(|piece| filter.insert_batch(&text, &[piece]));
    assert_eq!(block_on(try_join_all(inserts)).unwrap().iter().sum::<u64>(), cpu.insert(&text));
    assert!(block_on(filter.download()).unwrap() == cpu);
}

fn merging_is_inserting_both() {
    let params = Params::default();
    let text = letters(&params, &mut SmallRng::seed_from_u64(7), 6000);
    let (records, mut cpu) = ([0..3000, 3000..6000], KmerFilter::new(params, 777).unwrap());
    cpu.insert_batch(&text, &records);
    let [first, second] = records.map(|record| {
        let filter = new_filter(params, 777);
        block_on(filter.insert_batch(&text, &[record])).unwrap();
        filter
    });
    block_on(first.merge(&second)).unwrap();
    assert_says(block_on(first.merge(&new_filter(params, 778))).unwrap_err(), "777 and 778 blocks");
    let protein = new_filter(parameter_sets().nth(12).unwrap(), 777);
    assert_says(block_on(first.merge(&protein)).unwrap_err(), "Protein");
    assert_says(block_on(DeviceKmerFilter::new(device(), params, 0)).unwrap_err(), "at least one block");
    assert!(block_on(first.download()).unwrap() == cpu);
}

fn a_file_streams_to_the_device_and_back() {
    let (params, random) = (Params::default(), &mut SmallRng::seed_from_u64(8));
    let mut expected = KmerFilter::new(params, size(100_003, 10_000_019) as u32).unwrap();
    expected.insert(&letters(&params, random, 2_000_000));
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("filter");
    expected.save(&path).unwrap();
    let load = || block_on(DeviceKmerFilter::load(device(), FilterFile::open(&path).unwrap()));

    let filter = load().unwrap();
    assert_eq!(block_on(filter.load_factor()).unwrap(), expected.load_factor());
    assert_eq!(block_on(filter.estimated_error_rate()).unwrap(), expected.estimated_error_rate());
    let bytes = Arc::new(Mutex::new(vec![0; expected.size_bytes()]));
    let sink = Arc::clone(&bytes);
    let copy_chunk = move |offset: usize, chunk: &[u8]| {
        sink.lock().unwrap()[offset..][..chunk.len()].copy_from_slice(chunk);
        Ok::<(), rankwire_gpu::Error>(())
    };
    block_on(filter.download_with(copy_chunk)).unwrap().unwrap();
    assert!(*bytes.lock().unwrap() == bytemuck::cast_slice::<u64, u8>(expected.words()));

    let mut damaged = std::fs::read(&path).unwrap();
    damaged[2_000_000] ^= 1;
    std::fs::write(&path, damaged).unwrap();
    assert!(load().unwrap_err().to_string().contains("its checksum is wrong"));
}

fn reused_batch_buffers_keep_no_earlier_records() {
    let (params, random) = (Params::default(), &mut SmallRng::seed_from_u64(9));
    let text = letters(&params, random, 4000);
    let mut on_host = KmerFilter::new(params, 1000).unwrap();
    on_host.insert(&text);
    let filter = block_on(DeviceKmerFilter::upload(device(), on_host.clone())).unwrap();
    let mut expected = Vec::new();
    for record_len in [1000, 1000, 40, 999, 0, 31, 1] {
        let records: Vec<_> =
            (0..random.random_range(1..60)).map(|index| 50 * index..50 * index + record_len).collect();
        on_host.query_batch(&text, &records, &mut expected);
        assert_eq!(block_on(filter.query_batch(&text, &records)).unwrap(), expected, "records of {record_len}");
    }
}
