//! Allgather round a ring. One segment of every block goes round at a time, so that it is read from memory once.

use rankwire_core::{Element, Step};

use super::team::{Offsets, Team};
use crate::flow;
use crate::selection::SEGMENT_BYTES;

/// Member `i`'s block goes to `offsets(i)..offsets(i + 1)`. With no `block`, this member's is already there.
pub(crate) async fn allgather<T: Element>(
    team: Team<'_>,
    block: Option<&[T]>,
    all: &mut [T],
    offsets: Offsets<'_>,
) -> Step {
    let (Team { exchange, index, size, .. }, segment_len) = (team, flow::count_elements::<T>(SEGMENT_BYTES));
    let [previous_index, next_index] = [(index + size - 1) % size, (index + 1) % size];
    let [previous, next] = [team.get_rank(previous_index), team.get_rank(next_index)];
    let max_block_len = (0..size).map(|owner| offsets(owner + 1) - offsets(owner)).max().unwrap_or(0);
    // Enough segments to keep a short ring busy.
    let round_len = segment_len * flow::get_window(exchange.comm()).div_ceil(size);
    let overwrite = flow::select_overwrite(exchange.comm(), size_of_val(all));
    // Blocks that run out early hold nobody back, so each round is then acknowledged.
    let is_uneven = max_block_len * size != all.len();
    for round_start in (0..max_block_len).step_by(round_len) {
        for owner in (0..size).map(|hops| (index + size - hops) % size) {
            if is_uneven && owner == previous_index && round_start > 0 {
                flow::await_token(exchange, next).await?;
            }
            let block_start = offsets(owner);
            let end = offsets(owner + 1).min(block_start + round_start + round_len);
            for start in (block_start + round_start..end).step_by(segment_len) {
                let segment = &mut all[start..end.min(start + segment_len)];
                if owner == index {
                    let source = block.map(|block| &block[start - block_start..][..segment.len()]);
                    (size > 1).then(|| exchange.send(source.unwrap_or(segment), next)).transpose()?;
                    source.inspect(|source| flow::apply_merge(overwrite, segment, source));
                } else if owner == next_index {
                    flow::recv_merging(exchange, segment, previous, overwrite).await?;
                } else {
                    flow::relay_message(exchange, segment, [previous, next], overwrite).await?;
                }
            }
        }
        if is_uneven {
            exchange.send_signature(previous)?;
        }
    }
    if is_uneven { flow::await_token(exchange, next).await } else { Ok(()) }
}
