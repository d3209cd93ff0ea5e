//! Compiles and launches `kernels/collectives.cu`.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use rankwire_collectives::external::Collective;
use rankwire_collectives::{BitOr, Operator};
use rankwire_core::{Datatype, Element};

use super::spawn_step;
use crate::buffer::Arg;
use crate::context::{Context, Kernel};
use crate::error::{Error, Result};
use crate::lock;
use crate::memory::{Access, Memory};
use crate::source::{self, THREADS};
use crate::stream::{Grid, Stream};

/// Two addresses for each rank must fit a kernel's 4 KiB of parameters.
const MAX_RANKS: usize = 128;

/// What one thread covers.
const THREAD_BYTES: usize = 16;

/// Identifies a compiled kernel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct KernelKey {
    name: &'static str,
    /// What the kernel counts in.
    datatype: Datatype,
    op_code: u64,
    rank_count: usize,
}

/// One collective call, as a kernel sees it.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    key: KernelKey,
    collective: Collective,
    input_bytes: usize,
}

/// One rank's buffers. They are the same in an allreduce or a broadcast.
pub(super) struct Operands {
    pub(super) input: Arc<Memory>,
    pub(super) output: Arc<Memory>,
}

impl Launch {
    /// `None` if only the host can run the call.
    pub(super) fn new<T: Element, O: Operator<T>>(
        collective: Collective,
        len: usize,
        op: &O,
        rank_count: usize,
    ) -> Option<Self> {
        let key = match collective {
            Collective::Allreduce | Collective::ReduceScatter => {
                let is_supported = O::IS_BUILTIN && source::get_reduction_types(T::DATATYPE).is_some();
                is_supported.then_some(KernelKey {
                    name: "reduce",
                    datatype: T::DATATYPE,
                    op_code: op.code(),
                    rank_count,
                })?
            }
            // Any module has this kernel.
            _ => KernelKey {
                name: "distribute",
                datatype: u8::DATATYPE,
                op_code: Operator::<u8>::code(&BitOr),
                rank_count,
            },
        };
        (rank_count <= MAX_RANKS).then_some(Self { key, collective, input_bytes: len * size_of::<T>() })
    }

    pub(super) async fn get_kernel(self, context: &'static Context) -> Result<Kernel> {
        static KERNELS: LazyLock<Mutex<HashMap<(usize, KernelKey), Kernel>>> = LazyLock::new(Mutex::default);
        let (key @ KernelKey { name, datatype, op_code, rank_count }, ordinal) = (self.key, context.gpu.ordinal);
        if let Some(kernel) = lock(&KERNELS).get(&(ordinal, key)) {
            return Ok(kernel.clone());
        }
        let source = source::collectives(datatype, op_code, rank_count);
        let source = source.ok_or_else(|| Error::Invalid(format!("a GPU cannot reduce {datatype}")))?;
        let kernel = spawn_step(context, move |stream| stream.kernel(&source, name)).await?;
        lock(&KERNELS).insert((ordinal, key), kernel.clone());
        Ok(kernel)
    }

    /// Queues share `index` of `share_count` of the call.
    ///
    /// # Safety
    ///
    /// `kernel` is from [`get_kernel`](Self::get_kernel). `operands` has every rank's buffers for this call, which are
    /// accessible to the stream's GPU, and which only the other shares write meanwhile.
    pub(super) unsafe fn queue(
        self,
        stream: &mut Stream,
        kernel: &Kernel,
        operands: &[Operands],
        (index, share_count): (usize, usize),
    ) -> Result<()> {
        let (rank_count, unit_bytes) = (self.key.rank_count, self.key.datatype.size());
        let len = self.input_bytes / unit_bytes;
        let (pattern, block_len, row_count, first_source): (u32, _, _, _) = match self.collective {
            Collective::Allreduce => (0, len, 1, 0),
            Collective::ReduceScatter => (1, len / rank_count, rank_count, 0),
            Collective::Broadcast(root) => (2, len, 1, root.rank().unwrap_or_default() as u32),
            Collective::Allgather => (3, len, rank_count, 0),
            Collective::Alltoall => (4, len / rank_count, rank_count, 0),
        };
        let thread_len = THREAD_BYTES / unit_bytes;
        let share_len = block_len.div_ceil(share_count).next_multiple_of(thread_len * THREADS as usize);
        let (start, end) = (block_len.min(index * share_len), block_len.min((index + 1) * share_len));
        // The shares are disjoint, so no GPU waits for another.
        let mut hold = |memory| stream.hold_any(memory, Access::Shared);
        let inputs = operands.iter().map(|it| hold(&it.input)).collect::<Result<Vec<_>>>()?;
        let outputs = operands.iter().map(|it| hold(&it.output)).collect::<Result<Vec<_>>>()?;
        let mut grid = Grid::covering((end - start).div_ceil(thread_len), THREADS);
        grid.blocks[1] = row_count as u32;
        let [inputs, outputs] =
            [&inputs, &outputs].map(|table| Arg { bytes: bytemuck::cast_slice(table), memory: None });
        let (start, end, block_len) = (Arg::value(&start), Arg::value(&end), Arg::value(&block_len));
        let args = [inputs, outputs, start, end, block_len, Arg::value(&pattern), Arg::value(&first_source)];
        // SAFETY: both kernels take these arguments and stay inside the blocks. The buffers are held.
        unsafe { stream.launch(kernel, grid, &args) }
    }
}
