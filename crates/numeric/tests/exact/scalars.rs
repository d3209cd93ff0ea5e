//! Single values: our conversions, and `half`'s operators.

use rankwire_numeric::{Float16, Op, bf16, f16};

use crate::reference::{Reference, in_f64, operand_pairs, power_of_two, same};

pub fn known_values() {
    assert_eq!(f16::nearest(42.0).to_bits(), 20800);
    assert_eq!(f16::nearest(1.0 + power_of_two(-11) + power_of_two(-30)).to_bits(), 0x3c01);
    assert_eq!(bf16::nearest(1.0 + power_of_two(-8) + power_of_two(-22)).to_bits(), 0x3f81);
    assert_eq!(bf16::nearest(16_842_753).to_bits(), 0x4b81);
    assert_eq!(f16::nearest(12.5).to::<i32>(), 12);
    assert_eq!(f16::nearest(-300).to::<i8>(), -128);
    assert_eq!((f16::nearest(true), bf16::nearest(false)), (f16::ONE, bf16::ZERO));
    assert_eq!((f16::MAX.exact(), bf16::MIN_POSITIVE.exact()), (65504.0, power_of_two(-126)));
}

pub fn every_value_converts_to_every_type<T: Reference>() {
    for value in T::all() {
        let exact = value.exact();
        assert!(same(value.to(), exact) && same(value.to::<f32>().into(), exact), "{exact}");
        assert!(value.to::<f16>().same(f16::rounded(exact)) && value.to::<bf16>().same(bf16::rounded(exact)));
        assert!(T::nearest(exact).same(value), "{exact}");
        assert_eq!(value.to::<bool>(), exact != 0.0);
        macro_rules! check {
            ($($integer:ty)+) => { $(assert_eq!(value.to::<$integer>(), exact as $integer);)+ };
        }
        check!(u8 i8 u16 i16 u32 i32 u64 i64 u128 i128 usize isize);
    }
}

pub fn f64_rounds_once_at_every_boundary<T: Reference>() {
    let near = |x: f64| [x.next_down(), x, x.next_up(), (x as f32).next_down().into(), (x as f32).next_up().into()];
    let extremes = [f64::MAX, f64::INFINITY, f64::NAN, f64::from_bits(0x7ff0_0000_0000_0001), 1e39, 1e-46, 5e-324];
    for size in T::midpoints().chain(T::ladder().iter().copied()).flat_map(near).chain(extremes) {
        for value in [size, -size] {
            assert!(T::nearest(value).same(T::rounded(value)), "{value:e}");
        }
    }
}

pub fn integers_round_once_at_every_boundary<T: Reference>() {
    // Compared as integers, since `f64` does not hold them all.
    let midpoints: Vec<(u128, bool)> = T::midpoints().map(|x| (x as u128, x.fract() == 0.0)).collect();
    let boundaries = midpoints.iter().flat_map(|&(x, _)| [x.saturating_sub(1), x, x + 1]);
    let limits = (0..128).flat_map(|bit| [1 << bit, u128::MAX >> bit]);
    for size in (0..=70_000).chain(boundaries).chain(limits) {
        let step = midpoints.partition_point(|&(x, _)| x < size);
        let tie = midpoints.get(step) == Some(&(size, true));
        let expected = T::with_bits((step + usize::from(tie && step % 2 == 1)) as u16);
        let negative = 0i128.checked_sub_unsigned(size).filter(|&x| x != 0);
        macro_rules! check {
            ($($integer:ty)+) => {$(
                if let Some(Ok(value)) = Some(size).map(<$integer>::try_from) {
                    assert!(T::nearest(value).same(expected), "{value}");
                }
                if let Some(Ok(value)) = negative.map(<$integer>::try_from) {
                    assert!(T::nearest(value).same(-expected), "{value}");
                }
            )+};
        }
        check!(u8 i8 u16 i16 u32 i32 u64 i64 u128 i128 usize isize);
    }
}

pub fn operators_are_correctly_rounded<T: Reference>() {
    let (left, right) = operand_pairs::<T>();
    for (a, b) in left.into_iter().zip(right) {
        let mut compound = [a; 4];
        compound[0] += b;
        compound[1] -= b;
        compound[2] *= b;
        compound[3] /= b;
        let plain = [(Op::Add, a + b), (Op::Sub, a - b), (Op::Mul, a * b), (Op::Div, a / b)];
        let (x, y) = (a.exact(), b.exact());
        for ((op, plain), compound) in plain.into_iter().zip(compound) {
            assert!(plain.same(T::rounded(in_f64(op, x, y))) && compound.same(plain), "{a} {op:?} {b}");
        }
        assert_eq!(a.partial_cmp(&b), x.partial_cmp(&y));
        assert_eq!([a == b, a < b, a <= b, a > b, a >= b], [x == y, x < y, x <= y, x > y, x >= y], "{a} and {b}");
    }
}

/// `bf16` is computed in `f32`, which is itself short of bits where `bf16` underflows: two roundings could differ
/// from one here, if anywhere.
pub fn bf16_underflow_rounds_once() {
    let factors = bf16::nearest(1.0 / 512.0).to_bits()..bf16::nearest(512).to_bits();
    for (a, b) in (0..512).flat_map(|a| factors.clone().map(move |b| (bf16::from_bits(a), bf16::from_bits(b)))) {
        assert!((a * b).same(bf16::rounded(a.exact() * b.exact())), "{a:e} * {b}");
        assert!((a / b).same(bf16::rounded(a.exact() / b.exact())), "{a:e} / {b}");
    }
}
