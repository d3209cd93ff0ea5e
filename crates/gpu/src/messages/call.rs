//! One rank's part in a collective on buffers.
//!
//! The ranks negotiate. If all are on GPUs of one machine, each sends a reference to its buffers to the *workers*, the
//! first rank on each GPU, and every worker runs one kernel over its share of them all. Otherwise, or if a worker
//! cannot reach them, the call takes the [host's route](super::host_route).

use std::sync::Arc;

use rankwire_collectives::Operator;
use rankwire_collectives::external::{Collective, ExternalCall};
use rankwire_core::{Element, Error, Import, Peer, Rank, Step};
use serde::{Deserialize, Serialize};

use super::arena::allocate_slot;
use super::import::{enable_access, is_visible, resolve_reference};
use super::kernels::{Launch, Operands};
use super::payload::DevicePayload;
use super::{queue_work, wait_until_idle};
use crate::buffer::Buffer;
use crate::context::Context;
use crate::error::Result;

#[derive(Serialize, Deserialize)]
enum Proposal {
    Device { gpu_uuid: [u8; 16] },
    Host,
    Failed(String),
}

#[derive(Serialize, Deserialize)]
enum Verdict {
    Device { workers: Vec<Rank> },
    Host,
    Failed(Rank, String),
}

fn decide(proposals: &[Vec<u8>]) -> Verdict {
    let (mut workers, mut uuids, mut needs_host) = (Vec::new(), Vec::new(), false);
    for (rank, proposal) in proposals.iter().enumerate() {
        match postcard::from_bytes(proposal) {
            Ok(Proposal::Failed(cause)) => return Verdict::Failed(rank, cause),
            Ok(Proposal::Device { gpu_uuid }) if uuids.contains(&gpu_uuid) => {}
            Ok(Proposal::Device { gpu_uuid }) if is_visible(gpu_uuid) => {
                workers.push(rank);
                uuids.push(gpu_uuid);
            }
            _ => needs_host = true,
        }
    }
    if needs_host { Verdict::Host } else { Verdict::Device { workers } }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("a vector takes any length")
}

pub(super) fn to_step<T>(result: Result<T>) -> Step<T> {
    result.map_err(|error| Box::new(error.into()))
}

pub(super) struct DeviceCall<'a, 'b> {
    pub(super) call: &'b ExternalCall<'a>,
    pub(super) context: &'static Context,
    pub(super) collective: Collective,
}

impl DeviceCall<'_, '_> {
    /// The outer error poisons the communicator. The inner one is known to every rank, and does not.
    pub(super) async fn run<T: Element, O: Operator<T>>(
        &self,
        input: Buffer<T>,
        op: O,
    ) -> Step<Result<Buffer<T>, Error>> {
        if self.collective == Collective::Broadcast(Peer::Null) {
            return Ok(Ok(input));
        }
        let launch = Launch::new(self.collective, input.len, &op, self.get_size());
        let output = self.prepare_output(&input).await;
        let proposal = match (&output, launch) {
            (Err(error), _) => Proposal::Failed(error.to_string()),
            (Ok(_), Some(_)) => Proposal::Device { gpu_uuid: self.context.uuid },
            (Ok(_), None) => Proposal::Host,
        };
        let verdict = self.call.negotiate(encode(&proposal), |proposals| encode(&decide(proposals))).await?;
        let has_only_buffers = verdict.is_some();
        let verdict = verdict.map_or(Ok(Verdict::Host), |bytes| postcard::from_bytes(&bytes)).map_err(Error::other)?;
        if let Verdict::Failed(rank, cause) = verdict {
            let echo = || Error::other(format!("rank {rank} could not take part in a collective: {cause}"));
            return Ok(Err(output.err().map_or_else(echo, Error::from)));
        }
        let output = to_step(output)?;
        let operands = Operands { input: input.memory.clone(), output: output.memory.clone() };
        if let (Verdict::Device { workers }, Some(launch)) = (verdict, launch)
            && self.run_on_devices(launch, &workers, &operands).await?
        {
            return Ok(Ok(output));
        }
        Box::pin(self.run_on_host(&input, &output, op, has_only_buffers)).await?;
        Ok(Ok(output))
    }

    fn get_rank(&self) -> Rank {
        self.call.exchange.comm().rank()
    }

    pub(super) fn get_size(&self) -> usize {
        self.call.exchange.comm().size()
    }

    pub(super) fn reads_input(&self) -> bool {
        !matches!(self.collective, Collective::Broadcast(root) if root != Peer::Rank(self.get_rank()))
    }

    pub(super) fn writes_output(&self) -> bool {
        self.collective != Collective::Broadcast(Peer::Rank(self.get_rank()))
    }

    /// The buffer for the result. Neither it nor the input has queued work afterwards.
    async fn prepare_output<T: Element>(&self, input: &Buffer<T>) -> Result<Buffer<T>> {
        input.memory.check_context(self.context)?;
        wait_until_idle(&input.memory).await?;
        let len = match self.collective {
            Collective::Allreduce | Collective::Broadcast(_) => return Ok(input.share()),
            Collective::ReduceScatter => input.len / self.get_size(),
            Collective::Allgather => input.len.saturating_mul(self.get_size()),
            Collective::Alltoall => input.len,
        };
        let output = queue_work(self.context, |stream| stream.allocate(len))?;
        wait_until_idle(&output.memory).await.map(|()| output)
    }

    /// Returns `false` on every rank, with no buffer changed, if a worker cannot reach them all.
    async fn run_on_devices(&self, launch: Launch, workers: &[Rank], own: &Operands) -> Step<bool> {
        let exchange = &self.call.exchange;
        // No other GPU is given access to a pool: on some drivers, peer copies into it then write nothing.
        let is_staged = !exchange.comm().endpoint().settings().one_process || workers.len() > 1;
        let payload = match is_staged {
            true => to_step(self.stage(own).await)?,
            false => DevicePayload::new(vec![own.input.clone(), own.output.clone()], &[], exchange.comm().endpoint()),
        };
        workers.iter().try_for_each(|&worker| exchange.send_reference(payload.clone(), worker))?;

        // Declared before the operands, so that a cancelled call releases them only once its kernel has ended.
        let mut imports = Vec::new();
        let mut share = None;
        if let Some(index) = workers.iter().position(|&worker| worker == self.get_rank()) {
            for rank in 0..self.get_size() {
                imports.push(exchange.recv_reference(rank).await?);
            }
            let (kernel, operands) = (to_step(launch.get_kernel(self.context).await)?, self.resolve(&imports, own));
            share = Some(operands.map(|operands| (index, kernel, operands)));
        }
        if self.call.is_true_on_any_rank(matches!(share, Some(None))).await? {
            return Ok(false);
        }
        if let Some((index, kernel, operands)) = share.flatten() {
            // SAFETY: `resolve` has checked the sizes and the access, and no rank uses its buffers during the call.
            let queue = |stream: &mut _| unsafe { launch.queue(stream, &kernel, &operands, (index, workers.len())) };
            to_step(queue_work(self.context, queue))?;
            to_step(wait_until_idle(&operands[self.get_rank()].output).await)?;
        }
        drop(imports);
        self.call.wait_for_all().await?;

        if let (true, Some(result)) = (is_staged && self.writes_output(), payload.memories.last()) {
            to_step(queue_work(self.context, |stream| stream.copy_memory(result, &own.output)))?;
            to_step(wait_until_idle(&own.output).await)?;
        } else if !is_staged && !Arc::ptr_eq(&own.input, &own.output) {
            // A rank that cancelled after entering the barrier may have changed its input under the kernel.
            self.call.wait_for_all().await?;
        }
        Ok(true)
    }

    /// Copies the operands to the arena. If that has no room, the payload is empty, and no worker can resolve it.
    async fn stage(&self, own: &Operands) -> Result<Arc<DevicePayload>> {
        let distinct = [&own.input].into_iter().chain((!Arc::ptr_eq(&own.input, &own.output)).then_some(&own.output));
        let (memories, slots): (Vec<_>, Vec<_>) = queue_work(self.context, |stream| {
            let slots: Option<Vec<_>> = distinct.map(|it| allocate_slot(self.context, it.byte_count)).collect();
            if let (Some([(input, _), ..]), true) = (slots.as_deref(), self.reads_input()) {
                stream.copy_memory(&own.input, input)?;
            }
            Ok(slots.into_iter().flatten().unzip())
        })?;
        if let Some(input) = memories.first() {
            wait_until_idle(input).await?;
        }
        Ok(DevicePayload::new(memories, &slots, self.call.exchange.comm().endpoint()))
    }

    /// Every rank's operands, if this rank's GPU can use them and they are as long as its own.
    fn resolve(&self, imports: &[Import], own: &Operands) -> Option<Vec<Operands>> {
        let resolve_rank = |import: &Import| {
            let memories = resolve_reference(self.context, import.get_reference())?;
            let (input, output) = (memories.first()?.clone(), memories.last()?.clone());
            let fits = (input.byte_count, output.byte_count) == (own.input.byte_count, own.output.byte_count);
            (fits && enable_access(self.context, input.context)).then_some(Operands { input, output })
        };
        imports.iter().map(resolve_rank).collect()
    }
}
