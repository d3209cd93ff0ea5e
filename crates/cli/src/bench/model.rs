//! The work of the cases beyond plain collectives. `benches/peer.c` does the same with MPI.

use std::hint::black_box;

use rankwire::prelude::*;
use rankwire::{Cartesian, Result, Window};

use super::cases::{Case, FILL, Row};
use super::timing::complete;

/// What a case sets up in its first repetition, which is not timed.
#[derive(Default)]
pub(super) struct Model {
    data: Vec<f64>,
    slots: Vec<f64>,
    window: Option<Window<f64>>,
    ring: Option<Cartesian>,
}

impl Model {
    pub async fn repeat(&mut self, comm: &Comm, row: Row, repetitions: usize) -> Result<()> {
        let (blocking, next) = (row.blocking, (comm.rank() + 1) % comm.size());
        let count = row.bytes / 8 * if row.case == Case::Neighbours { 2 } else { 1 };
        let Model { data, slots, window, ring } = self;
        [&mut *data, &mut *slots].into_iter().for_each(|buffer| buffer.resize(count, FILL.into()));
        for _ in 0..repetitions {
            match (row.case, &mut *window, &*ring) {
                (Case::Split, ..) => drop(complete!(blocking, comm.split(comm.rank() % 2, 0))?),
                (Case::Shuffle, ..) => {
                    let shuffle = complete!(blocking, comm.shuffle(comm.size()))?;
                    for partition in 0..comm.size() {
                        complete!(blocking, shuffle.insert(partition, &[], &**data))?;
                    }
                    complete!(blocking, shuffle.finish())?;
                    complete!(blocking, shuffle.extract(comm.rank()))?
                        .try_for_each(|chunk| black_box(chunk).map(drop))?;
                }
                (Case::Neighbours, _, None) => *ring = Some(complete!(blocking, comm.cartesian([0], [true]))?),
                (Case::Neighbours, _, Some(ring)) => complete!(blocking, ring.neighbour_alltoall(data, slots))?,
                (_, None, _) => *window = Some(complete!(blocking, comm.window(data.clone()))?),
                (case, Some(window), _) => {
                    let mut epoch = if case == Case::Accumulate { window.epoch_with(Sum) } else { window.epoch() };
                    match case {
                        Case::Put => epoch.put(&**data, next, 0)?,
                        Case::Get => epoch.get(data, next, 0)?,
                        _ => epoch.accumulate(&**data, next, 0)?,
                    }
                    complete!(blocking, epoch.fence())?;
                }
            }
        }
        Ok(())
    }
}
