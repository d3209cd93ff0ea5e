//! Moves long slices in segments, a few at a time, so that they pass through memory that is in cache and is used again.
//!
//! A slice is at least one message, even if it is empty, so a receiver that expects more finds out.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, try_cast_slice_mut};
use rankwire_core::transport::{copy_past_cache, copy_short};
use rankwire_core::{Buffer, Comm, Element, Exchange, Rank, Step};

use crate::layout::Layout;
use crate::selection::{self, MAX_SHORT_BLOCK_BYTES, SEGMENT_BYTES};

/// What a receiver does with a segment: `merge(local, received)`. `None` overwrites.
pub(crate) type Merge<'a, T> = Option<&'a (dyn Fn(&mut [T], &[T]) + Sync)>;

/// How many segments may be in flight from one rank. The same on every rank.
#[inline]
pub(crate) fn get_window(comm: &Comm) -> usize {
    selection::get_window(Layout::of(comm))
}

/// How segments overwrite a slice of `bytes`.
#[inline]
pub(crate) fn select_overwrite<T: Element>(comm: &Comm, bytes: usize) -> Merge<'static, T> {
    selection::is_non_temporal(bytes, Layout::of(comm))
        .then_some(&|to, from| copy_past_cache(cast_slice_mut(to), cast_slice(from)))
}

#[inline]
pub(crate) fn apply_merge<T: Element>(merge: Merge<'_, T>, local: &mut [T], received: &[T]) {
    match merge {
        Some(merge) => merge(local, received),
        None => local.copy_from_slice(received),
    }
}

/// How many `T`s fill `bytes`, and at least one.
#[inline]
pub(crate) const fn count_elements<T>(bytes: usize) -> usize {
    if bytes < size_of::<T>() { 1 } else { bytes / size_of::<T>() }
}

/// One of the parts that a range is split into.
pub(crate) struct Segment {
    pub range: Range<usize>,
    index: usize,
    /// How many more follow.
    remaining_count: usize,
}

/// Splits a range of `T`s into segments.
#[inline]
pub(crate) fn split_segments<T>(range: Range<usize>) -> impl ExactSizeIterator<Item = Segment> + Clone + Send {
    split_segments_of(count_elements::<T>(SEGMENT_BYTES), range)
}

#[inline]
pub(crate) fn split_segments_of(
    segment_len: usize,
    Range { start, end }: Range<usize>,
) -> impl ExactSizeIterator<Item = Segment> + Clone + Send {
    let count = (end - start).div_ceil(segment_len).max(1);
    (0..count).map(move |index| {
        let start = start + index * segment_len;
        Segment { range: start..end.min(start + segment_len), index, remaining_count: count - 1 - index }
    })
}

/// Splits `len` elements that the two ends may disagree about. The last segment is never a full one, even if that
/// leaves it empty, so a receiver that expects more or fewer finds out.
#[inline]
pub(crate) fn split_terminated<T>(len: usize) -> impl ExactSizeIterator<Item = Segment> + Send {
    let segment_len = count_elements::<T>(SEGMENT_BYTES);
    let last = len / segment_len;
    (0..last + 1).map(move |index| Segment {
        range: index * segment_len..len.min((index + 1) * segment_len),
        index,
        remaining_count: last - index,
    })
}

/// Where nothing flows back, the receiver sends a credit for each half window, as long as the sender needs them.
impl Segment {
    #[inline]
    fn needs_credit(&self, comm: &Comm) -> bool {
        let window = get_window(comm);
        self.index >= window && self.index.is_multiple_of(window / 2)
    }

    /// Sends this segment's `data` to a rank that [receives](Segment::recv) it.
    #[inline]
    pub async fn send<T: Element>(&self, exchange: &Exchange<'_>, data: &[T], to: Rank) -> Step {
        if self.needs_credit(exchange.comm()) {
            await_token(exchange, to).await?;
        }
        exchange.send(data, to)
    }

    #[inline]
    pub async fn recv<T: Element>(
        &self,
        exchange: &Exchange<'_>,
        data: &mut [T],
        from: Rank,
        merge: Merge<'_, T>,
    ) -> Step {
        recv_merging(exchange, data, from, merge).await?;
        self.acknowledge(exchange, from)
    }

    /// Receives this segment from one rank and sends it to another.
    pub async fn relay<T: Element>(
        &self,
        exchange: &Exchange<'_>,
        data: &mut [T],
        [from, to]: [Rank; 2],
        merge: Merge<'_, T>,
    ) -> Step {
        if self.needs_credit(exchange.comm()) {
            await_token(exchange, to).await?;
        }
        relay_message(exchange, data, [from, to], merge).await?;
        self.acknowledge(exchange, from)
    }

    /// Call once this segment has been received.
    #[inline]
    pub fn acknowledge(&self, exchange: &Exchange<'_>, from: Rank) -> Step {
        let half_window = get_window(exchange.comm()) / 2;
        let earns_credit = self.remaining_count > half_window && (self.index + 1).is_multiple_of(half_window);
        if earns_credit { exchange.send_signature(from) } else { Ok(()) }
    }
}

/// `copy_from_slice`, which is quicker for a word or two.
#[inline(always)]
pub(crate) fn copy<T: Element>(to: &mut [T], from: &[T]) {
    copy_short(cast_slice_mut(to), cast_slice(from));
}

/// Waits for a bare signature.
#[inline]
pub(crate) fn await_token(exchange: &Exchange<'_>, from: Rank) -> impl Future<Output = Step> + Send {
    exchange.recv::<u8>(&mut [], from)
}

/// Receives `count` elements, and passes them to `read` where they are.
#[inline]
pub(crate) async fn recv_with<T: Element, R>(
    exchange: &Exchange<'_>,
    count: usize,
    from: Rank,
    read: impl FnOnce(&[T]) -> R,
) -> Step<R> {
    let mut words = [0u64; 8];
    let short = cast_slice_mut::<u64, u8>(&mut words).get_mut(..count * size_of::<T>());
    if let Some(Ok(received)) = short.map(try_cast_slice_mut) {
        exchange.recv::<T>(received, from).await?;
        return Ok(read(received));
    }
    receive_buffer::<T>(exchange, count, from).await.map(|received| read(cast_slice(&received)))
}

/// Receives `count` elements, uncopied where possible.
pub(crate) async fn receive_buffer<T: Element>(exchange: &Exchange<'_>, count: usize, from: Rank) -> Step<Buffer> {
    let received = exchange.recv_buffer::<T>(from).await?;
    if received.len() != count * size_of::<T>() {
        return Err(exchange.length_mismatch(from, received.len() / size_of::<T>().max(1), count));
    }
    Ok(received)
}

/// Sends on a buffer that was received. Only within a process does that save a copy.
pub(crate) fn forward_buffer<T: Element>(exchange: &Exchange<'_>, buffer: Buffer, to: Rank) -> Step {
    match Layout::of(exchange.comm()).is_one_process() {
        true => exchange.send_buffer::<T>(buffer, to),
        false => exchange.send::<T>(cast_slice(&buffer), to),
    }
}

/// Receives a message into `data`, and sends it on. `merge` must [overwrite](select_overwrite).
pub(crate) async fn relay_message<T: Element>(
    exchange: &Exchange<'_>,
    data: &mut [T],
    [from, to]: [Rank; 2],
    merge: Merge<'_, T>,
) -> Step {
    if size_of_val(data) < MAX_SHORT_BLOCK_BYTES {
        exchange.recv(data, from).await?;
        return exchange.send(data, to);
    }
    let buffer = receive_buffer::<T>(exchange, data.len(), from).await?;
    apply_merge(merge, data, cast_slice(&buffer));
    forward_buffer::<T>(exchange, buffer, to)
}

#[inline]
pub(crate) async fn recv_merging<T: Element>(
    exchange: &Exchange<'_>,
    data: &mut [T],
    from: Rank,
    merge: Merge<'_, T>,
) -> Step {
    match merge {
        Some(merge) if !data.is_empty() => {
            recv_with(exchange, data.len(), from, |received| merge(data, received)).await
        }
        _ => exchange.recv(data, from).await,
    }
}

/// Whether a receiver could take `data` for a [terminated](split_terminated) slice's segment that is not its last.
#[inline]
pub(crate) fn is_full_segment<T>(data: &[T]) -> bool {
    data.len() == count_elements::<T>(SEGMENT_BYTES)
}

#[inline]
fn is_one_message<T>(comm: &Comm, data: &[T]) -> bool {
    selection::is_unsegmented(size_of_val(data), Layout::of(comm)) && !is_full_segment(data)
}

/// Sends `data` to a rank that calls [`recv_segmented`]. If that expects another length, it gets an error.
pub(crate) async fn send_segmented<T: Element>(exchange: &Exchange<'_>, data: &[T], to: Rank) -> Step {
    if is_one_message(exchange.comm(), data) {
        return exchange.send(data, to);
    }
    for segment in split_terminated::<T>(data.len()) {
        segment.send(exchange, &data[segment.range.clone()], to).await?;
    }
    Ok(())
}

pub(crate) async fn recv_segmented<T: Element>(
    exchange: &Exchange<'_>,
    data: &mut [T],
    from: Rank,
    merge: Merge<'_, T>,
) -> Step {
    if is_one_message(exchange.comm(), data) {
        return recv_merging(exchange, data, from, merge).await;
    }
    let merge = merge.or(select_overwrite(exchange.comm(), size_of_val(data)));
    for segment in split_terminated::<T>(data.len()) {
        segment.recv(exchange, &mut data[segment.range.clone()], from, merge).await?;
    }
    Ok(())
}

/// Sends the parts of `data` that `sends` lists while it receives those that `receives` lists, staying a window ahead.
/// A part may be in both lists, at the same index.
#[inline]
pub(crate) async fn sendrecv_parts<T: Element>(
    exchange: &Exchange<'_>,
    data: &mut [T],
    mut sends: impl Iterator<Item = (Rank, Range<usize>)>,
    receives: impl Iterator<Item = (Rank, Range<usize>)>,
    window: usize,
    merge: Merge<'_, T>,
) -> Step {
    let mut send_count = window;
    for (from, range) in receives {
        sends.by_ref().take(send_count).try_for_each(|(to, range)| exchange.send(&data[range], to))?;
        recv_merging(exchange, &mut data[range], from, merge).await?;
        send_count = 1;
    }
    sends.try_for_each(|(to, range)| exchange.send(&data[range], to))
}

/// The segments of `range`, for [`sendrecv_parts`] with `peer`.
#[inline]
pub(crate) fn list_parts<T>(
    peer: Rank,
    range: Range<usize>,
) -> impl Iterator<Item = (Rank, Range<usize>)> + Clone + Send {
    split_segments::<T>(range).map(move |segment| (peer, segment.range))
}

/// Sends `peer` one range of `data`, and receives another from it.
#[inline]
pub(crate) fn sendrecv_segmented<T: Element>(
    exchange: &Exchange<'_>,
    data: &mut [T],
    [sent, received]: [Range<usize>; 2],
    peer: Rank,
    merge: Merge<'_, T>,
) -> impl Future<Output = Step> + Send {
    let window = get_window(exchange.comm());
    sendrecv_parts(exchange, data, list_parts::<T>(peer, sent), list_parts::<T>(peer, received), window, merge)
}
