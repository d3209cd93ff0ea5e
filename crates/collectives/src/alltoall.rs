//! Runs the selected algorithm for an alltoall.

use bytemuck::{cast_slice, cast_slice_mut};
use rankwire_core::{Comm, Element, Exchange, Step};

pub(crate) use crate::algorithms::linear::{recv_owned_blocks as collect, send_owned_blocks as distribute};
use crate::algorithms::{bruck, hierarchical, linear, pairwise, star};
use crate::layout::Layout;
use crate::selection::{Algorithm, Collective, DESCRIPTOR_BYTES, select_algorithm};
use crate::{counts, flow};

/// A block's length, and its bytes if they fit.
type Descriptor = [u64; DESCRIPTOR_BYTES / size_of::<u64>()];
const MAX_INLINE_BYTES: usize = DESCRIPTOR_BYTES - size_of::<u64>();

/// Whether an alltoall that owns blocks of `bytes` runs in shared memory, and not [`in_place`].
#[inline]
pub(crate) fn uses_shared_memory(comm: &Comm, bytes: usize) -> bool {
    select_algorithm(Collective::AlltoallOwned, bytes, Layout::of(comm)) == Algorithm::SharedMemory
}

/// Blocks of one size, in place.
#[inline]
pub(crate) async fn in_place<T: Element>(exchange: &Exchange<'_>, values: &mut [T]) -> Step {
    let count = values.len() / exchange.comm().size();
    match select_algorithm(Collective::Alltoall, count * size_of::<T>(), Layout::of(exchange.comm())) {
        Algorithm::Linear => linear::alltoall(exchange, values, count).await,
        Algorithm::Pairwise => Box::pin(pairwise::alltoall(exchange, values, count)).await,
        Algorithm::Bruck => Box::pin(bruck::alltoall(exchange, values, count)).await,
        Algorithm::Star => Box::pin(star::alltoall(exchange, values, count)).await,
        _ => Box::pin(hierarchical::alltoall(exchange, values, count)).await,
    }
}

/// Blocks of any size, from one slice to another.
#[inline]
pub(crate) async fn between<T: Element>(
    exchange: &Exchange<'_>,
    (blocks, send_counts): (&[T], &[usize]),
    (slots, receive_counts): (&mut [T], &[usize]),
) -> Step {
    let (layout, rank) = (Layout::of(exchange.comm()), exchange.comm().rank());
    if let ([sent, _], [received, _]) = (send_counts, receive_counts) {
        let (blocks, slots) = (blocks.split_at(*sent), slots.split_at_mut(*received));
        let ((own_block, block), (own_slot, slot)) =
            if rank == 0 { (blocks, slots) } else { ((blocks.1, blocks.0), (slots.1, slots.0)) };
        let algorithm = select_algorithm(Collective::Alltoallv, size_of_val(block).max(size_of_val(slot)), layout);
        if algorithm == Algorithm::LinearSendRecv && !flow::is_full_segment(block) && !flow::is_full_segment(slot) {
            flow::copy(own_slot, own_block);
            return exchange.sendrecv(block, 1 - rank, slot, 1 - rank)?.await;
        }
    }
    Box::pin(async move {
        let has_descriptors = select_algorithm(Collective::Alltoallv, 0, layout) == Algorithm::Bruck;
        if has_descriptors {
            exchange_descriptors(exchange, (blocks, send_counts), (slots, receive_counts)).await?;
        }
        let min_bytes = if has_descriptors { MAX_INLINE_BYTES + 1 } else { 0 };
        pairwise::alltoallv(exchange, (blocks, send_counts), (slots, receive_counts), min_bytes).await
    })
    .await
}

/// Exchanges a descriptor for every block, so that those which are empty or tiny need no message of their own.
async fn exchange_descriptors<T: Element>(
    exchange: &Exchange<'_>,
    (blocks, send_counts): (&[T], &[usize]),
    (slots, receive_counts): (&mut [T], &[usize]),
) -> Step {
    let mut descriptors = vec![Descriptor::default(); send_counts.len()];
    for ([len, inline @ ..], (_, block)) in descriptors.iter_mut().zip(counts::blocks(send_counts.iter().copied())) {
        *len = block.len() as u64;
        let bytes: &[u8] = cast_slice(&blocks[block]);
        cast_slice_mut(inline).get_mut(..bytes.len()).into_iter().for_each(|inline| inline.copy_from_slice(bytes));
    }
    in_place(exchange, &mut descriptors).await?;
    for ([len, inline @ ..], (from, slot)) in descriptors.iter().zip(counts::blocks(receive_counts.iter().copied())) {
        if *len != slot.len() as u64 {
            return Err(exchange.length_mismatch(from, *len as usize, slot.len()));
        }
        let slot: &mut [u8] = cast_slice_mut(&mut slots[slot]);
        cast_slice(inline).get(..slot.len()).into_iter().for_each(|bytes| slot.copy_from_slice(bytes));
    }
    Ok(())
}
