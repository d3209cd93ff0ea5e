//! Alltoall by pairwise exchange: in each round, every rank streams blocks to and from one partner.

use rankwire_core::{Element, Exchange, Rank, Step};

use crate::counts::{self, Starts};
use crate::flow;
use crate::layout::Layout;
use crate::selection::{SEGMENT_BYTES, split_alltoallv_window};

/// The other ranks, in an order in which each is this rank's partner in the same round as this rank is its.
#[inline]
pub(super) fn list_partners(exchange: &Exchange<'_>) -> impl Iterator<Item = Rank> + Clone + Send {
    let (rank, size) = (exchange.comm().rank(), exchange.comm().size());
    (size - rank..size).chain(0..size - rank).filter(move |&partner| partner != rank)
}

/// Blocks of `count` elements, at least one, in place.
pub(crate) async fn alltoall<T: Element>(exchange: &Exchange<'_>, values: &mut [T], count: usize) -> Step {
    let window = flow::get_window(exchange.comm()) * (SEGMENT_BYTES / (count * size_of::<T>()).min(SEGMENT_BYTES));
    let parts =
        list_partners(exchange).flat_map(move |peer| flow::list_parts::<T>(peer, peer * count..(peer + 1) * count));
    flow::sendrecv_parts(exchange, values, parts.clone(), parts, window, None).await
}

/// Blocks of any size, but for those of fewer than `min_bytes`. Each block's first segments leave at once, and the
/// rest pair by pair.
pub(crate) async fn alltoallv<T: Element>(
    exchange: &Exchange<'_>,
    (blocks, send_counts): (&[T], &[usize]),
    (slots, receive_counts): (&mut [T], &[usize]),
    min_bytes: usize,
) -> Step {
    let (comm, rank, layout) = (exchange.comm(), exchange.comm().rank(), Layout::of(exchange.comm()));
    let list_segments = |block: &[T]| {
        let limit = if size_of_val(block) >= min_bytes { usize::MAX } else { 0 };
        flow::split_terminated::<T>(block.len()).map(|segment| segment.range).take(limit)
    };
    for (to, block) in counts::blocks(send_counts.iter().copied()).filter(|&(to, _)| to != rank) {
        let block = &blocks[block];
        let (early_count, _) = split_alltoallv_window(size_of_val(block), layout);
        list_segments(block).take(early_count).try_for_each(|range| exchange.send(&block[range], to))?;
    }
    let (send_starts, receive_starts) = (Starts::new(send_counts), Starts::new(receive_counts));
    flow::copy(&mut slots[receive_starts.block(rank)], &blocks[send_starts.block(rank)]);
    let overwrite = flow::select_overwrite(comm, size_of_val(slots));
    for peer in list_partners(exchange) {
        let (block, slot) = (&blocks[send_starts.block(peer)], &mut slots[receive_starts.block(peer)]);
        let (early_count, late_count) = split_alltoallv_window(size_of_val(block), layout);
        // Each segment received lets one be sent. What is then left of the longer block goes one way, on credit.
        let (mut sends, mut receives) = (list_segments(block).skip(early_count), list_segments(slot));
        sends.by_ref().take(late_count).try_for_each(|range| exchange.send(&block[range], peer))?;
        for range in receives.by_ref().take(early_count + late_count + list_segments(block).len()) {
            flow::recv_merging(exchange, &mut slot[range], peer, overwrite).await?;
            sends.next().map_or(Ok(()), |range| exchange.send(&block[range], peer))?;
        }
        if let Some(range) = sends.next() {
            flow::send_segmented(exchange, &block[range.start..], peer).await?;
        } else if let Some(range) = receives.next() {
            flow::recv_segmented(exchange, &mut slot[range.start..], peer, None).await?;
        }
    }
    Ok(())
}
