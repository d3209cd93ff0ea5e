//! Runs the selected algorithm for an allgather.

use rankwire_core::{Element, Exchange, Rank, Step};

use crate::algorithms::{Team, hierarchical, linear, recursive_doubling, ring, star};
use crate::counts::Starts;
use crate::layout::Layout;
use crate::selection::{Algorithm, Collective, get_allgather_core_width, select_algorithm};

/// Rank `r`'s block goes to `offsets(r)..offsets(r + 1)`.
#[inline(always)]
pub(crate) async fn slices<T: Element>(
    exchange: &Exchange<'_>,
    block: &[T],
    all: &mut [T],
    offsets: impl Fn(Rank) -> usize + Sync,
) -> Step {
    match select_algorithm(Collective::Allgather, size_of_val(all), Layout::of(exchange.comm())) {
        Algorithm::Linear => linear::allgather(exchange, block, all, offsets).await,
        algorithm => Box::pin(run_boxed(algorithm, exchange, block, all, offsets)).await,
    }
}

/// The algorithms whose futures would make a short call's too large.
async fn run_boxed<T: Element>(
    algorithm: Algorithm,
    exchange: &Exchange<'_>,
    block: &[T],
    all: &mut [T],
    offsets: impl Fn(Rank) -> usize + Sync,
) -> Step {
    let (team, rank) = (Team::of_all(exchange), exchange.comm().rank());
    if algorithm == Algorithm::Ring {
        return ring::allgather(team, Some(block), all, &offsets).await;
    }
    if let Algorithm::HierarchicalShort | Algorithm::HierarchicalLong = algorithm {
        let is_long = algorithm == Algorithm::HierarchicalLong;
        return Box::pin(hierarchical::allgather(exchange, block, all, &offsets, is_long)).await;
    }
    all[offsets(rank)..offsets(rank + 1)].copy_from_slice(block);
    match algorithm {
        Algorithm::LinearSendRecv => {
            let peer = 1 - rank;
            exchange.sendrecv(block, peer, &mut all[offsets(peer)..offsets(peer + 1)], peer)?.await
        }
        Algorithm::Star => star::allgather(exchange, all, &offsets).await,
        _ => {
            let core_width = get_allgather_core_width(size_of_val(all), Layout::of(exchange.comm()));
            recursive_doubling::allgather(team, all, &offsets, core_width).await
        }
    }
}

/// Blocks of any size, whose lengths only their owners know.
pub(crate) async fn owned<T: Element>(exchange: &Exchange<'_>, block: Vec<T>) -> Step<Vec<Vec<T>>> {
    let (layout, size) = (Layout::of(exchange.comm()), exchange.comm().size());
    if select_algorithm(Collective::AllgatherOwned, size * size_of::<usize>(), layout) == Algorithm::Linear {
        return linear::allgather_owned(exchange, block).await;
    }
    let (mut counts, mut all) = (vec![0; size], Vec::new());
    slices(exchange, &[block.len()], &mut counts, |rank| rank).await?;
    let starts = Starts::new(&counts);
    crate::broadcast::resize(&mut all, starts.at(size))?;
    slices(exchange, &block, &mut all, |rank| starts.at(rank)).await?;
    Ok((0..size).map(|rank| all[starts.block(rank)].to_vec()).collect())
}
