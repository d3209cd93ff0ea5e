//! Splits a communicator by colour.
//!
//! Rank 0 sorts the members and hands the result down the tree as runs of evenly spaced ranks. So rows, columns and
//! blocks take a few words each, where an allgather would give every rank a list of all.

use rankwire_core::{Comm, Exchange, Step, stable_hash};

use crate::agree;

/// A colour, then the first rank, the step (which may wrap) and the length.
type Run = [u64; 4];

pub(crate) async fn split(exchange: &Exchange<'_>, colour: Option<usize>, key: i64) -> Step<Option<Comm>> {
    let (comm, name, colour) = (exchange.comm(), exchange.name(), colour.map(|colour| colour as u64));
    let entry = colour.map(|colour| [colour, key as u64 ^ 1 << 63, comm.rank() as u64]);
    let entries = agree::collect(exchange, Vec::from_iter(entry)).await?;
    let runs = agree::spread(exchange, entries.map(runs), |runs, _| runs.clone()).await?;
    let Some(colour) = colour else { return Ok(None) };
    let members = runs.into_iter().filter(|run| run[0] == colour).flat_map(|[_, first, step, len]| {
        (0..len).map(move |place| first.wrapping_add(place.wrapping_mul(step)) as usize)
    });
    Ok(Some(comm.derive(comm.group().include(members)?, stable_hash(&[name, colour]), false)?))
}

fn runs(mut entries: Vec<[u64; 3]>) -> Vec<Run> {
    entries.sort_unstable();
    let mut runs = Vec::<Run>::new();
    for [colour, _, rank] in entries {
        match runs.last_mut().filter(|run| run[0] == colour) {
            Some([_, first, step, len @ 1]) => (*step, *len) = (rank.wrapping_sub(*first), 2),
            Some([_, first, step, len]) if first.wrapping_add(len.wrapping_mul(*step)) == rank => *len += 1,
            _ => runs.push([colour, rank, 0, 1]),
        }
    }
    runs
}
