//! The receiver's side of [external payloads](crate::types::external), and receives into external memory.

use std::future::poll_fn;

use super::Comm;
use super::destination::Owned;
use super::op::Op;
use super::receive::{Progress, Receive};
use super::step::StepLimit;
use crate::progress::Locked;
use crate::protocol::Id;
use crate::protocol::{Body, ReassemblyBuffer, Stage};
use crate::sync::SingleCopyTransfer;
use crate::types::external::{ExternalTarget, ImportProgress, Reference};
use crate::{Buffer, Element, Endpoint, Error, Result, Source, Status, Tag};

impl Comm {
    /// Receives a message of any length into `target`, which is untouched by the null process. Cancel-safe, and an
    /// error of the target's leaves the message in the mailbox.
    #[doc(hidden)]
    pub fn recv_external<T: Element, X: ExternalTarget>(
        &self,
        target: X,
        from: Source,
        tag: Option<Tag>,
    ) -> Op<'_, impl Future<Output = Result<(X, Status)>> + Send> {
        let receive = Receive::post(self, self.pattern(from, tag), T::DATATYPE, Owned::default());
        Op::new(self, ExternalReceive { receive, target: Some(target) }.run())
    }
}

struct ExternalReceive<'a, X: ExternalTarget> {
    receive: Receive<'a, Owned<u8>>,
    /// `None` once the receive has completed.
    target: Option<X>,
}

/// What the target is given next.
enum Work {
    Import(Reference, ImportProgress),
    Write { offset: usize, chunk: Buffer },
}

/// The message that `receive` has matched, with its body in parts.
fn get_parts<'a>(engine: &'a mut Locked<'_>, receive: Id) -> Option<(Id, &'a mut ReassemblyBuffer)> {
    let Stage::Matched(message) = engine.protocol.receives[receive].stage else { return None };
    Some((message, engine.protocol.messages[message].split_into_parts()))
}

impl<X: ExternalTarget> ExternalReceive<'_, X> {
    async fn run(mut self) -> Result<(X, Status)> {
        loop {
            let status = poll_fn(|cx| self.receive.advance(StepLimit::Peek, Some(cx.waker()))).await?;
            let (Progress::Posted(id), Some(target)) = (&self.receive.progress, &mut self.target) else {
                return Ok((self.take_target(), status));
            };
            let (id, comm) = (*id, self.receive.comm);
            let Some((status, work)) = take_work(comm, id) else { continue };
            let byte_count = status.count * status.datatype.size();
            let outcome = match &work {
                Work::Import(reference, progress) => target.import(byte_count, reference, progress).await,
                Work::Write { offset, chunk } => target.write(byte_count, *offset, chunk).map(|()| true),
            };
            if finish_work(comm, id, work, outcome)? {
                self.receive.progress = Progress::Done;
                return Ok((self.take_target(), status));
            }
        }
    }

    fn take_target(&mut self) -> X {
        self.target.take().expect("a receive completes once")
    }
}

fn take_work(comm: &Comm, receive: Id) -> Option<(Status, Work)> {
    let mut engine = comm.lock();
    let (message, parts) = get_parts(&mut engine, receive)?;
    // A sender whose single-copy transfer nobody accepts sends chunks instead.
    parts.chunks.retain_mut(|chunk| chunk.lease_mut::<SingleCopyTransfer>().is_none());
    let work = match &parts.reference {
        Some(reference) => Work::Import(reference.clone(), parts.import_progress.get_or_insert_default().clone()),
        None if parts.is_lost => return None,
        None if parts.chunks.is_empty() && !parts.complete => return None,
        None => Work::Write { offset: parts.taken, chunk: parts.chunks.pop_front().unwrap_or_default() },
    };
    parts.is_being_copied = true;
    Some((comm.status(engine.protocol.envelope(message)), work))
}

/// Notes the outcome of `work`. Returns whether that has completed the receive.
fn finish_work(comm: &Comm, receive: Id, work: Work, outcome: Result<bool>) -> Result<bool> {
    let mut engine = comm.lock();
    // A descriptor is valid only while its sender lives.
    engine.drain();
    // The sender may have cancelled or failed meanwhile, and the receive may have matched another message.
    let Some((message, parts)) = get_parts(&mut engine, receive).filter(|(_, parts)| parts.is_being_copied) else {
        return Ok(false);
    };
    parts.is_being_copied = false;
    let is_whole = match (work, outcome) {
        (Work::Write { chunk, .. }, Ok(_)) => {
            parts.taken += chunk.len();
            parts.complete && parts.chunks.is_empty()
        }
        (Work::Write { mut chunk, .. }, Err(error)) => {
            chunk.release();
            parts.chunks.push_front(chunk);
            return Err(error);
        }
        // Its sender is ending, and has begun to send chunks.
        (Work::Import(..), _) if parts.reference.is_none() => false,
        (Work::Import(..), Err(error)) => return Err(error),
        (Work::Import(..), Ok(true)) => true,
        (Work::Import(Reference::Local(_), _), Ok(false)) => {
            return Err(Error::invalid("the message is in external memory of another kind"));
        }
        (Work::Import(Reference::Remote(..), _), Ok(false)) => {
            engine.protocol.fetch_chunks(message);
            false
        }
    };
    if is_whole {
        engine.protocol.finish(receive);
        engine
            .protocol
            .consume_with_reference(message)
            .into_iter()
            .for_each(|export| engine.protocol.send_release(export));
    }
    Ok(is_whole)
}

/// Puts back what the target has taken. The inner receive then cancels as any other.
impl<X: ExternalTarget> Drop for ExternalReceive<'_, X> {
    fn drop(&mut self) {
        let (&Progress::Posted(id), Some(target)) = (&self.receive.progress, &mut self.target) else { return };
        let comm = self.receive.comm;
        let taken = get_parts(&mut comm.lock(), id).map_or(0, |(_, parts)| {
            parts.is_being_copied = true;
            parts.taken
        });
        let prefix = (taken > 0).then(|| target.read_prefix(taken));
        if let Some(Err(error)) = &prefix {
            comm.abandon(format_args!("could not put back a message whose receive was cancelled: {error}"));
        }
        let mut engine = comm.lock();
        let Some((message, parts)) = get_parts(&mut engine, id).filter(|(_, parts)| parts.is_being_copied) else {
            return;
        };
        parts.is_being_copied = false;
        match prefix {
            Some(Ok(prefix)) => {
                parts.taken = 0;
                parts.chunks.push_front(Buffer::from_vec(prefix));
            }
            Some(Err(_)) => {
                // No receive can start on a poisoned communicator, and none that is posted may get the remainder.
                engine.protocol.finish(id);
                engine.protocol.messages[message].disown();
                self.receive.progress = Progress::Done;
            }
            None => {}
        }
    }
}

/// A reference that a collective has received. Dropping it lets the sender reuse the payload's memory.
pub struct Import {
    reference: Reference,
    export: Option<(Endpoint, (u32, u32))>,
}

impl Import {
    /// The reference.
    pub fn get_reference(&self) -> &Reference {
        &self.reference
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some((endpoint, export)) = &self.export {
            endpoint.0.lock().protocol.send_release(*export);
        }
    }
}

impl Receive<'_, Owned<u8>> {
    /// Completes a receive that has peeked at its message, if that is a reference.
    pub(super) fn take_import(&mut self) -> Option<Import> {
        let (&Progress::Posted(id), mut engine) = (&self.progress, self.comm.lock()) else { return None };
        let Stage::Matched(message) = engine.protocol.receives[id].stage else { return None };
        let Body::Chunked(parts) = &engine.protocol.messages[message].body else { return None };
        let reference = parts.reference.clone()?;
        engine.protocol.finish(id);
        self.progress = Progress::Done;
        let export = engine.protocol.consume_with_reference(message).map(|export| (self.comm.endpoint.clone(), export));
        Some(Import { reference, export })
    }
}
