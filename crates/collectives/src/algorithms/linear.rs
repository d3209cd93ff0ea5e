//! Linear algorithms: each block goes straight from its source to its destination.

use rankwire_core::{Buffer, Element, Exchange, Rank, Step};

use super::pairwise::list_partners;
use crate::call::needs_receipt;
use crate::selection::MAX_SHORT_BLOCK_BYTES;
use crate::{counts, flow};

/// Whether the signature holds the blocks' lengths.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lengths {
    Agreed,
    /// Each is known only to its two ends.
    Private,
}

impl Lengths {
    #[inline]
    fn need_receipt<T>(self, exchange: &Exchange<'_>, len: usize) -> bool {
        self == Lengths::Private && needs_receipt::<T>(exchange, len, exchange.comm().size())
    }
}

#[inline]
fn list_others(exchange: &Exchange<'_>) -> impl Iterator<Item = Rank> + Send {
    let rank = exchange.comm().rank();
    (0..exchange.comm().size() - 1).map(move |index| index + usize::from(index >= rank))
}

#[inline(always)]
pub(crate) fn send_to_others<T: Element>(exchange: &Exchange<'_>, block: &[T]) -> Step {
    list_others(exchange).try_for_each(|to| exchange.send(block, to))
}

/// A short block is the usual case, and its future is kept small.
#[inline(always)]
async fn send_block<T: Element>(exchange: &Exchange<'_>, block: &[T], to: Rank) -> Step {
    match size_of_val(block) <= MAX_SHORT_BLOCK_BYTES {
        true => exchange.send(block, to),
        false => Box::pin(flow::send_segmented(exchange, block, to)).await,
    }
}

#[inline(always)]
async fn recv_block<T: Element>(exchange: &Exchange<'_>, block: &mut [T], from: Rank, lengths: Lengths) -> Step {
    match size_of_val(block) <= MAX_SHORT_BLOCK_BYTES {
        true => exchange.recv(block, from).await?,
        false => Box::pin(flow::recv_segmented(exchange, block, from, None)).await?,
    }
    if lengths.need_receipt::<T>(exchange, block.len()) { exchange.send_signature(from) } else { Ok(()) }
}

async fn recv_owned_block<T: Element>(exchange: &Exchange<'_>, from: Rank) -> Step<Vec<T>> {
    let block = exchange.recv_buffer::<T>(from).await?.into_vec();
    if Lengths::Private.need_receipt::<T>(exchange, block.len()) {
        exchange.send_signature(from)?;
    }
    Ok(block)
}

#[inline(always)]
pub(crate) async fn gather<T: Element>(
    exchange: &Exchange<'_>,
    block: &[T],
    all: &mut [T],
    counts: impl Iterator<Item = usize>,
    root: Rank,
    lengths: Lengths,
) -> Step {
    if exchange.comm().rank() != root {
        send_block(exchange, block, root).await?;
        if lengths.need_receipt::<T>(exchange, block.len()) {
            flow::await_token(exchange, root).await?;
        }
        return Ok(());
    }
    for (from, range) in counts::blocks(counts) {
        match from == root {
            true => flow::copy(&mut all[range], block),
            false => recv_block(exchange, &mut all[range], from, lengths).await?,
        }
    }
    Ok(())
}

pub(crate) async fn gather_owned<T: Element>(exchange: &Exchange<'_>, block: Vec<T>, root: Rank) -> Step<Vec<Vec<T>>> {
    if exchange.comm().rank() != root {
        let needs_receipt = Lengths::Private.need_receipt::<T>(exchange, block.len());
        exchange.send_buffer::<T>(Buffer::from_vec(block), root)?;
        if needs_receipt {
            flow::await_token(exchange, root).await?;
        }
        return Ok(Vec::new());
    }
    let mut all = vec![Vec::new(); exchange.comm().size()];
    all[root] = block;
    for from in list_others(exchange) {
        all[from] = recv_owned_block(exchange, from).await?;
    }
    Ok(all)
}

#[inline(always)]
pub(crate) async fn scatter<T: Element>(
    exchange: &Exchange<'_>,
    all: &[T],
    counts: impl Iterator<Item = usize> + Clone,
    block: &mut [T],
    root: Rank,
    lengths: Lengths,
) -> Step {
    if exchange.comm().rank() != root {
        return recv_block(exchange, block, root, lengths).await;
    }
    let (mut own_range, mut max_len) = (0..0, 0);
    for (to, range) in counts::blocks(counts.clone()) {
        max_len = max_len.max(range.len());
        match to == root {
            true => own_range = range,
            false => send_block(exchange, &all[range], to).await?,
        }
    }
    flow::copy(block, &all[own_range]);
    if lengths.need_receipt::<T>(exchange, max_len) {
        for (from, _) in counts.enumerate().filter(|&(to, len)| to != root && lengths.need_receipt::<T>(exchange, len))
        {
            flow::await_token(exchange, from).await?;
        }
    }
    Ok(())
}

pub(crate) async fn scatter_owned<T: Element>(exchange: &Exchange<'_>, all: &mut [Vec<T>], root: Rank) -> Step<Vec<T>> {
    if exchange.comm().rank() != root {
        return recv_owned_block(exchange, root).await;
    }
    let acknowledging_ranks: Vec<Rank> =
        list_others(exchange).filter(|&to| Lengths::Private.need_receipt::<T>(exchange, all[to].len())).collect();
    send_owned_blocks(exchange, all)?;
    for from in acknowledging_ranks {
        flow::await_token(exchange, from).await?;
    }
    Ok(std::mem::take(&mut all[root]))
}

/// Rank `r`'s block goes to `offsets(r)..offsets(r + 1)`.
#[inline(always)]
pub(crate) async fn allgather<T: Element>(
    exchange: &Exchange<'_>,
    block: &[T],
    all: &mut [T],
    offsets: impl Fn(Rank) -> usize,
) -> Step {
    let rank = exchange.comm().rank();
    send_to_others(exchange, block)?;
    flow::copy(&mut all[offsets(rank)..offsets(rank + 1)], block);
    for from in list_others(exchange) {
        exchange.recv(&mut all[offsets(from)..offsets(from + 1)], from).await?;
    }
    Ok(())
}

/// Blocks of any size, whose lengths only their owners know.
pub(crate) async fn allgather_owned<T: Element>(exchange: &Exchange<'_>, block: Vec<T>) -> Step<Vec<Vec<T>>> {
    list_partners(exchange).try_for_each(|to| exchange.send_buffer::<T>(Buffer::from_vec(block.clone()), to))?;
    let mut blocks = vec![Vec::new(); exchange.comm().size()];
    blocks[exchange.comm().rank()] = block;
    recv_owned_blocks(exchange, &mut blocks).await.map(|()| blocks)
}

/// Blocks of `count` elements, in place. All are sent before any is received.
#[inline(always)]
pub(crate) async fn alltoall<T: Element>(exchange: &Exchange<'_>, values: &mut [T], count: usize) -> Step {
    list_others(exchange).try_for_each(|to| exchange.send(&values[to * count..][..count], to))?;
    for from in list_others(exchange) {
        exchange.recv(&mut values[from * count..][..count], from).await?;
    }
    Ok(())
}

/// Moves its block to every other rank.
pub(crate) fn send_owned_blocks<T: Element>(exchange: &Exchange<'_>, blocks: &mut [Vec<T>]) -> Step {
    list_partners(exchange)
        .try_for_each(|to| exchange.send_buffer::<T>(Buffer::from_vec(std::mem::take(&mut blocks[to])), to))
}

/// Receives one block from every other rank.
pub(crate) async fn recv_owned_blocks<T: Element>(exchange: &Exchange<'_>, blocks: &mut [Vec<T>]) -> Step {
    for from in list_partners(exchange) {
        blocks[from] = exchange.recv_buffer::<T>(from).await?.into_vec();
    }
    Ok(())
}
