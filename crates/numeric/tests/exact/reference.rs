//! An exact reference that shares nothing with the crate: a table of every value, searched for the nearest.

use std::sync::LazyLock;

use bytemuck::cast;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_numeric::{Float16, Op, bf16, f16};

pub const OPS: [Op; 6] = [Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Min, Op::Max];

pub trait Reference: Float16 {
    /// The value of each non-negative bit pattern. Infinity's place, the last, holds the next power of two, because
    /// overflow rounds as if the exponent had no limit.
    fn ladder() -> &'static [f64];

    fn with_bits(bits: u16) -> Self {
        cast(bits)
    }

    fn all() -> Vec<Self> {
        (0..=u16::MAX).map(Self::with_bits).collect()
    }

    fn exact(self) -> f64 {
        let bits: u16 = cast(self);
        let (step, infinity) = (usize::from(bits & 0x7fff), Self::ladder().len() - 1);
        let size = match step.cmp(&infinity) {
            std::cmp::Ordering::Less => Self::ladder()[step],
            std::cmp::Ordering::Equal => f64::INFINITY,
            std::cmp::Ordering::Greater => f64::NAN,
        };
        if bits & 0x8000 == 0 { size } else { -size }
    }

    /// The points halfway between neighbours. Midpoint `i` lies between the bit patterns `i` and `i + 1`.
    fn midpoints() -> impl Iterator<Item = f64> {
        Self::ladder().windows(2).map(|pair| (pair[0] + pair[1]) / 2.0)
    }

    fn rounded(value: f64) -> Self {
        if value.is_nan() {
            return Self::with_bits(0x7fff);
        }
        let (ladder, size) = (Self::ladder(), value.abs());
        let below = ladder.partition_point(|&step| step <= size) - 1;
        let up = ladder.get(below + 1).is_some_and(|above| {
            let midpoint = (ladder[below] + above) / 2.0;
            size > midpoint || (size == midpoint && below % 2 == 1)
        });
        Self::with_bits((below + usize::from(up)) as u16 | u16::from(value.is_sign_negative()) << 15)
    }

    /// Equal bits, or both NaN.
    fn same(self, other: Self) -> bool {
        same(self.exact(), other.exact())
    }
}

fn ladder(fraction_bits: i32) -> Vec<f64> {
    let top_exponent = (1 << (15 - fraction_bits)) - 1;
    let bias = top_exponent / 2;
    let value = |bits: i32| {
        let (exponent, fraction) = (bits >> fraction_bits, bits % (1 << fraction_bits));
        let significand = if exponent == 0 { fraction } else { fraction + (1 << fraction_bits) };
        f64::from(significand) * power_of_two(exponent.max(1) - bias - fraction_bits)
    };
    (0..=top_exponent << fraction_bits).map(value).collect()
}

pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

impl Reference for f16 {
    fn ladder() -> &'static [f64] {
        static LADDER: LazyLock<Vec<f64>> = LazyLock::new(|| ladder(10));
        &LADDER
    }
}

impl Reference for bf16 {
    fn ladder() -> &'static [f64] {
        static LADDER: LazyLock<Vec<f64>> = LazyLock::new(|| ladder(7));
        &LADDER
    }
}

/// Equal bits, or both NaN.
pub fn same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

/// The operation in `f64`, which has over twice the precision of `f32` and a far wider range. So rounding its result
/// again gives what rounding the exact result would.
pub fn in_f64(op: Op, a: f64, b: f64) -> f64 {
    match op {
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::Min | Op::Max if a.is_nan() || b.is_nan() => f64::NAN,
        Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Op::Max => std::cmp::max_by(a, b, f64::total_cmp),
    }
}

pub fn rng() -> SmallRng {
    SmallRng::seed_from_u64(16)
}

/// Every value against a near one, a random one and its own negative, then every pair of special values.
pub fn operand_pairs<T: Reference>() -> (Vec<T>, Vec<T>) {
    let mut rng = rng();
    let mut pairs = Vec::new();
    for bits in 0..=u16::MAX {
        pairs.extend([bits ^ (rng.random::<u16>() & 0x9fff), rng.random(), bits ^ 0x8000].map(|other| (bits, other)));
    }
    let (infinity, one) = (T::ladder().len() as u16 - 1, cast(T::rounded(1.0)));
    let special = [0, 1, 3, one - 1, one, one + 1, infinity - 1, infinity, infinity + 1, 0x7fff];
    let special = special.iter().flat_map(|&bits| [bits, bits | 0x8000]);
    pairs.extend(special.clone().flat_map(|a| special.clone().map(move |b| (a, b))));
    // Leaves no special pair to the scalar tail of a kernel.
    pairs.resize(pairs.len().next_multiple_of(64), (0, 0));
    pairs.into_iter().map(|(a, b)| (T::with_bits(a), T::with_bits(b))).unzip()
}
