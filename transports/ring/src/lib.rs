//! What rankwire's transports share: rings of frames, the doorbell by which a receiver sleeps, and pools of buffers.

#![deny(unsafe_code)]
#![cfg_attr(loom, allow(unused_imports, reason = "loom cannot model rings in shared memory"))]

mod adaptive_copy;
mod buffer_pool;
mod chunk_pool;
mod doorbell;
mod recent_buffers;
#[allow(unsafe_code)]
pub mod ring;
mod sync;

pub use adaptive_copy::AdaptiveCopy;
pub use buffer_pool::BufferPool;
pub use chunk_pool::ChunkPool;
pub use doorbell::Doorbell;
pub use recent_buffers::{RECENT_BUFFER_COUNT, RecentBufferCache};
