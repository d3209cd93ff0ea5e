//! The 16-bit kernels against every SIMD level of this CPU.

use bytemuck::{cast, cast_slice};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_numeric::{Float16, Op, SimdLevel, bf16, f16};

use crate::actor::assert_says;
use crate::{Case, block_on, cases, device, size, task};

pub fn all() -> Vec<Case> {
    cases![Everywhere:
        conversions::<f16>, conversions::<bf16>,
        arithmetic::<f16>, arithmetic::<bf16>,
        sums::<f16>, sums::<bf16>,
        unequal_lengths_are_refused,
    ]
    .into()
}

/// Around a thread's group, a block's tile of 4,096, and a sum's tile of 32,768.
const LENGTHS: [usize; 12] = [0, 1, 7, 8, 9, 4095, 4096, 4097, 12_345, 32_767, 32_768, 32_769];

/// Equal bits, except that any NaN equals any other.
#[track_caller]
fn assert_same<T: Copy>(what: &str, gpu: &[T], cpu: &[T], value: impl Fn(T) -> f32) {
    assert_eq!(gpu.len(), cpu.len());
    for (i, (gpu, cpu)) in gpu.iter().zip(cpu).map(|(&gpu, &cpu)| (value(gpu), value(cpu))).enumerate() {
        let same = gpu.to_bits() == cpu.to_bits() || gpu.is_nan() && cpu.is_nan();
        assert!(same, "{what}: element {i} is {gpu:e} on the GPU and {cpu:e} on the CPU");
    }
}

fn every_value<T: Float16>() -> impl Iterator<Item = T> + Clone {
    (0..=u16::MAX).map(cast)
}

fn conversions<T: Float16>() {
    let halves: Vec<T> = every_value().collect();
    // Each value, each tie between two values, and the floats next to both; then any bits at all.
    let mut floats = Vec::new();
    for pair in halves.windows(2) {
        let (low, high) = (pair[0].to::<f64>(), pair[1].to::<f64>());
        floats.extend(
            [low as f32, ((low + high) / 2.0) as f32].into_iter().flat_map(|x| [x.next_down(), x, x.next_up()]),
        );
    }
    floats.extend([65_519.996, 65_520.0, f32::from_bits(0x7f7f_7fff), f32::from_bits(0x7f7f_8000), f32::MAX]);
    let mut random = SmallRng::seed_from_u64(1);
    floats.extend((0..size(50_000, 1 << 23)).map(|_| f32::from_bits(random.random())));

    for len in LENGTHS.into_iter().chain([usize::MAX]) {
        let halves: Vec<T> = halves.iter().rev().take(len).copied().collect();
        let floats: Vec<f32> = floats.iter().rev().take(len).copied().collect();
        let inputs = (halves.clone(), floats.clone());
        let (widened, narrowed) = task(move |stream| {
            let (halves, floats) = (stream.upload(&inputs.0)?, stream.upload(&inputs.1)?);
            let (mut widened, mut narrowed) = (stream.zeros(halves.len())?, stream.zeros::<T>(floats.len())?);
            stream.widen(&halves, &mut widened)?;
            stream.narrow(&floats, &mut narrowed)?;
            Ok((stream.download(&widened)?, stream.download(&narrowed)?))
        });
        for level in SimdLevel::available() {
            let (mut wide, mut narrow) = (vec![0.0; halves.len()], vec![T::default(); floats.len()]);
            level.widen(&halves, &mut wide);
            level.narrow(&floats, &mut narrow);
            assert_same(&format!("widen on {level}"), &widened, &wide, |x| x);
            assert_same(&format!("narrow on {level}"), &narrowed, &narrow, T::to);
        }
    }
}

fn arithmetic<T: Float16>() {
    // Zeros, subnormals, ones, the largest values, infinities and NaNs of both types, each against each.
    let edges = [0u16, 1, 0x7f, 0x80, 0x3ff, 0x400, 0x3c00, 0x3f80, 0x7bff, 0x7c00, 0x7e00, 0x7f7f, 0x7f80, 0x7fc0];
    let edges: Vec<T> = cast_slice(&edges.map(|bits| [bits, bits | 0x8000])).to_vec();
    let mut pairs: Vec<(T, T)> = edges.iter().flat_map(|&a| edges.iter().map(move |&b| (a, b))).collect();
    let mut random = SmallRng::seed_from_u64(2);
    pairs.extend(every_value().cycle().take(size(1 << 16, 1 << 21)).map(|a: T| (a, cast(random.random::<u16>()))));

    for op in [Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Min, Op::Max] {
        for len in LENGTHS[..9].iter().copied().chain([usize::MAX]) {
            let (left, right): (Vec<T>, Vec<T>) = pairs.iter().take(len).copied().unzip();
            let totals: Vec<f32> = left.iter().map(|x| x.to::<f32>() * 1.000_123).collect();
            let inputs = (left.clone(), right.clone(), totals.clone());
            let (combined, assigned, accumulated) = task(move |stream| {
                let (mut left, right) = (stream.upload(&inputs.0)?, stream.upload(&inputs.1)?);
                let (mut totals, mut out) = (stream.upload(&inputs.2)?, stream.zeros(left.len())?);
                stream.combine(op, &left, &right, &mut out)?;
                stream.combine_assign(op, &mut left, &right)?;
                stream.accumulate(op, &mut totals, &right)?;
                Ok((stream.download(&out)?, stream.download(&left)?, stream.download(&totals)?))
            });
            for level in SimdLevel::available() {
                let (mut out, mut totals) = (left.clone(), totals.clone());
                level.combine(op, &left, &right, &mut out);
                level.accumulate(op, &mut totals, &right);
                assert_same(&format!("combine {op:?} on {level}"), &combined, &out, T::to);
                assert_same(&format!("combine_assign {op:?} on {level}"), &assigned, &out, T::to);
                assert_same(&format!("accumulate {op:?} on {level}"), &accumulated, &totals, |x| x);
            }
        }
    }
}

fn sum_and_dot<T: Float16>(left: &[T], right: &[T]) -> [f32; 2] {
    let (left, right) = (left.to_vec(), right.to_vec());
    task(move |stream| {
        let (left, right) = (stream.upload(&left)?, stream.upload(&right)?);
        let (sum, dot) = (stream.sum(&left)?, stream.dot(&left, &right)?);
        Ok([stream.download(&sum)?[0], stream.download(&dot)?[0]])
    })
}

fn sums<T: Float16>() {
    let mut random = SmallRng::seed_from_u64(3);
    for len in LENGTHS.into_iter().chain([size(200_003, 40_000_003)]) {
        // Sums of small integers are exact, so one element lost or added twice shows.
        let mut integers = || -> Vec<T> { (0..len).map(|_| T::nearest(random.random_range(-3..=3i8) | 1)).collect() };
        let (left, right) = (integers(), integers());
        let gpu = sum_and_dot(&left, &right);
        for level in SimdLevel::available() {
            assert_eq!(gpu, [level.sum(&left), level.dot(&left, &right)], "{len} elements on {level}");
        }

        let positive: Vec<T> = (0..len).map(|_| T::nearest(random.random::<f32>() * 100.0)).collect();
        let exact = [1, 2].map(|power| positive.iter().map(|x| x.to::<f64>().powi(power)).sum::<f64>());
        for (gpu, exact) in sum_and_dot(&positive, &positive).into_iter().zip(exact) {
            assert!((f64::from(gpu) - exact).abs() <= exact / 65_536.0, "{len} elements: {gpu} for {exact}");
        }
    }
}

fn unequal_lengths_are_refused() {
    let dot = device().run(|stream| {
        let (short, long) = (stream.zeros::<f16>(3)?, stream.zeros(4)?);
        stream.dot(&short, &long)
    });
    assert_says(block_on(dot).unwrap_err(), "3 and 4 elements");
}
