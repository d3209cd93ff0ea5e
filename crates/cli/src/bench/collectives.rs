//! The work of the collective cases. `benches/peer.c` does the same with MPI.

use std::mem::take;

use rankwire::Result;
use rankwire::prelude::*;

use super::cases::{Case, FILL, Payload, Row, Value};
use super::timing::complete;

/// One rank's buffers. Those that a case does not use are empty.
pub(super) struct Buffers<T> {
    mine: Vec<u8>,
    all: Vec<u8>,
    slots: Vec<u8>,
    counts: Vec<usize>,
    blocks: Vec<Vec<u8>>,
    values: Vec<T>,
}

impl<T: Value> Buffers<T> {
    pub fn new(comm: &Comm, Row { case, bytes, payload, .. }: Row) -> Self {
        use Case::*;
        let (size, count, at_root) = (comm.size(), bytes / size_of::<T>(), comm.rank() == 0);
        let owned = payload == Payload::Owned;
        let all = match case {
            Alltoall | Allgather => true,
            Gather | Scatter | Scatterv => at_root,
            Gatherv => at_root && !owned,
            Alltoallv | Allgatherv => !owned,
            _ => false,
        };
        let count = match case {
            Reduce | Allreduce | AllreduceInPlace | Scan | ExclusiveScan => count,
            ReduceScatter => count.next_multiple_of(size),
            _ => 0,
        };
        Buffers {
            mine: vec![FILL; if case.has_blocks() || case == Broadcast { bytes } else { 0 }],
            all: vec![FILL; if all { bytes * size } else { 0 }],
            slots: vec![FILL; if case == Alltoallv && !owned { bytes * size } else { 0 }],
            counts: vec![bytes; size],
            blocks: vec![vec![FILL; if case == Alltoallv && owned { bytes } else { 0 }]; size],
            values: vec![T::ONE; count],
        }
    }

    pub async fn repeat(&mut self, comm: &Comm, row: Row, repetitions: usize) -> Result<()> {
        let (Buffers { mine, all, slots, counts, blocks, values }, owned) = (self, row.payload == Payload::Owned);
        macro_rules! repeat {
            ($operation:expr $(=> $kept:ident)?) => {
                for _ in 0..repetitions {
                    $(*$kept =)? complete!(row.blocking, $operation)?;
                }
            };
        }
        match row.case {
            Case::Barrier => repeat!(comm.barrier()),
            Case::Broadcast => repeat!(comm.broadcast(mine, 0)),
            Case::Reduce => repeat!(comm.reduce(values, T::SUM, 0)),
            Case::Allreduce => repeat!(comm.allreduce(take(values), T::SUM) => values),
            Case::AllreduceInPlace => repeat!(comm.allreduce_in_place(values, T::SUM)),
            Case::ReduceScatter => repeat!(comm.reduce_scatter(values, T::SUM)),
            Case::Scan => repeat!(comm.scan(values, T::SUM)),
            Case::ExclusiveScan => repeat!(comm.exclusive_scan(values, T::SUM, T::ONE)),
            Case::Gather => repeat!(comm.gather(mine, all, 0)),
            Case::Scatter => repeat!(comm.scatter(all, mine, 0)),
            Case::Allgather => repeat!(comm.allgather(mine, all)),
            Case::Alltoall => repeat!(comm.alltoall(take(all)) => all),
            Case::Gatherv if !owned => repeat!(comm.gatherv_into(mine, all, counts, 0)),
            Case::Scatterv if !owned => repeat!(comm.scatterv_into(all, counts, mine, 0)),
            Case::Allgatherv if !owned => repeat!(comm.allgatherv_into(mine, all, counts)),
            Case::Alltoallv if !owned => repeat!(comm.alltoallv_into(all, counts, slots, counts)),
            Case::Alltoallv => repeat!(comm.alltoallv(take(blocks)) => blocks),
            Case::Gatherv => {
                for _ in 0..repetitions {
                    complete!(row.blocking, comm.gatherv(&mut mine.clone(), 0))?;
                }
            }
            Case::Scatterv => {
                for _ in 0..repetitions {
                    blocks
                        .iter_mut()
                        .zip(all.chunks(row.bytes.max(1)))
                        .for_each(|(block, data)| *block = data.to_vec());
                    *mine = complete!(row.blocking, comm.scatterv(blocks, 0))?;
                }
            }
            Case::Allgatherv => {
                for _ in 0..repetitions {
                    *mine = complete!(row.blocking, comm.allgatherv(take(mine)))?.swap_remove(comm.rank());
                }
            }
            _ => unreachable!("it is not a collective"),
        }
        Ok(())
    }
}
