//! Times the slice functions beside `half`, and prints the ratios.
//!
//! `cargo bench -p rankwire-numeric -- [ELEMENTS...] [LEVEL]`; by default 16,384 elements on the best level.

use std::hint::black_box;
use std::time::{Duration, Instant};

use half::slice::HalfFloatSliceExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_numeric::{Float16, Op, SimdLevel, bf16, f16};

const ROUNDS: usize = 15;
/// Elements in one timed round: long against the clock, short against a time slice.
const ROUND_ELEMENTS: usize = 1 << 21;

/// Alternates the contenders on the same output buffer, and compares their best rounds.
fn race<O: ?Sized>(name: &str, elements: usize, out: &mut O, contenders: [&dyn Fn(&mut O); 2]) {
    let calls = ROUND_ELEMENTS.div_ceil(elements);
    let mut best = [Duration::MAX; 2];
    for _ in 0..ROUNDS {
        for (best, contender) in best.iter_mut().zip(contenders) {
            let start = Instant::now();
            for _ in 0..calls {
                black_box(contender)(out);
            }
            *best = start.elapsed().min(*best);
        }
    }
    let [ours, theirs] = best.map(|time| (calls * elements) as f64 / time.as_secs_f64() / 1e9);
    println!("{name:<12} {elements:>9} {ours:>9.2} {theirs:>9.2} {:>7.2}", ours / theirs);
}

fn cases<T: Float16>(element: &str, level: SimdLevel, elements: usize)
where
    [T]: HalfFloatSliceExt,
    f32: From<T>,
{
    let mut rng = SmallRng::seed_from_u64(16);
    let mut floats = || (0..elements).map(|_| rng.random_range(-100.0..100.0)).collect::<Vec<f32>>();
    let mut wide = floats();
    let [a, b, mut out] = [(); 3].map(|()| floats().into_iter().map(T::nearest).collect::<Vec<_>>());
    let name = |case| format!("{case} {element}");

    race(
        &name("narrow"),
        elements,
        &mut out[..],
        [&|out| level.narrow(&wide, out), &|out| out.convert_from_f32_slice(&wide)],
    );
    race(&name("widen"), elements, &mut wide[..], [&|out| level.widen(&a, out), &|out| a.convert_to_f32_slice(out)]);
    race(
        &name("add"),
        elements,
        &mut out[..],
        [&|out| level.combine(Op::Add, &a, &b, out), &|out| {
            out.iter_mut().zip(a.iter().zip(&b)).for_each(|(out, (&a, &b))| *out = a + b)
        }],
    );
    race(
        &name("sum"),
        elements,
        &mut 0.0,
        [&|out| *out = level.sum(&a), &|out| *out = a.iter().map(|&a| f32::from(a)).sum()],
    );
    race(
        &name("dot"),
        elements,
        &mut 0.0,
        [&|out| *out = level.dot(&a, &b), &|out| {
            *out = a.iter().zip(&b).map(|(&a, &b)| f32::from(a) * f32::from(b)).sum()
        }],
    );
}

fn main() -> Result<(), String> {
    let (mut level, mut sizes) = (SimdLevel::detect(), Vec::new());
    for argument in std::env::args().skip(1).filter(|argument| argument != "--bench") {
        match (argument.parse(), SimdLevel::available().find(|level| level.to_string() == argument)) {
            (Ok(elements @ 1..), _) => sizes.push(elements),
            (_, Some(named)) => level = named,
            _ => return Err(format!("{argument} is neither a number of elements nor a SIMD level of this CPU")),
        }
    }
    if sizes.is_empty() {
        sizes.push(16_384);
    }
    println!("{level:<12} {:>9} {:>9} {:>9} {:>7}", "elements", "ours G/s", "half G/s", "ratio");
    for elements in sizes {
        cases::<f16>("f16", level, elements);
        cases::<bf16>("bf16", level, elements);
    }
    Ok(())
}
