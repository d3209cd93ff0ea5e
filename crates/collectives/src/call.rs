//! What every collective has in common: its place in the order, and the check that the ranks agree.
//!
//! Every message carries the call's signature, and for calls that match by order the engine does the rest. A call with
//! an id also sends the bare signature to its parent in the [`Tree`], and has its children's checked in the background.
//! So whichever two calls get mixed, the lowest edge on which they meet finds it out.
//!
//! Collective messages are exempt from the budget, so a rank that only sends could run ahead and fill the others'
//! memory. Every [`PERIOD`] bytes, a one-way collective therefore waits until its neighbours in the tree have called
//! it.

use rankwire_core::{Comm, Error, Exchange, Op, Operation, Peer, Rank, Result, Signature, Step};

use crate::flow::await_token;
use crate::tree::Tree;

/// How many bytes of one-way collectives a rank may be ahead of a neighbour, besides the call that it is in.
const PERIOD: usize = 1 << 20;
/// How many short calls make a period: within a process, and between processes, whose rings hold fewer.
const CALLS: (usize, usize) = (1024, 256);
/// What a waiting message costs besides its payload, which counts when every rank sends to one.
const ENVELOPE: usize = 128;

/// A call whose arguments were refused. If they were on every rank, the communicator is none the worse.
const INVALID: Operation = Operation::new("a collective with invalid arguments");

/// A communicator, and perhaps an operation id.
#[derive(Clone, Copy, Debug)]
pub struct Scope<'a> {
    pub(crate) comm: &'a Comm,
    pub(crate) id: Option<i32>,
}

impl<'a> Scope<'a> {
    /// The collectives of `comm` that match by order.
    #[inline(always)]
    pub(crate) fn ordered(comm: &'a Comm) -> Scope<'a> {
        Scope { comm, id: None }
    }

    /// Begins a collective in which no rank can run ahead of those that it sends to.
    #[inline(always)]
    pub(crate) fn begin(self, signature: Signature) -> Step<Exchange<'a>> {
        let exchange = Exchange::begin(self.comm, self.id, signature)?;
        if self.id.is_none() { Ok(exchange) } else { send_signatures(exchange, false) }
    }

    /// Begins a collective whose arguments may have been found invalid.
    pub(crate) fn begin_checked(self, signature: Result<Signature>) -> Step<Exchange<'a>> {
        self.begin(signature.or_else(|error| self.refuse(error))?)
    }

    /// Begins a collective with a root, in which a rank may send `bytes` and hear nothing. It sets `must_pace` if the
    /// call must start with [`keep_pace`].
    #[inline(always)]
    pub(crate) fn begin_rooted(
        self,
        signature: Signature,
        root: Peer,
        bytes: usize,
        must_pace: &mut bool,
    ) -> Step<Exchange<'a>> {
        self.check_root(root)?;
        self.set_pace(Exchange::begin(self.comm, self.id, signature.with_root(root))?, root, bytes, must_pace)
    }

    /// The second half of [`begin_rooted`](Self::begin_rooted).
    #[inline(always)]
    pub(crate) fn set_pace(
        self,
        exchange: Exchange<'a>,
        root: Peer,
        bytes: usize,
        must_pace: &mut bool,
    ) -> Step<Exchange<'a>> {
        let call = if self.comm.endpoint().settings().one_process { PERIOD / CALLS.0 } else { PERIOD / CALLS.1 };
        *must_pace = root != Peer::Null && exchange.is_due(bytes.saturating_add(call), PERIOD);
        if *must_pace || self.id.is_some() { send_signatures(exchange, *must_pace) } else { Ok(exchange) }
    }

    /// Refuses a call's arguments. The call still takes its place, so that ranks which went ahead are not left waiting.
    #[cold]
    pub(crate) fn refuse<T>(self, error: Error) -> Step<T> {
        if let Ok(mut exchange) = self.begin(Signature::new(&INVALID)) {
            exchange.finish(Ok(()))?;
        }
        Err(error.into())
    }

    #[inline(always)]
    pub(crate) fn check_root(self, root: Peer) -> Step {
        match root {
            Peer::Rank(rank) if rank >= self.comm.size() => {
                self.refuse(Error::InvalidRank { rank, size: self.comm.size() })
            }
            _ => Ok(()),
        }
    }

    /// The operation that a user gets.
    #[inline(always)]
    pub(crate) fn op<T, F: Future<Output = Step<T>>>(self, future: F) -> Op<'a, impl Future<Output = Result<T>>> {
        self.comm.create_collective(future)
    }
}

/// Sends a call's bare signatures, if it must keep pace or has an id.
#[inline(never)]
fn send_signatures(mut exchange: Exchange<'_>, must_pace: bool) -> Step<Exchange<'_>> {
    let (tree, rank) = (Tree::new(exchange.comm().size()), exchange.comm().rank());
    let result = match must_pace {
        true => neighbours(exchange.comm()).try_for_each(|neighbour| exchange.send_signature(neighbour)),
        false => tree
            .parent(rank)
            .map_or(Ok(()), |parent| exchange.send_signature(parent))
            .and_then(|()| tree.children(rank, tree.leaves).try_for_each(|child| exchange.expect_signature(child))),
    };
    if result.is_err() {
        exchange.finish(result)?;
    }
    Ok(exchange)
}

/// Whether the sender of one of a call's `blocks`, whose length only its two ends know, waits until it is received.
#[inline]
pub(crate) fn needs_receipt<T>(exchange: &Exchange<'_>, len: usize, blocks: usize) -> bool {
    exchange.is_sampled((len * size_of::<T>() + ENVELOPE).saturating_mul(blocks), PERIOD)
}

/// The children come first, so that waiting for the parent never holds up the check of their signatures.
fn neighbours(comm: &Comm) -> impl Iterator<Item = Rank> + Send {
    let tree = Tree::new(comm.size());
    tree.children(comm.rank(), tree.leaves).chain(tree.parent(comm.rank()))
}

/// Waits for the signatures that the neighbours sent when they made the call, whether or not they have polled it.
pub(crate) async fn keep_pace(exchange: &Exchange<'_>) -> Step {
    for neighbour in neighbours(exchange.comm()) {
        await_token(exchange, neighbour).await?;
    }
    Ok(())
}
