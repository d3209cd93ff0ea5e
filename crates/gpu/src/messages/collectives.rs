//! The collectives on buffers, as users call them.

use rankwire_collectives::Operator;
use rankwire_collectives::external::{Collective, ExternalCall};
use rankwire_core::{Comm, Element, Op, Peer, Result};

use super::call::DeviceCall;
use crate::buffer::Buffer;
use crate::device::Device;

/// Each is the method of [`Collectives`](rankwire_collectives::Collectives) with the same name, which other ranks may
/// call instead, and has its order, cancellation and bits. If all the ranks have buffers on one machine, the elements
/// do not leave the GPUs, except for an operator or element type of your own or 128-bit integers.
impl Device {
    /// Reduces the ranks' buffers, and returns the result in this one.
    pub fn allreduce<'a, T: Element>(
        self,
        comm: &'a Comm,
        buffer: Buffer<T>,
        op: impl Operator<T>,
    ) -> Op<'a, impl Future<Output = Result<Buffer<T>>> + Send + 'a> {
        self.start_collective(comm, Collective::Allreduce, buffer, op)
    }

    /// Returns the root's elements in `buffer`, which has the same length on every rank.
    pub fn broadcast<'a, T: Element>(
        self,
        comm: &'a Comm,
        buffer: Buffer<T>,
        root: impl Into<Peer>,
    ) -> Op<'a, impl Future<Output = Result<Buffer<T>>> + Send + 'a> {
        self.start_collective(comm, Collective::Broadcast(root.into()), buffer, no_operator)
    }

    /// Reduces the ranks' buffers, which have an equal block for each rank, and returns this rank's block.
    pub fn reduce_scatter<'a, T: Element>(
        self,
        comm: &'a Comm,
        buffer: &'a Buffer<T>,
        op: impl Operator<T>,
    ) -> Op<'a, impl Future<Output = Result<Buffer<T>>> + Send + 'a> {
        self.start_collective(comm, Collective::ReduceScatter, buffer.share(), op)
    }

    /// Returns the ranks' buffers, which are equally long, end to end.
    pub fn allgather<'a, T: Element>(
        self,
        comm: &'a Comm,
        buffer: &'a Buffer<T>,
    ) -> Op<'a, impl Future<Output = Result<Buffer<T>>> + Send + 'a> {
        self.start_collective(comm, Collective::Allgather, buffer.share(), no_operator)
    }

    /// Sends each rank its block of `buffer`, and returns the blocks for this rank. The blocks are equally long.
    pub fn alltoall<'a, T: Element>(
        self,
        comm: &'a Comm,
        buffer: &'a Buffer<T>,
    ) -> Op<'a, impl Future<Output = Result<Buffer<T>>> + Send + 'a> {
        self.start_collective(comm, Collective::Alltoall, buffer.share(), no_operator)
    }

    fn start_collective<'a, T: Element, O: Operator<T>>(
        self,
        comm: &'a Comm,
        collective: Collective,
        input: Buffer<T>,
        op: O,
    ) -> Op<'a, impl Future<Output = Result<Buffer<T>>> + Send + 'a> {
        let begun = ExternalCall::begin::<T>(comm, collective, input.len, &op);
        let call = comm.create_collective(async move {
            let mut call = begun?;
            let outcome = DeviceCall { call: &call, context: self.context, collective }.run(input, op).await;
            call.exchange.finish(outcome)
        });
        Op::new(comm, async move { call.await? })
    }
}

/// The operator of a collective that reduces nothing. Like any closure's, its code is 0.
fn no_operator<T>(left: T, _: T) -> T {
    left
}
