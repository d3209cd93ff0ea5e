//! GPU work as actor tasks, with CUDA kernels for rankwire's Bloom filters and 16-bit floats.
//!
//! A rank hands a closure to a [`Device`] and awaits the result, and meanwhile can go on exchanging messages:
//!
//! ```no_run
//! use rankwire_collectives::Sum;
//! use rankwire_gpu::Device;
//! use rankwire_numeric::{Op, bf16};
//! use rankwire_runtime::World;
//!
//! let totals = World::threads(4).run(|comm| async move {
//!     let device = Device::for_comm(&comm).await?;
//!     let task = device.run(|stream| {
//!         let mut weights = stream.upload(&[bf16::ONE; 1024])?;
//!         let step = stream.upload(&[bf16::ONE; 1024])?;
//!         stream.combine_assign(Op::Add, &mut weights, &step)?;
//!         Ok(weights)
//!     });
//!     let weights = device.allreduce(&comm, task.await?, Sum).await?;
//!     let total = device.run(move |stream| stream.sum(&weights).and_then(|sum| stream.download(&sum)));
//!     Ok(total.await?[0])
//! })?;
//! assert_eq!(totals, [8192.0; 4]);
//! # Ok::<(), rankwire_core::Error>(())
//! ```
//!
//! A task's [`Stream`] also compiles and launches your own kernels. [`DeviceKmerFilter`] and [`DeviceKeyFilter`] have
//! the bits of the CPU's filters.
//!
//! Building needs no CUDA. NVIDIA's driver and NVRTC are loaded on first use, and [`gpus`] says which is missing.

mod actor;
mod buffer;
mod cache;
mod context;
mod device;
mod device_key;
mod driver;
mod error;
mod fence;
mod float16;
mod keys;
mod kmer;
mod kmer_batch;
mod memory;
mod messages;
mod nvrtc;
mod pinned;
mod pool;
mod probe;
pub mod source;
mod spin;
mod staging;
mod staging_buffers;
mod stream;
mod transfer;
mod words;

pub use buffer::{Arg, Buffer};
pub use context::Kernel;
pub use device::{Device, Task};
pub use device_key::DeviceKey;
pub use driver::is_driver_installed;
pub use error::{Error, Result};
pub use keys::DeviceKeyFilter;
pub use kmer::{DeviceKmerFilter, KmerBitmaps};
pub use messages::SendError;
pub use nvrtc::compile;
pub use pinned::PinnedBuffer;
pub use probe::{Gpu, gpus};
pub use stream::{Grid, Stream};

/// Locks without regard to poison: no critical section in this crate leaves its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
