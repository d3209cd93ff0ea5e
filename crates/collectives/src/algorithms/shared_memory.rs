//! For ranks of one process: each shares parts of its vector with the others, which work on them in place.

use bytemuck::cast_slice_mut;
use rankwire_core::{Buffer, Element, Error, Exchange, Rank, SplitVec, Step};

use super::{local_reduction, recursive_doubling};
use crate::layout::Layout;
use crate::operator::{Operator, vectorised};
use crate::selection::{get_core_width, get_worker_stride};

/// Sends the next `count` elements of `vector` to `to` without a copy, or returns them if that is this rank.
fn share_part<T: Element>(
    exchange: &Exchange<'_>,
    vector: &mut SplitVec<T>,
    count: usize,
    to: Rank,
) -> Step<Option<Buffer>> {
    let part = vector.piece(count);
    if to == exchange.comm().rank() { Ok(Some(part)) } else { exchange.send_buffer::<T>(part, to).map(|()| None) }
}

/// Waits until every rank has dropped the parts that it got, which this rank must have done, and returns the vector.
async fn reclaim_vector<T: Element>(exchange: &Exchange<'_>, vector: SplitVec<T>) -> Step<Vec<T>> {
    recursive_doubling::barrier(exchange, get_core_width(Layout::of(exchange.comm()))).await?;
    vector.into_vec().ok_or_else(|| Error::transport("the transport kept part of a collective's buffer").into())
}

/// Each worker reduces its share straight from all the vectors, and writes the result back into them.
pub(crate) async fn allreduce<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: Vec<T>,
    op: &O,
) -> Step<Vec<T>> {
    let (comm, mut remaining_len) = (exchange.comm(), values.len());
    let workers = (0..comm.size()).step_by(get_worker_stride(Layout::of(comm)));
    let (share_len, mut vector, mut own_part) = (remaining_len.div_ceil(workers.len()), SplitVec::new(values), None);
    for worker in workers {
        let count = share_len.min(remaining_len);
        remaining_len -= count;
        own_part = share_part(exchange, &mut vector, count, worker)?.or(own_part);
    }
    if let Some(own_part) = own_part {
        let mut parts = Vec::with_capacity(comm.size());
        for rank in (0..comm.size()).filter(|&rank| rank != comm.rank()) {
            parts.push(exchange.recv_buffer::<T>(rank).await?);
        }
        parts.insert(comm.rank(), own_part);
        local_reduction::replace_all(&mut parts.iter_mut().map(|part| cast_slice_mut(part)).collect::<Vec<_>>(), op);
    }
    reclaim_vector(exchange, vector).await
}

/// Each pair of ranks swaps its two blocks directly: the lower rank the first halves, the higher rank the second.
pub(crate) async fn alltoall<T: Element>(exchange: &Exchange<'_>, values: Vec<T>) -> Step<Vec<T>> {
    let (rank, size) = (exchange.comm().rank(), exchange.comm().size());
    let count = values.len() / size;
    let (mut vector, mut own_parts) = (SplitVec::new(values), Vec::with_capacity(size));
    for peer in 0..size {
        for (count, worker) in [(count / 2, rank.min(peer)), (count - count / 2, rank.max(peer))] {
            let part = share_part(exchange, &mut vector, count, worker)?;
            own_parts.extend(part.filter(|_| peer != rank).map(|part| (peer, part)));
        }
    }
    for (peer, mut local) in own_parts {
        let mut received = exchange.recv_buffer::<T>(peer).await?;
        let (local, received) = (&mut *local, &mut *received);
        vectorised(
            local.len(),
            #[inline(always)]
            || local.swap_with_slice(received),
        );
    }
    reclaim_vector(exchange, vector).await
}
