//! Runs the selected algorithm for a prefix reduction. A rank's result is that of the [`Tree`](crate::tree::Tree) with
//! the later ranks cut away, so the last rank's scan has the bits of an allreduce.

use rankwire_core::{Element, Exchange, Step};

use crate::algorithms::{chain, recursive_doubling};
use crate::layout::Layout;
use crate::operator::Operator;
use crate::selection::{Algorithm, Collective, select_algorithm};

/// If `is_exclusive`, a rank's own values are left out, and rank 0's stay as they are.
#[inline]
pub(crate) async fn scan<T: Element, O: Operator<T>>(
    exchange: &Exchange<'_>,
    values: &mut [T],
    op: &O,
    is_exclusive: bool,
) -> Step {
    match select_algorithm(Collective::Scan, values.len() * size_of::<O::Partial>(), Layout::of(exchange.comm())) {
        Algorithm::Chain => chain::scan(exchange, values, op, is_exclusive).await,
        Algorithm::ChainPipeline => Box::pin(chain::scan_pipelined(exchange, values, op, is_exclusive)).await,
        _ => Box::pin(recursive_doubling::scan(exchange, values, op, is_exclusive)).await,
    }
}
