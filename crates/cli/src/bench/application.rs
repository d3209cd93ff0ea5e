//! The application steps, in which a rank writes all that it sends and checks each cache line that it receives.
//! `benches/peer.c` does the same with MPI.

use std::time::{Duration, Instant};

use rankwire::prelude::*;
use rankwire::{Error, Rank, Result};

use super::cases::{Case, FILL, Row};
use super::timing::{Workload, complete};

const RIGHTWARD: Tag = Tag::new(0, 1);
const LEFTWARD: Tag = Tag::new(0, 2);
const ELEMENTS_PER_CACHE_LINE: usize = 64 / size_of::<f64>();
const COMPUTE_DURATION: Duration = Duration::from_micros(500);

/// One rank's buffers for one row.
pub(super) struct Application<'a> {
    comm: &'a Comm,
    row: Row,
    /// Counts on across timed runs, so that no step expects the values of an earlier one.
    step_index: usize,
    send_buffer: Vec<f64>,
    receive_buffer: Vec<f64>,
    /// The elements that this rank exchanges with each rank, in either direction.
    counts: Vec<usize>,
}

impl<'a> Application<'a> {
    pub fn new(comm: &'a Comm, row: Row) -> Self {
        let count = row.bytes / size_of::<f64>();
        let block_length = count.div_ceil(comm.size());
        let get_count = |peer| block_length - block_length * ((comm.rank() + peer) % 3) / 4;
        let counts: Vec<_> =
            if row.case == Case::AppAlltoallv { (0..comm.size()).map(get_count).collect() } else { Vec::new() };
        let (send_length, receive_length) = match row.case {
            Case::AppPingPong => (count, count),
            Case::AppHalo => (2 * count, 2 * count),
            Case::AppAllgather => (block_length, block_length * comm.size()),
            Case::AppAlltoallv => (counts.iter().sum(), counts.iter().sum()),
            _ => (0, count),
        };
        let [send_buffer, receive_buffer] = [send_length, receive_length].map(|length| vec![FILL.into(); length]);
        Application { comm, row, step_index: 0, send_buffer, receive_buffer, counts }
    }
}

impl Workload for Application<'_> {
    async fn repeat(&mut self, repetitions: usize) -> Result<()> {
        let Application { comm, row, step_index, send_buffer, receive_buffer, counts } = self;
        let (rank, size, blocking) = (comm.rank(), comm.size(), row.blocking);
        let steps = *step_index..*step_index + repetitions;
        *step_index = steps.end;
        for step in steps {
            let get_value = |source: Rank| (step * size + source) as f64;
            match row.case {
                Case::AppPingPong if rank > 1 => break,
                Case::AppPingPong => {
                    for source in 0..2 {
                        if source == rank {
                            send_buffer.fill(get_value(rank));
                            complete!(blocking, comm.send(send_buffer, 1 - rank, RIGHTWARD))?;
                        } else {
                            complete!(blocking, comm.recv(receive_buffer, source, RIGHTWARD))?;
                            check_cache_lines(receive_buffer, get_value(source))?;
                        }
                    }
                }
                Case::AppHalo => {
                    let (left, right, count) = ((rank + size - 1) % size, (rank + 1) % size, send_buffer.len() / 2);
                    let (to_right, to_left) = send_buffer.split_at_mut(count);
                    let (from_left, from_right) = receive_buffer.split_at_mut(count);
                    to_right.fill(get_value(rank));
                    to_left.fill(-get_value(rank));
                    complete!(blocking, comm.sendrecv(to_right, right, from_left, left, RIGHTWARD))?;
                    complete!(blocking, comm.sendrecv(to_left, left, from_right, right, LEFTWARD))?;
                    check_cache_lines(from_left, get_value(left))?;
                    check_cache_lines(from_right, -get_value(right))?;
                }
                Case::AppAllreduce | Case::AppUnevenArrival => {
                    if row.case == Case::AppUnevenArrival && step % size == rank {
                        let start = Instant::now();
                        while start.elapsed() < COMPUTE_DURATION {}
                    }
                    receive_buffer.fill(get_value(rank));
                    complete!(blocking, comm.allreduce_in_place(receive_buffer, Sum))?;
                    check_cache_lines(receive_buffer, (step * size * size + size * (size - 1) / 2) as f64)?;
                }
                Case::AppBroadcast => {
                    let root = step % size;
                    if rank == root {
                        receive_buffer.fill(get_value(root));
                    }
                    complete!(blocking, comm.broadcast(receive_buffer, root))?;
                    if rank != root {
                        check_cache_lines(receive_buffer, get_value(root))?;
                    }
                }
                Case::AppAllgather => {
                    let block_length = send_buffer.len();
                    send_buffer.fill(get_value(rank));
                    complete!(blocking, comm.allgather(send_buffer, receive_buffer))?;
                    for source in 0..size {
                        check_cache_lines(&receive_buffer[source * block_length..][..block_length], get_value(source))?;
                    }
                }
                Case::AppAlltoallv => {
                    let mut offset = 0;
                    for (destination, &count) in counts.iter().enumerate() {
                        send_buffer[offset..][..count].fill(get_value(rank) * size as f64 + destination as f64);
                        offset += count;
                    }
                    complete!(blocking, comm.alltoallv_into(send_buffer, counts, receive_buffer, counts))?;
                    offset = 0;
                    for (source, &count) in counts.iter().enumerate() {
                        let expected = get_value(source) * size as f64 + rank as f64;
                        check_cache_lines(&receive_buffer[offset..][..count], expected)?;
                        offset += count;
                    }
                }
                _ => unreachable!("the case is not an application step"),
            }
        }
        Ok(())
    }
}

/// Compares one element of each cache line with `expected`. A block need not be aligned, so the last element can be in
/// a cache line of its own.
fn check_cache_lines(block: &[f64], expected: f64) -> Result<()> {
    let is_wrong = |value: &&f64| **value != expected;
    match block.iter().step_by(ELEMENTS_PER_CACHE_LINE).find(is_wrong).or(block.last().filter(is_wrong)) {
        None => Ok(()),
        Some(value) => Err(Error::other(format!("received {value} in a block of {} × {expected}", block.len()))),
    }
}

#[cfg(test)]
mod tests {
    use super::check_cache_lines;

    #[test]
    fn a_stale_cache_line_is_detected_at_every_alignment() {
        assert!(check_cache_lines(&[1.0; 75], 1.0).is_ok());
        for misalignment in 0..8 {
            for line_index in 0..(75usize + misalignment).div_ceil(8) {
                let get_value = |index: usize| if (index + misalignment) / 8 == line_index { 0.0 } else { 1.0 };
                let block: Vec<f64> = (0..75).map(get_value).collect();
                assert!(check_cache_lines(&block, 1.0).is_err(), "line {line_index}, misalignment {misalignment}");
            }
        }
    }
}
