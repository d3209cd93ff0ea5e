//! Times messages and collectives on buffers, beside a copy on the device. The ranks come from the environment:
//! `RANKWIRE_RANKS=8 messages` for threads, `rankwire run -n 2 -- messages` for processes.

use std::process::ExitCode;
use std::time::Instant;

use rankwire_collectives::{Collectives, Sum};
use rankwire_core::{Comm, Error, Result, Tag};
use rankwire_gpu::{Buffer, Device};
use rankwire_numeric::{Float16, bf16};
use rankwire_runtime::World;

const TAG: Tag = Tag::new(0, 0);
const SIZES: [usize; 5] = [4 << 10, 100_000, 1 << 20, 23_000_000, 256 << 20];
const ROUND_COUNT: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    CopyAndWait,
    Send,
    SendOwned,
    Allreduce,
    Broadcast,
    ReduceScatter,
    Allgather,
    Alltoall,
}

struct Bench {
    comm: Comm,
    device: Device,
}

impl Bench {
    /// Runs `count` steps. A message goes to and fro between ranks 0 and 1, and each sends what it has received.
    async fn repeat(&self, step: Step, count: usize, mut buffer: Buffer<bf16>) -> Result<Buffer<bf16>> {
        let (Self { comm, device }, rank) = (self, self.comm.rank());
        if step == Step::CopyAndWait && rank == 0 {
            let copies = device.run(move |stream| {
                let mut copy = stream.zeros(buffer.len())?;
                (0..count).try_for_each(|_| stream.copy(&buffer, &mut copy).and_then(|()| stream.wait()))?;
                Ok(copy)
            });
            return Ok(copies.await?);
        }
        for index in 0..count {
            match step {
                Step::CopyAndWait => {}
                Step::Send | Step::SendOwned if rank > 1 => {}
                Step::Send if index % 2 == rank => device.send(comm, &buffer, 1 - rank, TAG).await?,
                Step::SendOwned if index % 2 == rank => {
                    device.send_owned(comm, buffer, 1 - rank, TAG).await?;
                    buffer = device.recv(comm, 1 - rank, TAG).await?.0;
                }
                Step::SendOwned => {
                    let (received, _) = device.recv::<bf16>(comm, 1 - rank, TAG).await?;
                    device.send_owned(comm, received, 1 - rank, TAG).await?;
                }
                Step::Send => buffer = device.recv(comm, 1 - rank, TAG).await?.0,
                Step::Allreduce => buffer = device.allreduce(comm, buffer, Sum).await?,
                Step::Broadcast => buffer = device.broadcast(comm, buffer, index % comm.size()).await?,
                Step::ReduceScatter => drop(device.reduce_scatter(comm, &buffer, Sum).await?),
                Step::Allgather => drop(device.allgather(comm, &buffer).await?),
                Step::Alltoall => buffer = device.alltoall(comm, &buffer).await?,
            }
        }
        Ok(buffer)
    }

    /// The median microseconds for a step, or for one message of it. `byte_count` is that of a rank's longest buffer.
    async fn time(&self, step: Step, byte_count: usize) -> Result<f64> {
        let (size, count) = (self.comm.size(), if byte_count > 2 << 20 { 6 } else { 30 });
        let len = byte_count / 2 / size * if step == Step::Allgather { 1 } else { size };
        // Small enough that the sums of a round stay finite.
        let pattern: Vec<_> = (1..=251).map(|index| bf16::nearest(f64::from(index) * 1e-30)).collect();
        let values: Vec<_> = pattern.iter().copied().cycle().take(len.min(1 << 19)).collect();
        let mut times = Vec::new();
        for _ in 0..=ROUND_COUNT {
            let bytes: Vec<u8> = bytemuck::cast_slice(&values).to_vec();
            let fill = move |_, chunk: &mut [u8]| {
                chunk.copy_from_slice(&bytes[..chunk.len()]);
                Ok(())
            };
            let buffer = self.device.run(move |stream| stream.upload_with(len, fill)).await?;
            self.comm.barrier().await?;
            let start = Instant::now();
            let buffer = self.repeat(step, count, buffer).await?;
            times.push(
                start.elapsed().as_secs_f64() * 1e6 / (count * if step == Step::SendOwned { 2 } else { 1 }) as f64,
            );
            self.comm.barrier().await?;
            let last = self.device.run(move |stream| {
                let mut last = [bf16::ZERO];
                stream.read_at(&buffer, len - 1, &mut last).map(|()| last[0])
            });
            if !last.await?.is_normal() {
                return Err(Error::other(format!("{step:?} of {byte_count} bytes gave a wrong result")));
            }
        }
        // The first round compiles the kernels and maps the memory.
        times[1..].sort_by(f64::total_cmp);
        Ok(times[1 + ROUND_COUNT / 2])
    }
}

async fn run(comm: Comm) -> Result<()> {
    use Step::*;
    if comm.size() < 2 {
        return Err(Error::other("the benchmark needs at least 2 ranks"));
    }
    let bench = Bench { device: Device::for_comm(&comm).await?, comm };
    let mut table = format!("{} ranks on {}\n{:14}", bench.comm.size(), bench.device.gpu(), "µs for bytes");
    table.extend(SIZES.map(|byte_count| format!("{byte_count:>11}")));
    for step in [CopyAndWait, Send, SendOwned, Allreduce, Broadcast, ReduceScatter, Allgather, Alltoall] {
        table += &format!("\n{:14}", format!("{step:?}"));
        for byte_count in SIZES {
            table += &format!("{:11.1}", bench.time(step, byte_count).await?);
        }
    }
    if bench.comm.rank() == 0 {
        println!("{table}");
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = World::from_env().and_then(|world| world.run(run));
    outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS)
}
