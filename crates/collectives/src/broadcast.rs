//! Runs the selected algorithm for a broadcast.

use rankwire_core::{Element, Error, Exchange, Rank, Step};

use crate::algorithms::{Team, binomial_tree, hierarchical, pipeline};
use crate::call::needs_receipt;
use crate::layout::Layout;
use crate::selection::{Algorithm, Collective, select_algorithm};

#[inline]
pub(crate) async fn slice<T: Element>(exchange: &Exchange<'_>, buffer: &mut [T], root: Rank) -> Step {
    match select_algorithm(Collective::Broadcast, size_of_val(buffer), Layout::of(exchange.comm())) {
        Algorithm::BinomialTree => binomial_tree::broadcast(exchange, buffer, root).await,
        algorithm => Box::pin(run_boxed(algorithm, exchange, buffer, root)).await,
    }
}

/// The algorithms whose futures would make a short call's too large.
async fn run_boxed<T: Element>(algorithm: Algorithm, exchange: &Exchange<'_>, buffer: &mut [T], root: Rank) -> Step {
    let fanout = match algorithm {
        Algorithm::ChainPipeline => 1,
        Algorithm::BinaryTreePipeline => 2,
        _ => return hierarchical::broadcast(exchange, buffer, root, algorithm == Algorithm::HierarchicalLong).await,
    };
    pipeline::broadcast(exchange, buffer, &pipeline::Edges::new(Team::of_all(exchange), root, fanout)).await
}

/// Sets the length of a vector to one that another rank has named.
pub(crate) fn resize<T: Element>(values: &mut Vec<T>, len: usize) -> Step {
    if len > values.capacity() {
        let refused = |()| Error::other(format!("no memory for {len} elements of {}", T::DATATYPE));
        *values = bytemuck::allocation::try_zeroed_vec(len).map_err(refused)?;
    }
    values.resize(len, T::zeroed());
    Ok(())
}

pub(crate) async fn vec<T: Element>(exchange: &Exchange<'_>, values: &mut Vec<T>, root: Rank) -> Step {
    let mut len = [values.len()];
    slice(exchange, &mut len, root).await?;
    resize(values, len[0])?;
    slice(exchange, values, root).await?;
    if needs_receipt::<T>(exchange, values.len(), 1) {
        binomial_tree::acknowledge(exchange, root).await?;
    }
    Ok(())
}
