//! The slice kernels, on one level.

use rand::RngExt;
use rankwire_numeric::{Op, SimdLevel};

use crate::reference::{OPS, Reference, in_f64, operand_pairs, power_of_two, rng, same};

fn check_widen<T: Reference>(level: SimdLevel, values: &[T]) {
    let mut wide = vec![7.0; values.len()];
    level.widen(values, &mut wide);
    for (value, wide) in values.iter().zip(wide) {
        assert!(same(wide.into(), value.exact()), "{value} became {wide}");
    }
}

fn check_narrow<T: Reference>(level: SimdLevel, values: &[f32]) {
    let mut narrow = vec![T::nearest(7); values.len()];
    level.narrow(values, &mut narrow);
    for (&value, narrow) in values.iter().zip(narrow) {
        assert!(narrow.same(T::rounded(value.into())), "{:#x} became {narrow}", value.to_bits());
    }
}

fn check_arithmetic<T: Reference>(level: SimdLevel, left: &[T], right: &[T]) {
    // With all the bits of an `f32` in use, as a running total has.
    let totals: Vec<f32> = left.iter().map(|value| value.to::<f32>() * 1.000_123).collect();
    for op in OPS {
        let (mut out, mut in_place, mut wide) = (vec![T::nearest(7); left.len()], left.to_vec(), totals.clone());
        level.combine(op, left, right, &mut out);
        level.combine_assign(op, &mut in_place, right);
        level.accumulate(op, &mut wide, right);
        for (i, (a, b)) in left.iter().zip(right).enumerate() {
            let expected = T::rounded(in_f64(op, a.exact(), b.exact()));
            assert!(out[i].same(expected) && in_place[i].same(expected), "{a} {op:?} {b} gave {}", out[i]);
            let expected = in_f64(op, totals[i].into(), b.exact()) as f32;
            assert!(same(wide[i].into(), expected.into()), "{} {op:?} {b} gave {}", totals[i], wide[i]);
        }
    }
}

fn random_values<T: Reference>(count: usize) -> Vec<T> {
    let mut rng = rng();
    (0..count).map(|_| T::nearest(rng.random_range(-1.0..3.0) * power_of_two(rng.random_range(-12..12)))).collect()
}

pub fn widens_every_value<T: Reference>(level: SimdLevel) {
    check_widen(level, &T::all());
}

pub fn narrows_every_value_and_boundary<T: Reference>(level: SimdLevel) {
    let points = T::midpoints().chain(T::ladder().iter().copied()).map(|x| x as f32);
    let boundaries = points.flat_map(|x| [x.next_down(), x, x.next_up()]).flat_map(|x| [x, -x]);
    // Every exponent, and the NaNs that careless rounding turns into infinities or zeros.
    let patterns = (0..=0xffff).flat_map(|high| [0, 1, 0x8000, 0xffff].map(|low| f32::from_bits(high << 16 | low)));
    check_narrow::<T>(level, &boundaries.chain(patterns).collect::<Vec<_>>());
}

pub fn a_nan_leaves_its_neighbours_alone<T: Reference>(level: SimdLevel) {
    for nan in [0x7f80_0001, 0x7fff_ffff, 0xffff_ffff] {
        for place in 0..64 {
            let mut values: [f32; 64] = std::array::from_fn(|i| i as f32 / 7.0);
            values[place] = f32::from_bits(nan);
            check_narrow::<T>(level, &values);
        }
    }
}

pub fn arithmetic_is_correctly_rounded<T: Reference>(level: SimdLevel) {
    let (left, right) = operand_pairs::<T>();
    check_arithmetic(level, &left, &right);
}

pub fn any_length_and_alignment_works<T: Reference>(level: SimdLevel) {
    let values = random_values::<T>(300);
    let wide: Vec<f32> = values.iter().map(|value| value.to::<f32>() / 3.0).collect();
    for length in 0..=130 {
        let start = length % 7;
        check_widen(level, &values[start..][..length]);
        check_narrow::<T>(level, &wide[start..][..length]);
        check_arithmetic(level, &values[start..][..length], &values[151..][..length]);
    }
}

pub fn long_outputs_may_start_anywhere<T: Reference>(level: SimdLevel) {
    let values = random_values::<T>(2000);
    for start in 0..16 {
        let mut wide = vec![7.0; start + values.len()];
        level.widen(&values, &mut wide[start..]);
        level.accumulate(Op::Add, &mut wide[start..], &values);
        let doubled = values.iter().map(|value| 2.0 * value.exact() as f32);
        assert!(wide.into_iter().eq(std::iter::repeat_n(7.0, start).chain(doubled)), "from {start}");
    }
}

pub fn sums_keep_their_bound_and_their_bits<T: Reference>(level: SimdLevel) {
    let values = random_values::<T>(200_000);
    for length in (0..=100).chain([4095, 4096, 4097, 8192 + 33, 100_000]) {
        let (left, right) = (&values[..length], &values[values.len() - length..]);
        let check = |compute: &dyn Fn(SimdLevel) -> f32, term: &dyn Fn(usize) -> f64| {
            let (exact, size) = (0..length).map(term).fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
            assert!((f64::from(compute(level)) - exact).abs() <= size * power_of_two(-16), "{length} terms");
            assert_eq!(compute(level).to_bits(), compute(SimdLevel::Portable).to_bits(), "{length} terms");
        };
        check(&|level| level.sum(left), &|i| left[i].exact());
        check(&|level| level.dot(left, right), &|i| left[i].exact() * right[i].exact());
    }
}

pub fn sums_count_every_term<T: Reference>(level: SimdLevel) {
    let mut values = vec![T::nearest(1); 1_000_003];
    assert_eq!((level.sum(&values), level.dot(&values, &values)), (1_000_003.0, 1_000_003.0));
    // A single `f32` total would absorb every one of the ones.
    values[0] = T::nearest(32_768);
    assert!(level.dot(&values, &values) - power_of_two(30) as f32 > 999_000.0);
    values[5] = T::nearest(f32::INFINITY);
    assert_eq!(level.sum(&values), f32::INFINITY);
    values[5000] = T::nearest(f32::NEG_INFINITY);
    assert!(level.sum(&values).is_nan());
}

pub fn run_inlines_conversions_unchanged<T: Reference>(level: SimdLevel) {
    let (values, mut thirds) = (T::all(), T::all());
    level.run(
        #[inline(always)]
        || thirds.iter_mut().for_each(|value| *value = T::nearest(value.to::<f32>() / 3.0)),
    );
    assert!(values.iter().zip(thirds).all(|(value, third)| third.same(T::rounded(value.exact() / 3.0))));
}

/// Every finite magnitude, with signs mixed.
pub fn narrows_every_f32_magnitude<T: Reference>(level: SimdLevel) {
    let (mut wide, mut narrow) = (vec![0.0; 1 << 12], vec![T::default(); 1 << 12]);
    let midpoints: Vec<f32> = T::midpoints().map(|x| x as f32).collect();
    // The inputs ascend, so the expected result only ever steps up.
    let mut step = 0;
    for start in (0..f32::INFINITY.to_bits()).step_by(wide.len()) {
        let sign = |bits: u32| (bits >> 1 ^ bits >> 13) & 1;
        wide.iter_mut().zip(start..).for_each(|(value, bits)| *value = f32::from_bits(bits | sign(bits) << 31));
        level.narrow(&wide, &mut narrow);
        for (value, &narrow) in wide.iter().zip(&narrow) {
            let size = value.abs();
            step += usize::from(midpoints.get(step).is_some_and(|&x| size > x || (size == x && step % 2 == 1)));
            let expected = step as u16 | u16::from(value.is_sign_negative()) << 15;
            assert_eq!(bytemuck::cast::<T, u16>(narrow), expected, "{value:e}");
        }
    }
}
