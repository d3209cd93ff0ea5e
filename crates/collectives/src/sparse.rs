//! Blocks of any length between listed peers.

use rankwire_core::{
    Buffer, Comm, Element, Error, Exchange, Operation, Peer, Rank, Result, Signature, Step, stable_hash,
};

use crate::agree;
use crate::call::Scope;
use crate::start::{map_output, start_owned};

const SPARSE_ALLTOALL: Operation = Operation::synchronizing("sparse_alltoall");

/// This rank's term of a sum that is zero if every edge is listed at both of its ends.
pub(crate) fn edge_balance(comm: &Comm, sources: &[Peer], destinations: impl Iterator<Item = Peer>) -> Result<u64> {
    let edge = |from: Rank, to: Rank| stable_hash(&[from as u64, to as u64]);
    let check = |peer: Peer| peer.rank().map(|rank| comm.group().world_rank(rank).map(|_| rank));
    let outgoing = destinations.filter_map(check).map(|to| Ok(edge(comm.rank(), to?)));
    let incoming = sources.iter().copied().filter_map(check).map(|from| Ok(edge(from?, comm.rank()).wrapping_neg()));
    outgoing.chain(incoming).try_fold(0u64, |sum, term: Result<u64>| Ok(sum.wrapping_add(term?)))
}

/// The inner error is the same on every rank, and does the communicator no harm.
pub(crate) async fn check_edges(exchange: &Exchange<'_>, balance: u64) -> Step<Step> {
    let problem = "the ranks' lists disagree: each destination must list the sender as a source, as many times";
    let sum = agree::reduce(exchange, balance, u64::wrapping_add).await?;
    Ok(if sum == 0 { Ok(()) } else { Err(Error::invalid(problem).into()) })
}

pub(crate) fn alltoall<'a, T: Element>(
    scope: Scope<'a>,
    outgoing: Vec<(Peer, Vec<T>)>,
    sources: Vec<Peer>,
) -> impl Future<Output = Step<Vec<Vec<T>>>> + Send + 'a {
    let balance = edge_balance(scope.comm, &sources, outgoing.iter().map(|(to, _)| *to));
    let begun =
        scope.begin_checked(balance.clone().map(|_| Signature::new(&SPARSE_ALLTOALL).with_datatype(T::DATATYPE)));
    let started = start_owned!(begun, |exchange| match check_edges(exchange, balance.unwrap_or_default()).await {
        Ok(Ok(())) => move_blocks(exchange, outgoing, &sources).await.map(Ok),
        other => other.map(|checked| checked.map(|()| Vec::new())),
    });
    map_output(started, |blocks| blocks)
}

/// Gives the blocks away, and returns one from each source: an empty one from the null process.
pub(crate) async fn move_blocks<T: Element>(
    exchange: &Exchange<'_>,
    outgoing: Vec<(Peer, Vec<T>)>,
    sources: &[Peer],
) -> Step<Vec<Vec<T>>> {
    for (to, block) in outgoing {
        to.rank().map_or(Ok(()), |to| exchange.send_buffer::<T>(Buffer::from_vec(block), to))?;
    }
    let mut incoming = Vec::with_capacity(sources.len());
    for source in sources {
        incoming.push(match *source {
            Peer::Rank(from) => exchange.recv_buffer::<T>(from).await?.into_vec(),
            Peer::Null => Vec::new(),
        });
    }
    Ok(incoming)
}
