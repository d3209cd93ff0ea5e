//! Runs the selected algorithm for a reduce to one rank. The others' values stay as they are.

use rankwire_core::{Element, Exchange, Rank, Step};

use crate::algorithms::{binomial_tree, hierarchical, recursive_halving};
use crate::layout::Layout;
use crate::operator::Operator;
use crate::selection::{Algorithm, Collective, select_algorithm};

#[inline]
pub(crate) async fn reduce<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    root: Rank,
) -> Step {
    match select_algorithm(Collective::Reduce, size_of_val(values), Layout::of(exchange.comm())) {
        Algorithm::BinomialTree => binomial_tree::reduce(exchange, values, op, root).await,
        Algorithm::BinomialTreeSegmented => Box::pin(binomial_tree::reduce_segmented(exchange, values, op, root)).await,
        Algorithm::RecursiveHalving => Box::pin(recursive_halving::reduce(exchange, values, op, root)).await,
        algorithm => {
            Box::pin(hierarchical::reduce(exchange, values, op, root, algorithm == Algorithm::HierarchicalLong)).await
        }
    }
}
