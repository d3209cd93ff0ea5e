//! Runs the selected algorithm for a gather or scatter. Blocks of unequal lengths always take the linear one.

use std::iter::repeat_n;

use rankwire_core::{Element, Exchange, Rank, Step};

use crate::algorithms::binomial_tree;
pub(crate) use crate::algorithms::linear::{
    Lengths, gather as gather_directly, gather_owned, scatter as scatter_directly, scatter_owned,
};
use crate::layout::Layout;
use crate::selection::{Algorithm, Collective, select_algorithm};

#[inline]
pub(crate) async fn gather<T: Element>(exchange: &Exchange<'_>, block: &[T], all: &mut [T], root: Rank) -> Step {
    let layout = Layout::of(exchange.comm());
    match select_algorithm(Collective::Gather, size_of_val(block), layout) {
        Algorithm::BinomialTree => Box::pin(binomial_tree::gather(exchange, block, all, root)).await,
        _ => gather_directly(exchange, block, all, repeat_n(block.len(), layout.size), root, Lengths::Agreed).await,
    }
}

#[inline]
pub(crate) async fn scatter<T: Element>(exchange: &Exchange<'_>, all: &[T], block: &mut [T], root: Rank) -> Step {
    let layout = Layout::of(exchange.comm());
    match select_algorithm(Collective::Gather, size_of_val(block), layout) {
        Algorithm::BinomialTree => Box::pin(binomial_tree::scatter(exchange, all, block, root)).await,
        _ => scatter_directly(exchange, all, repeat_n(block.len(), layout.size), block, root, Lengths::Agreed).await,
    }
}
