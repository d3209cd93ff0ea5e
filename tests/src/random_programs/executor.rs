//! Runs one rank's statements. An operation is created at its `Start`, and is not polled before its `Wait`.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use rankwire::prelude::*;
use rankwire::{Error, Rank, Result, Source, Status};

use super::model::Outcome;
use super::program::{
    Call, Collective, CollectiveKind, Message, Payload, Polling, Prelude, Program, Statement, Transfer,
};

const VIRTUAL_POLL_INTERVAL: Duration = Duration::from_micros(150);
/// How much longer than its longest possible message a receive's buffer is.
const SPARE_CAPACITY: usize = 3;

/// What an operation borrows.
#[derive(Default)]
struct Buffers {
    input: Vec<u8>,
    output: Vec<u8>,
    send_counts: Vec<usize>,
    receive_counts: Vec<usize>,
}

/// What an operation returns.
enum Completion {
    /// The result is in [`Buffers::output`].
    InBuffer,
    Returned(Vec<u8>),
    /// The message is in the vector, or else at the start of [`Buffers::output`].
    Received(Status, Option<Vec<u8>>),
    Split(Option<Comm>),
}

type Request<'a> = BoxFuture<'a, Result<Completion>>;

fn make_request<'a, T, E: Into<Error>>(
    operation: impl Future<Output = Result<T, E>> + Send + 'a,
    convert: fn(T) -> Completion,
) -> Request<'a>
where
    T: 'a,
{
    Box::pin(operation.map(move |result| result.map(convert).map_err(Into::into)))
}

impl Program {
    /// Runs this rank's statements, with `world` as the program's world, and checks the results against the model.
    /// No other message may use `world` meanwhile.
    pub async fn run(&self, world: &Comm) -> Result<()> {
        let outcomes = self.execute_statements(world).await?;
        self.check_outcomes(world.rank(), &outcomes).map_err(Error::other)
    }

    async fn execute_statements(&self, world: &Comm) -> Result<Vec<(usize, Outcome)>> {
        let statements = &self.statements[world.rank()];
        let get_started_index = |statement: &Statement| match *statement {
            Statement::Start(index) => Some(index),
            Statement::Wait(_) => None,
        };
        let started_indices: Vec<_> = statements.iter().filter_map(get_started_index).collect();
        let mut all_buffers: Vec<_> = started_indices.iter().map(|_| Buffers::default()).collect();
        let mut communicators = vec![OnceLock::new(); self.communicators.len()];
        communicators[0] = world.clone().into();

        let (mut requests, mut completions) = (HashMap::new(), HashMap::new());
        let mut unused_buffers = all_buffers.iter_mut();
        for &statement in statements {
            let (Statement::Start(index) | Statement::Wait(index)) = statement;
            let operation = self.operations[index];
            let add_context = |error: Error| Error::other(format!("#{index}: {error}"));
            if statement == Statement::Start(index) {
                let comm = communicators[operation.communicator_index].get().expect("its split has completed");
                let buffers = unused_buffers.next().expect("each start has its buffers");
                requests.insert(index, self.start_call(comm, operation.call, buffers).await.map_err(add_context)?);
                continue;
            }
            let request = requests.remove(&index).expect("a wait follows its start");
            let mut completion = request.await.map_err(add_context)?;
            if let (Completion::Split(comm), Call::Split { result_index, .. }) = (&mut completion, operation.call) {
                let actual = comm.as_ref().map(|comm| (comm.rank(), comm.size()));
                let expected = result_index.map(|result_index| &self.communicators[result_index]).and_then(|members| {
                    Some((members.iter().position(|&member| member == world.rank())?, members.len()))
                });
                if actual != expected {
                    return Err(Error::other(format!("#{index} gave rank and size {actual:?}, not {expected:?}")));
                }
                if let Some((result_index, comm)) = result_index.zip(comm.take()) {
                    communicators[result_index].get_or_init(|| comm);
                }
            }
            completions.insert(index, completion);
        }
        drop(requests);

        let make_outcome = |(index, Buffers { mut output, .. })| {
            let outcome = match completions.remove(&index).expect("each start has a wait") {
                Completion::InBuffer => Outcome { data: output, envelope: None },
                Completion::Returned(data) => Outcome { data, envelope: None },
                Completion::Received(status, data) => {
                    output.truncate(status.count);
                    Outcome { data: data.unwrap_or(output), envelope: Some((status.source, status.tag)) }
                }
                Completion::Split(_) => Outcome::default(),
            };
            (index, outcome)
        };
        Ok(started_indices.into_iter().zip(all_buffers).map(make_outcome).collect())
    }

    async fn start_call<'a>(&self, comm: &'a Comm, call: Call, buffers: &'a mut Buffers) -> Result<Request<'a>> {
        Ok(match call {
            Call::Send { transfer_index, message_index, payload } => {
                let transfer = &self.transfers[transfer_index];
                start_send(comm, transfer.messages[message_index], transfer.destination, payload, &mut buffers.input)
            }
            Call::Receive { transfer_index, payload, prelude } => {
                start_receive(comm, &self.transfers[transfer_index], payload, prelude, &mut buffers.output).await?
            }
            Call::Collective(collective) => start_collective(comm, collective, buffers),
            Call::Split { color, key, .. } => make_request(comm.split(color, key), Completion::Split),
        })
    }
}

fn start_send<'a>(
    comm: &'a Comm,
    message: Message,
    destination: Rank,
    payload: Payload,
    buffer: &'a mut Vec<u8>,
) -> Request<'a> {
    let (data, convert) = (message.make_data(), |()| Completion::InBuffer);
    match payload {
        Payload::Slice => {
            *buffer = data;
            make_request(comm.send(buffer, destination, message.tag), convert)
        }
        Payload::Vector => make_request(comm.send_vec(data, destination, message.tag), convert),
        Payload::SerdeValue => make_request(comm.send_value(&data, destination, message.tag), convert),
    }
}

async fn poll_until_found(
    comm: &Comm,
    polling: Polling,
    mut attempt: impl FnMut() -> Result<Option<Status>>,
) -> Result<Status> {
    let clock = &comm.endpoint().settings().clock;
    loop {
        match attempt()? {
            Some(status) => return Ok(status),
            None if clock.is_virtual() => clock.sleep(VIRTUAL_POLL_INTERVAL).await,
            None => {
                // This gives the core to other threads, but not this thread to other ranks.
                std::thread::yield_now();
                if polling == Polling::Yielding {
                    futures_lite::future::yield_now().await;
                }
            }
        }
    }
}

async fn start_receive<'a>(
    comm: &'a Comm,
    transfer: &Transfer,
    payload: Payload,
    prelude: Prelude,
    buffer: &'a mut Vec<u8>,
) -> Result<Request<'a>> {
    let (source, tag) = (transfer.source_pattern.map_or(ANY_SOURCE, Source::from), transfer.tag_pattern);
    if payload == Payload::Slice {
        let max_length = transfer.messages.iter().map(|message| message.length).max();
        *buffer = vec![0; max_length.unwrap_or(0) + SPARE_CAPACITY];
    }
    let probed = match prelude {
        Prelude::None => None,
        Prelude::Probe => Some(comm.probe(source, tag).await?),
        Prelude::TryProbeLoop(polling) => Some(poll_until_found(comm, polling, || comm.try_probe(source, tag)).await?),
        Prelude::TryRecvLoop(polling) => {
            let status = poll_until_found(comm, polling, || comm.try_recv(buffer, source, tag)).await?;
            return Ok(Box::pin(ready(Ok(Completion::Received(status, None)))));
        }
    };
    let (source, tag) = probed.map_or((source, tag), |status| (status.source.into(), status.tag));
    let request = match payload {
        Payload::Slice => make_request(comm.recv(buffer, source, tag), |status| Completion::Received(status, None)),
        Payload::Vector => {
            make_request(comm.recv_vec(source, tag), |(data, status)| Completion::Received(status, Some(data)))
        }
        Payload::SerdeValue => {
            make_request(comm.recv_value(source, tag), |(data, status)| Completion::Received(status, data))
        }
    };
    Ok(Box::pin(request.map(move |result| match (result?, probed) {
        (Completion::Received(status, _), Some(probed)) if status != probed => {
            Err(Error::other(format!("the probe gave {probed:?}, and the receive {status:?}")))
        }
        (completion, _) => Ok(completion),
    })))
}

fn start_collective<'a>(comm: &'a Comm, collective: Collective, buffers: &'a mut Buffers) -> Request<'a> {
    use CollectiveKind::*;
    let (Collective { kind, root, block_length, .. }, rank, size) = (collective, comm.rank(), comm.size());
    let Buffers { input, output, send_counts, receive_counts } = buffers;
    let blocks = collective.make_input_blocks(rank, size);
    *input = blocks.concat();
    *send_counts = blocks.iter().map(Vec::len).collect();
    *receive_counts = (0..size).map(|source| collective.get_block_length(source, rank)).collect();
    *output = match kind {
        Broadcast | Reduce | AllreduceInPlace | Scan | ExclusiveScan => std::mem::take(input),
        Scatter => vec![0; block_length],
        Gather if rank != root => Vec::new(),
        Gather | Allgather | AlltoallvInto => vec![0; receive_counts.iter().sum()],
        _ => Vec::new(),
    };
    let use_buffer = |()| Completion::InBuffer;
    let join_blocks = |blocks: Vec<Vec<u8>>| Completion::Returned(blocks.concat());
    match kind {
        Barrier => make_request(comm.barrier(), use_buffer),
        Broadcast => make_request(comm.broadcast(output, root), use_buffer),
        Reduce => make_request(comm.reduce(output, Sum, root), use_buffer),
        Allreduce => make_request(comm.allreduce(std::mem::take(input), Sum), Completion::Returned),
        AllreduceInPlace => make_request(comm.allreduce_in_place(output, Sum), use_buffer),
        ReduceScatter => make_request(comm.reduce_scatter(input, Sum), |block| Completion::Returned(block.to_vec())),
        Scan => make_request(comm.scan(output, Sum), use_buffer),
        ExclusiveScan => make_request(comm.exclusive_scan(output, Sum, 0), use_buffer),
        Gather => make_request(comm.gather(input, output, root), use_buffer),
        Scatter => make_request(comm.scatter(input, output, root), use_buffer),
        Allgather => make_request(comm.allgather(input, output), use_buffer),
        Allgatherv => make_request(comm.allgatherv(std::mem::take(input)), join_blocks),
        Alltoall => make_request(comm.alltoall(std::mem::take(input)), Completion::Returned),
        Alltoallv => make_request(comm.alltoallv(blocks), join_blocks),
        AlltoallvInto => make_request(comm.alltoallv_into(input, send_counts, output, receive_counts), use_buffer),
    }
}
