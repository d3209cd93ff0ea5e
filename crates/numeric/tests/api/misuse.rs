//! Misuse panics with a clear message, and never runs an instruction that the CPU lacks.

use std::panic::catch_unwind;

use rankwire_numeric::{Op, SimdLevel, VInt, accumulate, bf16, combine, combine_assign, dot, narrow, widen};

#[test]
fn unequal_lengths_panic() {
    const X: bf16 = bf16::ONE;
    let calls: [fn(); 7] = [
        || widen(&[X; 2], &mut [0.0; 3]),
        || narrow(&[0.0; 2], &mut [X; 3]),
        || combine(Op::Add, &[X; 2], &[X; 3], &mut [X; 2]),
        || combine(Op::Add, &[X; 2], &[X; 2], &mut [X; 3]),
        || combine_assign(Op::Add, &mut [X; 2], &[X; 3]),
        || accumulate(Op::Add, &mut [0.0; 2], &[X; 3]),
        || _ = dot(&[X; 2], &[X; 3]),
    ];
    for call in calls {
        let message = catch_unwind(call).unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains("2 and 3 elements"), "{message}");
    }
}

#[test]
fn only_available_levels_run() {
    assert_eq!(SimdLevel::available().next(), Some(SimdLevel::Portable));
    assert_eq!(SimdLevel::available().last(), Some(SimdLevel::detect()));
    for level in SimdLevel::ALL {
        assert_eq!(catch_unwind(|| level.run(|| 7)).ok(), level.is_available().then_some(7));
        assert_eq!(catch_unwind(|| level.widen(&[bf16::ONE], &mut [0.0])).is_ok(), level.is_available());
    }
}

#[test]
#[should_panic = "31 elements is too short for a vector of 32 lanes"]
fn a_short_load_panics() {
    VInt::load(&[0; 31]);
}

#[test]
#[should_panic = "31 elements is too short for a vector of 32 lanes"]
fn a_short_store_panics() {
    VInt::default().store(&mut [0; 31]);
}
