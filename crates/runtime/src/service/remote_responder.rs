//! A rank's side of the requests that came as frames.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use rankwire_core::{Comm, CommUsage, Rank, Result, Tag};
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use super::frame::{Frame, RemoteKind, RequestHeader};
use super::request::{Cancellation, SharedResponder, Slot};

const FRAME_TAG: Tag = Tag::new(0, 0);

/// By origin and id, each request that has not been answered: whether it is to all ranks, and its cancellation.
type Cancellations = FxHashMap<(Rank, u64), (bool, Weak<Cancellation>)>;

/// What the responders of one rank share.
pub(super) struct ControlChannel {
    pub comm: Comm,
    cancellations: Mutex<Cancellations>,
    /// Held while rank 0 forwards a request or its cancellation, so that no cancellation overtakes its request.
    forwarding: Mutex<()>,
    /// How many requests to all ranks this one has yet to forward or skip.
    pub unforwarded_count: watch::Sender<usize>,
}

impl ControlChannel {
    pub fn new(comm: Comm) -> ControlChannel {
        let (cancellations, forwarding, unforwarded_count) = Default::default();
        ControlChannel { comm, cancellations, forwarding, unforwarded_count }
    }

    /// Never waits. If `to` has ended, the receive from it reports that.
    pub fn send(&self, frame: &[u8], to: Rank) {
        drop(self.comm.try_send(frame, to, FRAME_TAG));
    }

    pub fn cancel(&self, origin: Rank, id: u64) {
        let cancellation = self.with_cancellations(|map| map.get(&(origin, id))?.1.upgrade());
        cancellation.inspect(|cancellation| cancellation.cancel());
    }

    pub fn send_to_all(&self, frame: &[u8], first_rank: Rank) {
        (first_rank..self.comm.size()).for_each(|rank| self.send(frame, rank));
    }

    /// Acts on a `Cancel` frame.
    pub fn cancel_and_forward(&self, origin: Rank, id: u64, is_group: bool) {
        let _forwarding = self.forwarding.lock();
        self.cancel(origin, id);
        if is_group && self.comm.rank() == 0 {
            self.send_to_all(&Frame::Cancel { origin, id, is_group }.encode(), 1);
        }
    }

    /// Cancels the requests that `is_lost` picks by their origin, and by whether they are to all ranks.
    pub fn cancel_all(&self, is_lost: impl Fn(Rank, bool) -> bool) {
        let find_lost = |map: &mut Cancellations| {
            map.iter().filter(|((origin, _), (is_group, _))| is_lost(*origin, *is_group)).map(|(key, _)| *key).collect()
        };
        self.with_cancellations::<Vec<_>>(find_lost).into_iter().for_each(|(origin, id)| self.cancel(origin, id));
    }

    fn with_cancellations<T>(&self, access: impl FnOnce(&mut Cancellations) -> T) -> T {
        access(&mut self.cancellations.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub(super) struct RemoteResponder<R> {
    channel: Arc<ControlChannel>,
    header: RequestHeader,
    pub deadline: Option<Instant>,
    encode_reply: fn(&R, &mut Vec<u8>) -> Result<()>,
    cancellation: Arc<Cancellation>,
    /// On rank 0, the encoded request to all ranks, until that is forwarded.
    unforwarded: Mutex<Option<Vec<u8>>>,
}

impl<R> RemoteResponder<R> {
    pub fn new(
        channel: Arc<ControlChannel>,
        header: RequestHeader,
        payload: &[u8],
        encode_reply: fn(&R, &mut Vec<u8>) -> Result<()>,
    ) -> Self {
        let cancellation = Arc::<Cancellation>::default();
        let is_group = matches!(header.kind, RemoteKind::Group { .. });
        if !matches!(header.kind, RemoteKind::Send) {
            channel.with_cancellations(|map| {
                map.insert((header.origin, header.id), (is_group, Arc::downgrade(&cancellation)))
            });
        }
        let must_forward = is_group && channel.comm.rank() == 0;
        channel.unforwarded_count.send_if_modified(|count| must_forward.then(|| *count += 1).is_some());
        let deadline = header.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let unforwarded = Mutex::new(must_forward.then(|| payload.to_vec()));
        RemoteResponder { channel, header, deadline, encode_reply, cancellation, unforwarded }
    }

    /// Passes the request to `forward` if it has not been forwarded. Returns whether it did.
    fn take_unforwarded(&self, forward: impl FnOnce(Vec<u8>)) -> bool {
        let payload = self.unforwarded.lock().unwrap_or_else(PoisonError::into_inner).take();
        payload.map(forward).inspect(|()| self.channel.unforwarded_count.send_modify(|count| *count -= 1)).is_some()
    }

    fn forward(&self, payload: Vec<u8>, epoch_id: u64) {
        let timeout: Option<Duration> = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let frame =
            [Frame::Request(RequestHeader { timeout, epoch_id, ..self.header.clone() }).encode(), payload].concat();
        self.channel.send_to_all(&frame, 1);
    }
}

impl<R> SharedResponder<R> for RemoteResponder<R> {
    fn get_slot(&self) -> Option<Slot> {
        if let RemoteKind::Group { slot, .. } = self.header.kind { Some(slot) } else { None }
    }

    fn begin(&self, epoch_id: u64, is_expired: bool) -> Option<u64> {
        let _forwarding = self.channel.forwarding.lock();
        let is_awaited = !is_expired && !self.cancellation.is_cancelled();
        let should_run = match self.header.kind {
            RemoteKind::Send => true,
            RemoteKind::Call => is_awaited,
            RemoteKind::Group { .. } if self.channel.comm.rank() > 0 => return Some(self.header.epoch_id),
            RemoteKind::Group { .. } => is_awaited && self.take_unforwarded(|payload| self.forward(payload, epoch_id)),
        };
        should_run.then_some(epoch_id)
    }

    fn respond(&self, rank: Rank, reply: Result<R>, usage: CommUsage) {
        let RequestHeader { origin, id, kind, .. } = self.header;
        self.channel.with_cancellations(|map| map.remove(&(origin, id)));
        let has_value = match kind {
            RemoteKind::Send => false,
            RemoteKind::Call => true,
            RemoteKind::Group { reply_count, .. } => rank < reply_count,
        };
        let is_final = self.take_unforwarded(drop);
        let encode = |error| Frame::Reply { id, error, has_value, usage, is_final }.encode();
        let mut frame = encode(None);
        let encoded = reply.and_then(|value| if has_value { (self.encode_reply)(&value, &mut frame) } else { Ok(()) });
        self.channel.send(&encoded.map_or_else(|error| encode(Some(error.into())), |()| frame), origin);
    }

    fn get_cancellation(&self) -> &Cancellation {
        &self.cancellation
    }

    fn expects_reply(&self) -> bool {
        !matches!(self.header.kind, RemoteKind::Send)
    }
}
