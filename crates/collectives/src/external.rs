//! Collectives on data outside host memory, for the crate that owns that memory.
//!
//! An [`ExternalCall`] has the signature of the host's call, so any rank may make that one instead. The ranks
//! [negotiate](ExternalCall::negotiate), and then all use their owner's algorithm or all use the host's.

use rankwire_core::{Comm, Element, Error, Exchange, Peer, Rank, Step};

use crate::algorithms::shared_memory;
use crate::api::{ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCE_SCATTER, get_signature};
use crate::call::{Scope, keep_pace};
use crate::operator::{Max, Operator, get_operator_id};
use crate::{allgather, allreduce, alltoall, broadcast, counts};

/// The rank that collects the proposals.
const COORDINATOR: Rank = 0;

/// The first byte of the coordinator's messages, which must not be empty.
const QUERY: u8 = 0;
const HOST_VERDICT: u8 = 1;
const OWNER_VERDICT: u8 = 2;

/// Which collective a call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the method of `Collectives` with that name")]
pub enum Collective {
    Allreduce,
    Broadcast(Peer),
    ReduceScatter,
    Allgather,
    Alltoall,
}

/// One rank's part in a collective on external data.
pub struct ExternalCall<'a> {
    /// The call's channel, which the caller finishes.
    pub exchange: Exchange<'a>,
    collective: Collective,
    must_keep_pace: bool,
}

impl<'a> ExternalCall<'a> {
    /// Takes the next position in the order of `comm`'s collectives, for `len` elements. A collective that reduces
    /// nothing takes any function as `op`.
    pub fn begin<T: Element>(comm: &'a Comm, collective: Collective, len: usize, op: &impl Operator<T>) -> Step<Self> {
        let (scope, mut must_keep_pace) = (Scope::ordered(comm), false);
        let check_blocks = |name| counts::check_equal(scope, name, len, len / comm.size());
        let signature = match collective {
            Collective::Allreduce => get_signature::<T>(&ALLREDUCE, len),
            Collective::Allgather => get_signature::<T>(&ALLGATHER, len),
            Collective::ReduceScatter => {
                check_blocks("reduce_scatter").map(|()| get_signature::<T>(&REDUCE_SCATTER, len))?
            }
            Collective::Alltoall => check_blocks("alltoall").map(|()| get_signature::<T>(&ALLTOALL, len))?,
            Collective::Broadcast(root) => {
                scope.check_root(root).map(|()| get_signature::<T>(&BROADCAST, len).with_root(root))?
            }
        };
        let mut exchange = Exchange::begin_negotiating(comm, signature.with_operator(get_operator_id(op)))?;
        if let Collective::Broadcast(root) = collective {
            exchange = scope.set_pace(exchange, root, len * size_of::<T>(), &mut must_keep_pace)?;
        }
        Ok(Self { exchange, collective, must_keep_pace })
    }

    /// Gives every rank the verdict that `decide` makes of all the ranks' non-empty proposals, on one of them. It is
    /// `None` if a rank has made the host's call.
    pub async fn negotiate(
        &self,
        proposal: Vec<u8>,
        decide: impl FnOnce(&[Vec<u8>]) -> Vec<u8>,
    ) -> Step<Option<Vec<u8>>> {
        let (exchange, comm) = (&self.exchange, self.exchange.comm());
        if self.must_keep_pace {
            keep_pace(exchange).await?;
        }
        if comm.rank() != COORDINATOR {
            exchange.send_proposal(proposal, COORDINATOR)?;
            loop {
                match exchange.recv_proposal(COORDINATOR).await?.as_deref() {
                    Some([QUERY]) => {}
                    Some([OWNER_VERDICT, verdict @ ..]) => return Ok(Some(verdict.to_vec())),
                    _ => return Ok(None),
                }
            }
        }
        // Only a rank that is asked can decline.
        (1..comm.size()).try_for_each(|rank| exchange.send_proposal(vec![QUERY], rank))?;
        let (mut proposals, mut proposers) = (vec![proposal], Vec::with_capacity(comm.size()));
        for rank in 1..comm.size() {
            if let Some(proposal) = exchange.recv_proposal(rank).await? {
                proposals.push(proposal);
                proposers.push(rank);
            }
        }
        let verdict = (proposals.len() == comm.size()).then(|| decide(&proposals));
        let message = verdict.as_ref().map_or(vec![HOST_VERDICT], |verdict| [&[OWNER_VERDICT], &verdict[..]].concat());
        proposers.into_iter().try_for_each(|rank| exchange.send_proposal(message.clone(), rank))?;
        Ok(verdict)
    }

    /// Waits for all ranks.
    pub async fn wait_for_all(&self) -> Step {
        allreduce::barrier(&self.exchange).await
    }

    /// Waits for all ranks, and returns whether `is_true` holds on any.
    pub async fn is_true_on_any_rank(&self, is_true: bool) -> Step<bool> {
        let mut flag = [u8::from(is_true)];
        allreduce::in_place(&self.exchange, &mut flag, &Max).await.map(|()| flag[0] != 0)
    }

    /// Runs the host's algorithm on this rank's `values`, and returns its result. Only reductions use `op`.
    pub async fn run_on_host<T: Element>(&self, mut values: Vec<T>, op: &impl Operator<T>) -> Step<Vec<T>> {
        let (exchange, comm, len) = (&self.exchange, self.exchange.comm(), values.len());
        let block_len = len / comm.size();
        match self.collective {
            Collective::Allreduce if allreduce::uses_shared_memory(comm, size_of_val(&*values)) => {
                return shared_memory::allreduce(exchange, values, op).await;
            }
            Collective::Allreduce => allreduce::in_place(exchange, &mut values, op).await?,
            Collective::Broadcast(Peer::Null) => {}
            Collective::Broadcast(Peer::Rank(root)) => broadcast::slice(exchange, &mut values, root).await?,
            Collective::ReduceScatter => {
                allreduce::reduce_scatter(exchange, &mut values, &|rank| rank * block_len, op).await?;
                values.drain(..comm.rank() * block_len);
                values.truncate(block_len);
            }
            Collective::Allgather => {
                let mut all = Vec::new();
                broadcast::resize(
                    &mut all,
                    len.checked_mul(comm.size()).ok_or(Error::invalid("the result is too long"))?,
                )?;
                return allgather::slices(exchange, &values, &mut all, |rank| rank * len).await.map(|()| all);
            }
            Collective::Alltoall if alltoall::uses_shared_memory(comm, block_len * size_of::<T>()) => {
                return shared_memory::alltoall(exchange, values).await;
            }
            Collective::Alltoall => alltoall::in_place(exchange, &mut values).await?,
        }
        Ok(values)
    }
}
