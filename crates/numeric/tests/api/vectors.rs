//! Each vector operation equals the scalar one on every lane.

use std::cmp::Ordering;
use std::ops::Add;

use bytemuck::{bytes_of, bytes_of_mut};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rankwire_numeric::*;

/// Pairs of vectors of random bits. Equal lanes are made common, and no lane of the second is zero.
fn pairs<T: Lane, const N: usize>() -> impl Iterator<Item = [Vector<T, N>; 2]> {
    let mut rng = SmallRng::seed_from_u64(128);
    (0..200).map(move |round| {
        let [mut a, mut b] = [Vector::<T, N>::default(); 2];
        rng.fill_bytes(bytes_of_mut(&mut a));
        rng.fill_bytes(bytes_of_mut(&mut b));
        b.0.iter_mut().for_each(|lane| bytes_of_mut(lane)[0] |= 1);
        a[round % N] = b[round % N];
        [a, b]
    })
}

#[track_caller]
fn assert_lanes<T: Lane, const N: usize>(vector: Vector<T, N>, expected: impl Fn(usize) -> T) {
    let is_nan = |x: T| x.partial_cmp(&x).is_none();
    for i in 0..N {
        let (got, expected) = (vector[i], expected(i));
        assert!(bytes_of(&got) == bytes_of(&expected) || is_nan(got) && is_nan(expected), "{got:?} != {expected:?}");
    }
}

/// `scalar` gives the sum, difference, product and quotient of two lanes, and the negative of the first.
fn check_type<T: Lane + Add<Output = T>, const N: usize>(_: Vector<T, N>, scalar: fn(T, T) -> [T; 5]) {
    for [a, b] in pairs::<T, N>() {
        let mut compound = [a, a, a, a, -a];
        compound[0] += b;
        compound[1] -= b;
        compound[2] *= b;
        compound[3] /= b;
        for results in [[a + b, a - b, a * b, a / b, -a], compound] {
            for (op, result) in results.into_iter().enumerate() {
                assert_lanes(result, |i| scalar(a[i], b[i])[op]);
            }
        }
        let pick = |i: usize, wanted: Ordering| match a[i].partial_cmp(&b[i]) {
            None => a[i] + b[i],
            Some(order) if order == wanted => a[i],
            Some(_) => b[i],
        };
        assert_lanes(a.min(b), |i| pick(i, Ordering::Less));
        assert_lanes(a.max(b), |i| pick(i, Ordering::Greater));
        assert_lanes(a.lanes_lt(b).select(a, b), |i| if a[i] < b[i] { a[i] } else { b[i] });
        let masks = [a.lanes_eq(b), a.lanes_ne(b), a.lanes_lt(b), a.lanes_le(b), a.lanes_gt(b), a.lanes_ge(b)];
        for (i, (x, y)) in a.0.into_iter().zip(b.0).enumerate() {
            assert_eq!(masks.map(|mask| mask.0[i]), [x == y, x != y, x < y, x <= y, x > y, x >= y]);
        }
    }
}

#[test]
fn integer_lanes_wrap() {
    macro_rules! check {
        ($($vector:ty)+) => {$(
            check_type(<$vector>::default(), |a, b| {
                [a.wrapping_add(b), a.wrapping_sub(b), a.wrapping_mul(b), a.wrapping_div(b), a.wrapping_neg()]
            });
        )+};
    }
    check!(VChar VUchar VShort VUshort VInt VUint);
}

#[test]
fn float_lanes_equal_scalars() {
    macro_rules! check {
        ($($vector:ty)+) => { $(check_type(<$vector>::default(), |a, b| [a + b, a - b, a * b, a / b, -a]);)+ };
    }
    check!(VHalf VBfloat VFloat VFloatX2);
}

#[test]
fn vectors_are_128_bytes() {
    macro_rules! shapes {
        ($($vector:ty)+) => { [$((size_of::<$vector>(), <$vector>::LANES)),+] };
    }
    assert_eq!(shapes!(VChar VUchar), [(128, 128); 2]);
    assert_eq!(shapes!(VHalf VBfloat VShort VUshort), [(128, 64); 4]);
    assert_eq!(shapes!(VInt VUint VFloat), [(128, 32); 3]);
    assert_eq!(shapes!(VFloatX2), [(256, 64)]);
}

#[test]
fn load_and_store_touch_only_their_lanes() {
    let source: Vec<i32> = (0..40).collect();
    let mut out = [-1; 40];
    (VInt::load(&source[3..]) + VInt::broadcast(100)).store(&mut out[1..]);
    assert_eq!(out.to_vec(), [vec![-1], (103..135).collect(), vec![-1; 7]].concat());
}

#[test]
fn widening_is_exact_and_narrowing_is_nearest() {
    fn check<T: NarrowLane, const N: usize>(_: Vector<T, N>) {
        for ([narrow, _], [wide, _]) in pairs::<T, N>().zip(pairs::<T::Wide, N>()) {
            let (widened, narrowed) = (narrow.convert(), wide.convert());
            assert_lanes(narrow.widen(), |i| widened[i]);
            assert_lanes(Vector::<T, N>::narrow(narrow.widen()), |i| narrow[i]);
            assert_lanes(Vector::<T, N>::narrow(wide), |i| narrowed[i]);
        }
    }
    check(VHalf::default());
    check(VBfloat::default());
    check(VChar::default());
    check(VUchar::default());
    check(VShort::default());
    check(VUshort::default());
    assert_eq!(VHalf::narrow(VFloatX2::broadcast(42.0))[63].to_bits(), 20800);
    assert_eq!(VChar::narrow(Vector::broadcast(-300)), VChar::broadcast(-128));
}

#[test]
fn convert_rounds_once_or_truncates() {
    assert_eq!(VInt::broadcast(16_842_753).convert::<bf16>()[0].to_bits(), 0x4b81);
    let floats = Vector([12.5, -12.5, 1e9, f32::NAN]);
    assert_eq!(floats.convert(), Vector::<i16, 4>([12, -12, i16::MAX, 0]));
}

#[test]
fn masks_combine_and_count() {
    let index = VInt::from_fn(|i| i as i32);
    let (low, high) = (index.lanes_lt(VInt::broadcast(20)), index.lanes_ge(VInt::broadcast(15)));
    assert_eq!([low & high, low | high, low ^ high, !low].map(Mask::count), [5, 32, 27, 12]);
    assert_eq!(
        [low | high, low, low & !low].map(|m| (m.all(), m.any())),
        [(true, true), (false, true), (false, false)]
    );
}
