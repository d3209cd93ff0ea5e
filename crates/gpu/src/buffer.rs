use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use crate::memory::{Access, Memory};

/// An array in a GPU's memory. It is made and used in tasks, and may be kept, sent and dropped anywhere.
pub struct Buffer<T> {
    pub(crate) memory: Arc<Memory>,
    pub(crate) len: usize,
    pub(crate) element: PhantomData<T>,
}

impl<T> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The ordinal of the GPU that holds it.
    pub fn ordinal(&self) -> usize {
        self.memory.context.gpu.ordinal
    }

    /// The whole of `memory` as elements.
    pub(crate) fn from_memory(memory: Arc<Memory>) -> Self {
        Self { len: memory.byte_count / size_of::<T>(), memory, element: PhantomData }
    }

    /// A second handle to the same memory, for a task that outlives the borrow.
    pub(crate) fn share(&self) -> Self {
        Self { memory: self.memory.clone(), len: self.len, element: PhantomData }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("ordinal", &self.ordinal()).finish()
    }
}

/// One argument of a kernel launch.
#[derive(Clone, Copy)]
pub struct Arg<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) memory: Option<(&'a Arc<Memory>, Access)>,
}

impl<'a> Arg<'a> {
    /// A buffer, which the kernel receives as a pointer to its first element, aligned to 256 bytes.
    pub fn buffer<T>(buffer: &'a Buffer<T>) -> Self {
        Self { bytes: bytemuck::bytes_of(&buffer.memory.address), memory: Some((&buffer.memory, Access::Exclusive)) }
    }

    /// A buffer that the kernel only reads or changes atomically, so that other tasks may do the same meanwhile.
    pub fn shared<T>(buffer: &'a Buffer<T>) -> Self {
        Self { memory: Some((&buffer.memory, Access::Shared)), ..Self::buffer(buffer) }
    }

    /// A number or plain struct, passed by value. A `usize` is a `size_t`.
    pub fn value<T: Pod>(value: &'a T) -> Self {
        Self { bytes: bytemuck::bytes_of(value), memory: None }
    }
}

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Arg").field(&self.bytes).finish()
    }
}
