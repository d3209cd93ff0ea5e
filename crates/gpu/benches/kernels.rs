//! Times the kernels on GPU 0, with their inputs on the device already. An argument picks one group by name.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use rankwire_bloom::{Alphabet, Params};
use rankwire_gpu::{Arg, Buffer, Device, DeviceKeyFilter, DeviceKmerFilter, Grid, Result, Stream};
use rankwire_numeric::{Float16, Op, bf16, f16};

const RANDOM: &str = r#"
typedef unsigned long long u64;
extern "C" __global__ void fill(u64 *words, size_t len, u64 seed, const unsigned char *bytes, size_t choices) {
  size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= len)
    return;
  u64 x = (i + (seed << 40)) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  x ^= x >> 31;
  u64 word = 0;
  for (int byte = 0; byte < 64; byte += 8)
    word |= u64(bytes[(x >> byte & 255) * choices >> 8]) << byte;
  words[i] = word;
}"#;

/// `len` elements whose bytes are drawn from `bytes`. They must make whole 64-bit words.
fn random<T: bytemuck::Pod>(stream: &mut Stream, len: usize, seed: u64, bytes: &[u8]) -> Result<Buffer<T>> {
    let (buffer, words) = (stream.zeros(len)?, len * size_of::<T>() / 8);
    let (kernel, table, choices) = (stream.kernel(RANDOM, "fill")?, stream.upload(bytes)?, bytes.len());
    let args = [Arg::buffer(&buffer), Arg::value(&words), Arg::value(&seed), Arg::buffer(&table), Arg::value(&choices)];
    // SAFETY: the arguments match, and the kernel writes `words` words and reads `choices` bytes.
    unsafe { stream.launch(&kernel, Grid::covering(words, 256), &args) }?;
    Ok(buffer)
}

/// Seconds a call: the median of five rounds of `calls` calls, each timed on the host until the GPU has finished.
fn time<T>(stream: &mut Stream, calls: u32, mut call: impl FnMut(&mut Stream) -> Result<T>) -> Result<f64> {
    let mut rounds = [0.0; 5];
    call(stream)?;
    for round in &mut rounds {
        stream.wait()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call(stream).map(drop))?;
        stream.wait()?;
        *round = start.elapsed().as_secs_f64() / f64::from(calls);
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[2])
}

async fn kmers(device: Device) -> Result<()> {
    println!("\nG k-mers a second                         insert  query present  query absent");
    let usual = Params::new(Alphabet::Dna, 31, 28, 16, 4)?;
    let sizes = [(100_000_000, 256), (1_600_000_000, 4096), (4_000_000, 16)];
    let mut cases: Vec<_> = [usual, Params::default()].into_iter().flat_map(|p| sizes.map(|size| (p, size))).collect();
    cases.push((Params::new(Alphabet::Dna, 31, 28, 16, 16)?, sizes[0]));
    cases.push((Params::with_defaults(Alphabet::Protein, None, None, None, None)?, sizes[0]));
    for (params, (len, mebibytes)) in cases {
        let filter = DeviceKmerFilter::new(device, params, mebibytes << 15).await?;
        let letters: Vec<u8> = (b'A'..=b'Y').filter(|&c| c != b'U' && params.alphabet().code(c).is_some()).collect();
        let calls = (1_000_000_000 / len as u32).clamp(1, 50);
        let seconds = device.run(move |stream| {
            let (text, other) = (random(stream, len, 1, &letters)?, random(stream, len, 2, &letters)?);
            Ok([
                time(stream, calls, |stream| filter.insert_text(stream, &text))?,
                time(stream, calls, |stream| filter.query_text(stream, &text))?,
                time(stream, calls, |stream| filter.query_text(stream, &other))?,
            ])
        });
        let [insert, present, absent] = seconds.await?.map(|seconds| params.positions(len) as f64 / seconds / 1e9);
        let shape = format!("{} {}/{}/{}/{}", params.alphabet(), params.k(), params.s(), params.m(), params.hashes());
        println!("{shape:18} {:4} M in {mebibytes:4} MiB {insert:10.1} {present:14.1} {absent:13.1}", len / 1_000_000);
    }
    Ok(())
}

async fn keys(device: Device) -> Result<()> {
    const LEN: usize = 100_000_000;
    println!();
    for mebibytes in [16, 256] {
        let filter = DeviceKeyFilter::new(device, mebibytes << 15).await?;
        let seconds = device.run(move |stream| {
            let keys = random::<u64>(stream, LEN, 1, &Vec::from_iter(0..=u8::MAX))?;
            let insert = time(stream, 3, |stream| filter.insert_keys(stream, &keys))?;
            Ok([insert, time(stream, 3, |stream| filter.query_keys(stream, &keys))?])
        });
        let [insert, query] = seconds.await?.map(|seconds| LEN as f64 / seconds / 1e9);
        println!("64-bit keys in {mebibytes} MiB: {insert:.1} G inserts and {query:.1} G queries a second");
    }
    Ok(())
}

fn floats<T: Float16>(stream: &mut Stream, name: &str) -> Result<()> {
    const LEN: usize = 1 << 28;
    // As the top byte of any of the three types, each of these gives a normal number.
    let bytes: Vec<u8> = (0x38..0x48).flat_map(|byte| [byte, byte | 0x80]).collect();
    let (left, right) = (random::<T>(stream, LEN, 1, &bytes)?, random::<T>(stream, LEN, 2, &bytes)?);
    let (mut out, mut wide) = (stream.zeros(LEN)?, random::<f32>(stream, LEN, 3, &bytes)?);
    let rate = |bytes_each: usize, seconds: f64| (bytes_each * LEN) as f64 / seconds / 1e9;
    let copy = rate(4, time(stream, 50, |stream| stream.copy(&left, &mut out))?);
    println!("\n{name}, 2^28 elements: a copy reads and writes {copy:.0} GB/s");
    let report = |what: &str, rate: f64| println!("{what:12} {rate:5.0} GB/s {:4.0}%", 100.0 * rate / copy);
    report("narrow", rate(6, time(stream, 50, |stream| stream.narrow(&wide, &mut out))?));
    report("widen", rate(6, time(stream, 50, |stream| stream.widen(&left, &mut wide))?));
    for op in [Op::Add, Op::Mul, Op::Div, Op::Max] {
        report(&format!("{op:?}"), rate(6, time(stream, 50, |stream| stream.combine(op, &left, &right, &mut out))?));
    }
    report("accumulate", rate(10, time(stream, 50, |stream| stream.accumulate(Op::Add, &mut wide, &right))?));
    report("sum", rate(2, time(stream, 50, |stream| stream.sum(&left))?));
    report("dot", rate(4, time(stream, 50, |stream| stream.dot(&left, &right))?));
    Ok(())
}

/// GB/s to the device and back, for one task.
fn time_transfers(stream: &mut Stream, host: &mut [u8]) -> Result<[f64; 2]> {
    host.fill(1);
    let (mut buffer, calls) = (stream.zeros(host.len())?, ((64 << 20) / host.len()).clamp(1, 50) as u32);
    let up = time(stream, calls, |stream| stream.write(host, &mut buffer))?;
    let down = time(stream, calls, |stream| stream.read(&buffer, host))?;
    Ok([up, down].map(|seconds| host.len() as f64 / seconds / 1e9))
}

async fn transfers(device: Device) -> Result<()> {
    println!("\nGB/s for bytes  pageable up      down  pinned up      down");
    for len in [100_000, 3_000_000, 23_000_000, 256 << 20] {
        let rates = device.run(move |stream| {
            let mut pinned = stream.allocate_pinned(len)?;
            Ok([time_transfers(stream, &mut vec![0; len])?, time_transfers(stream, &mut pinned)?])
        });
        let [[up, down], [pinned_up, pinned_down]] = rates.await?;
        println!("{len:14} {up:12.1} {down:9.1} {pinned_up:10.1} {pinned_down:9.1}");
    }
    let start = Instant::now();
    for _ in 0..1000 {
        device.run(|_| Ok(())).await?;
    }
    println!("an empty task: {:.1} µs", start.elapsed().as_secs_f64() * 1000.0);
    let mut after_idling = Vec::new();
    for _ in 0..101 {
        std::thread::sleep(Duration::from_millis(2));
        let start = Instant::now();
        device.run(|_| Ok(())).await?;
        after_idling.push(start.elapsed());
    }
    after_idling.sort();
    println!("an empty task after 2 ms of none: {:.1} µs", after_idling[50].as_secs_f64() * 1e6);
    Ok(())
}

async fn run() -> Result<()> {
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let wanted = |group: &str| only.as_deref().is_none_or(|only| only == group);
    let start = Instant::now();
    let device = Device::open(0).await?;
    println!("{}, started in {:.2} s", device.gpu(), start.elapsed().as_secs_f64());
    if wanted("kmers") {
        kmers(device).await?;
    }
    if wanted("keys") {
        keys(device).await?;
    }
    if wanted("floats") {
        device.run(|stream| floats::<f16>(stream, "f16").and_then(|()| floats::<bf16>(stream, "bf16"))).await?;
    }
    if wanted("transfers") {
        transfers(device).await?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    run().await.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
