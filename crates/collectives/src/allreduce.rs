//! Runs the selected algorithm for an allreduce, a reduce-scatter or a barrier, which is an allreduce of nothing.

use rankwire_core::{Comm, Element, Exchange, Step};

use crate::algorithms::{Offsets, hierarchical, recursive_doubling, recursive_halving, star};
use crate::layout::Layout;
use crate::operator::{Max, Operator, Partials, merge};
use crate::selection::{Algorithm, Collective, get_core_width, select_algorithm};

#[inline]
pub(crate) async fn barrier(exchange: &Exchange<'_>) -> Step {
    let layout = Layout::of(exchange.comm());
    match select_algorithm(Collective::Allreduce, 0, layout) {
        Algorithm::RecursiveDoubling => recursive_doubling::barrier(exchange, get_core_width(layout)).await,
        algorithm => Box::pin(run_boxed::<u8, Max>(algorithm, exchange, &mut [], &Max)).await,
    }
}

/// Whether an allreduce that owns a vector of `bytes` runs in shared memory, and not [`in_place`].
#[inline]
pub(crate) fn uses_shared_memory(comm: &Comm, bytes: usize) -> bool {
    select_algorithm(Collective::AllreduceOwned, bytes, Layout::of(comm)) == Algorithm::SharedMemory
}

#[inline]
pub(crate) async fn in_place<T: Element, O: Operator<T>>(exchange: &Exchange<'_>, values: &mut [T], op: &O) -> Step {
    let (layout, count) = (Layout::of(exchange.comm()), values.len());
    let algorithm = select_algorithm(Collective::Allreduce, count * size_of::<O::Partial>(), layout);
    if algorithm != Algorithm::RecursiveDoubling {
        return Box::pin(run_boxed(algorithm, exchange, values, op)).await;
    }
    let (mut partials, mut scratch) = (Partials::new(), Partials::<T, O>::new());
    let combine = |local: &mut [O::Partial], received: &[O::Partial], side| merge(op, local, received, side);
    let core_width = get_core_width(layout);
    recursive_doubling::allreduce(exchange, partials.open(op, values), scratch.room(count), combine, core_width)
        .await?;
    partials.close(op, values, 0..count);
    Ok(())
}

/// The algorithms whose futures would make a short call's too large.
async fn run_boxed<T: Element, O: Operator<T>>(
    algorithm: Algorithm,
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
) -> Step {
    match algorithm {
        Algorithm::RecursiveHalving => recursive_halving::allreduce(exchange, values, op).await,
        Algorithm::Star => {
            let (count, mut partials, mut scratch) = (values.len(), Partials::new(), Partials::<T, O>::new());
            let combine = |local: &mut [O::Partial], received: &[O::Partial], side| merge(op, local, received, side);
            star::allreduce(exchange, partials.open(op, values), scratch.room(count), &combine).await?;
            partials.close(op, values, 0..count);
            Ok(())
        }
        _ => Box::pin(hierarchical::allreduce(exchange, values, op, algorithm == Algorithm::HierarchicalLong)).await,
    }
}

/// Leaves the result for `offsets(rank)..offsets(rank + 1)` in that part of each rank's `values`.
pub(crate) async fn reduce_scatter<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    offsets: Offsets<'_>,
    op: &O,
) -> Step {
    let bytes = values.len() * size_of::<O::Partial>();
    match select_algorithm(Collective::ReduceScatter, bytes, Layout::of(exchange.comm())) {
        Algorithm::RecursiveHalving => Box::pin(recursive_halving::reduce_scatter(exchange, values, offsets, op)).await,
        _ => in_place(exchange, values, op).await,
    }
}
