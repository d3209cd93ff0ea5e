//! A communicator in which each rank lists its neighbours, and the collectives between those.

use std::ops::Deref;
use std::sync::Arc;

use rankwire_core::{Comm, Element, Error, Exchange, Op, Operation, Peer, Result, Signature, Step};

use crate::call::{Scope, needs_receipt};
use crate::start::{map_output, start_on_slices, start_owned};
use crate::{flow, sparse};

const GRAPH: Operation = Operation::synchronizing("graph");
const NEIGHBOUR_ALLGATHER: Operation = Operation::new("neighbour_allgather");
const NEIGHBOUR_ALLTOALL: Operation = Operation::new("neighbour_alltoall");
const NEIGHBOUR_ALLTOALLV: Operation = Operation::new("neighbour_alltoallv");

/// How many pieces of each block are on their way at a time.
const PIPELINE_DEPTH: usize = 2;

/// A communicator in which each rank has lists of neighbours. It dereferences to its [`Comm`].
///
/// In the neighbourhood collectives each neighbour has a slot, in the order of its list. A null neighbour keeps its
/// slot, which is neither sent nor written.
#[derive(Clone, Debug)]
pub struct Graph {
    comm: Comm,
    neighbours: Arc<Neighbours>,
}

#[derive(Debug)]
struct Neighbours {
    sources: Vec<Peer>,
    destinations: Vec<Peer>,
    /// Blocks between two ranks match in the order sent. In a grid the block for the right goes before the one for
    /// the left, so that if both go to one rank, it takes the first as coming from its left.
    is_grid: bool,
}

pub(crate) fn graph(
    comm: &Comm,
    sources: Vec<Peer>,
    destinations: Vec<Peer>,
) -> impl Future<Output = Step<Graph>> + Send {
    let balance = sparse::edge_balance(comm, &sources, destinations.iter().copied());
    let begun = Scope::ordered(comm).begin_checked(balance.clone().map(|_| Signature::new(&GRAPH)));
    let started = start_owned!(begun, |exchange| {
        sparse::check_edges(exchange, balance.unwrap_or_default()).await.map(|checked| {
            let comm = exchange.comm();
            checked?;
            Ok(Graph::new(comm.derive(comm.group().clone(), exchange.name(), false)?, sources, destinations, false))
        })
    });
    map_output(started, |graph| graph)
}

impl Graph {
    pub(super) fn new(comm: Comm, sources: Vec<Peer>, destinations: Vec<Peer>, is_grid: bool) -> Graph {
        Graph { comm, neighbours: Arc::new(Neighbours { sources, destinations, is_grid }) }
    }

    /// The neighbours that this rank receives from.
    pub fn sources(&self) -> &[Peer] {
        &self.neighbours.sources
    }

    /// The neighbours that this rank sends to.
    pub fn destinations(&self) -> &[Peer] {
        &self.neighbours.destinations
    }

    /// Sends `data` to each destination, and fills one equal slot of `slots` from each source
    /// (`MPI_Neighbor_allgather`).
    pub fn neighbour_allgather<'a, T: Element>(
        &'a self,
        data: &'a [T],
        slots: &'a mut [T],
    ) -> Op<'a, impl Future<Output = Result<()>> + Send> {
        self.start_on_slots(&NEIGHBOUR_ALLGATHER, data, Ok(BlockLayout { len: data.len(), stride: 0 }), slots)
    }

    /// Sends one equal block of `blocks` to each destination, and fills one equal slot of `slots` from each source
    /// (`MPI_Neighbor_alltoall`).
    pub fn neighbour_alltoall<'a, T: Element>(
        &'a self,
        blocks: &'a [T],
        slots: &'a mut [T],
    ) -> Op<'a, impl Future<Output = Result<()>> + Send> {
        let layout =
            compute_slot_len(blocks.len(), self.destinations().len()).map(|len| BlockLayout { len, stride: len });
        self.start_on_slots(&NEIGHBOUR_ALLTOALL, blocks, layout, slots)
    }

    /// Gives each destination its block, of any length, and returns one from each source
    /// (`MPI_Neighbor_alltoallv`). A null source's is empty.
    pub fn neighbour_alltoallv<T: Element>(
        &self,
        blocks: Vec<Vec<T>>,
    ) -> Op<'_, impl Future<Output = Result<Vec<Vec<T>>>> + Send> {
        let signature = match (blocks.len(), self.destinations().len()) {
            (count, expected) if count == expected => {
                Ok(Signature::new(&NEIGHBOUR_ALLTOALLV).with_datatype(T::DATATYPE))
            }
            (count, expected) => Err(Error::invalid(format_args!("{count} blocks for {expected} neighbours"))),
        };
        let (begun, neighbours) = (Scope::ordered(self).begin_checked(signature), self.neighbours.clone());
        self.create_collective(start_owned!(begun, |exchange| neighbours.move_blocks(exchange, blocks).await))
    }

    fn start_on_slots<'a, T: Element>(
        &'a self,
        operation: &'static Operation,
        blocks: &'a [T],
        layout: Result<BlockLayout>,
        slots: &'a mut [T],
    ) -> Op<'a, impl Future<Output = Result<()>> + Send> {
        let checked = layout.and_then(|layout| Ok((layout, compute_slot_len(slots.len(), self.sources().len())?)));
        let ((layout, slot_len), neighbours) = (checked.clone().unwrap_or_default(), self.neighbours.clone());
        let begun =
            Scope::ordered(self).begin_checked(checked.map(|_| Signature::new(operation).with_datatype(T::DATATYPE)));
        let call = start_on_slices!(begun, [blocks], slots, [], |exchange| {
            neighbours.exchange_slots(exchange, blocks, layout, slots, slot_len).await
        });
        self.create_collective(map_output(call, |_| Ok(())))
    }
}

/// Where each destination's block is in a slice.
#[derive(Clone, Copy, Default)]
struct BlockLayout {
    len: usize,
    stride: usize,
}

impl Neighbours {
    async fn move_blocks<T: Element>(&self, exchange: &Exchange<'_>, mut blocks: Vec<Vec<T>>) -> Step<Vec<Vec<T>>> {
        let sent_lens: Vec<usize> = blocks.iter().map(Vec::len).collect();
        let outgoing = self.in_sending_order().map(|(slot, to)| (to, std::mem::take(&mut blocks[slot]))).collect();
        let incoming = sparse::move_blocks(exchange, outgoing, &self.sources).await?;
        self.exchange_receipts::<T>(exchange, |slot| sent_lens[slot], |slot| incoming[slot].len()).await?;
        Ok(incoming)
    }

    async fn exchange_slots<T: Element>(
        &self,
        exchange: &Exchange<'_>,
        blocks: &[T],
        layout: BlockLayout,
        slots: &mut [T],
        slot_len: usize,
    ) -> Step {
        // The same piece of every block leaves together, a little ahead of the pieces that are received.
        let mut pieces = flow::split_terminated::<T>(layout.len);
        let mut send_pieces = |count| {
            pieces.by_ref().take(count).try_for_each(|piece| {
                let mut real = self.in_sending_order().filter_map(|(slot, to)| Some((slot, to.rank()?)));
                real.try_for_each(|(slot, to)| exchange.send(&blocks[slot * layout.stride..][piece.range.clone()], to))
            })
        };
        send_pieces(PIPELINE_DEPTH)?;
        for piece in flow::split_terminated::<T>(slot_len) {
            for (slot, from) in self.sources.iter().enumerate() {
                if let Peer::Rank(from) = *from {
                    exchange.recv(&mut slots[slot * slot_len..][piece.range.clone()], from).await?;
                }
            }
            send_pieces(1)?;
        }
        send_pieces(usize::MAX)?;
        self.exchange_receipts::<T>(exchange, |_| layout.len, |_| slot_len).await
    }

    /// In a graph a rank may only send. About once a mebibyte it then waits for the receiver, whose memory that bounds.
    async fn exchange_receipts<T>(
        &self,
        exchange: &Exchange<'_>,
        get_sent_len: impl Fn(usize) -> usize,
        get_received_len: impl Fn(usize) -> usize,
    ) -> Step {
        if self.is_grid {
            return Ok(());
        }
        for (slot, source) in self.sources.iter().enumerate() {
            if let Some(source) = source.rank().filter(|_| needs_receipt::<T>(exchange, get_received_len(slot), 1)) {
                exchange.send_signature(source)?;
            }
        }
        for (slot, destination) in self.destinations.iter().enumerate() {
            if let Some(destination) =
                destination.rank().filter(|_| needs_receipt::<T>(exchange, get_sent_len(slot), 1))
            {
                flow::await_token(exchange, destination).await?;
            }
        }
        Ok(())
    }

    fn in_sending_order(&self) -> impl Iterator<Item = (usize, Peer)> {
        (0..self.destinations.len())
            .map(|slot| slot ^ usize::from(self.is_grid))
            .map(|slot| (slot, self.destinations[slot]))
    }
}

fn compute_slot_len(len: usize, neighbours: usize) -> Result<usize> {
    match len.is_multiple_of(neighbours) {
        true => Ok(len / neighbours.max(1)),
        false => {
            Err(Error::invalid(format_args!("cannot cut {len} elements into equal slots for {neighbours} neighbours")))
        }
    }
}

impl Deref for Graph {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.comm
    }
}
