//! Correctly rounded 16-bit floats, 128-byte vectors, and SIMD slice kernels chosen at run time.
//!
//! [`f16`](struct@f16) and [`bf16`] are the types of the `half` crate. [`Float16`] adds conversions that round once:
//!
//! ```
//! use rankwire_numeric::{Float16, bf16, f16};
//!
//! assert_eq!(f16::nearest(42).to_bits(), 20800);
//! assert_eq!(bf16::nearest(16_842_753).to_bits(), 0x4b81); // through f32 it would be 0x4b80
//! assert_eq!(f16::nearest(12.5).to::<i32>(), 12);
//! ```
//!
//! The slice functions use the best [`SimdLevel`] of the CPU, and give the same bits on every level, NaN payloads
//! aside:
//!
//! ```
//! use rankwire_numeric::{Op, bf16, combine_assign, narrow, sum};
//!
//! let mut weights = [bf16::ZERO; 1024];
//! narrow(&[0.5; 1024], &mut weights);
//! combine_assign(Op::Add, &mut weights, &[bf16::ONE; 1024]);
//! assert_eq!(sum(&weights), 1536.0);
//! ```

mod convert;
mod kernels;
mod level;
mod op;
mod slice;
mod vector;

pub use convert::{Float16, Scalar};
pub use half::{bf16, f16};
pub use level::SimdLevel;
pub use op::Op;
pub use slice::{accumulate, combine, combine_assign, dot, narrow, sum, widen};
pub use vector::{
    Lane, Mask, NarrowLane, VBfloat, VChar, VFloat, VFloatX2, VHalf, VInt, VShort, VUchar, VUint, VUshort, Vector,
};
