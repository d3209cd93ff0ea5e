//! The types of key that a GPU can take.

use bytemuck::Pod;
use rankwire_bloom::{Key, KeyHash};

mod sealed {
    pub trait Sealed {}
}

/// A key that a GPU can take: a number of 32 or 64 bits, or the [`KeyHash`] of any other [`Key`].
pub trait DeviceKey: Key + Pod + Send + sealed::Sealed {}

macro_rules! device_keys {
    ($($key:ty),+) => {$(
        impl sealed::Sealed for $key {}
        impl DeviceKey for $key {}
    )+};
}

device_keys!(u32, i32, f32, u64, i64, f64, KeyHash);
