//! A process's worker, and its stream to and from each remote process. A connection's id is its process's index.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rankwire_core::transport::Limits;
use rankwire_core::{Buffer, Error, Rank, Result};
use rankwire_network::{Backend, ConnectionError, ConnectionId, PollScope, Pools, Receiver};

use crate::address::PeerAddress;
use crate::exit_monitor::ExitMonitor;
use crate::reassembler::Reassembler;
use crate::send_queue::SendQueue;
use crate::worker::{Arrival, Endpoint, Worker};

/// The most calls that take in what a failed peer had sent, before its failure is reported.
const MAX_DRAIN_COUNT: usize = 4096;
/// How long a process that is leaving waits for the ends of its streams to reach the peers, and how often it polls.
const LINGER_TIMEOUT: Duration = Duration::from_millis(200);
const LINGER_POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Another process of the job.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a> {
    /// Its index in the job.
    pub index: usize,
    /// The rank by which errors name it.
    pub first_rank: Rank,
    /// Its [`Worker::get_address`]. UCX does not check addresses, so it must come from a process that is trusted.
    pub address: &'a [u8],
}

#[derive(Default)]
struct Link {
    /// `None` once it is closed, and for a process that is not a [`Remote`].
    endpoint: Option<Endpoint>,
    send_queue: SendQueue,
    reassembler: Reassembler,
    /// The network layer has opened or accepted it.
    is_announced: bool,
    /// It is in `busy_links`.
    is_listed: bool,
    /// The next poll reports it.
    send_error: Option<String>,
    /// The clause that errors about it end with if its UCX version differs: the failure's, or else the advice's.
    version_mismatch: String,
}

/// The UCX back end of one process.
pub struct Ucx {
    /// First, so that it is dropped before the links, whose memory it may be using.
    worker: Worker,
    links: Vec<Link>,
    /// The links that wait for UCX to complete something.
    busy_links: VecDeque<ConnectionId>,
    arrivals: VecDeque<Arrival>,
    exit_monitor: ExitMonitor,
}

impl Ucx {
    /// Creates an endpoint to each of the `remotes`, which must list the process with `local_index` in turn.
    pub fn new(mut worker: Worker, local_index: usize, remotes: &[Remote<'_>]) -> Result<Ucx> {
        let (local, mut exit_monitor) =
            (worker.get_peer_address()?, ExitMonitor::new(worker.open_event_descriptor()?)?);
        let mut links = Vec::new();
        for &Remote { index, first_rank, address } in remotes {
            let address = PeerAddress::decode(first_rank, address)?;
            let version_mismatch = local.describe_version_mismatch(&address, first_rank);
            // UCX does not check that the layouts of the segments match, and would write outside the peer's queue.
            if !version_mismatch.is_empty() && local.shares_memory_with(&address) {
                let problem = format_args!("UCX cannot connect different versions on one machine{version_mismatch}");
                return Err(Error::transport(problem));
            }
            if let Some(pidfd) = local.open_pidfd(&address) {
                exit_monitor.add_peer(index, pidfd)?;
            }
            let endpoint = worker.connect(first_rank, &address);
            let endpoint = Some(endpoint.map_err(|error| Error::transport(format_args!("{error}{version_mismatch}")))?);
            links.resize_with(links.len().max(index + 1), Link::default);
            links[index] =
                Link { endpoint, send_queue: SendQueue::new(local_index), version_mismatch, ..Link::default() };
        }
        Ok(Ucx { worker, links, busy_links: VecDeque::new(), arrivals: VecDeque::new(), exit_monitor })
    }

    #[inline]
    fn list_if_busy(&mut self, id: ConnectionId) {
        let link = &mut self.links[id];
        let is_open_and_busy = link.endpoint.is_some() && (!link.reassembler.is_empty() || link.send_error.is_some());
        if (is_open_and_busy || !link.send_queue.is_empty()) && !std::mem::replace(&mut link.is_listed, true) {
            self.busy_links.push_back(id);
        }
    }

    /// Drives the worker once, and passes on what has arrived. Returns whether anything happened.
    #[inline]
    fn receive_arrivals(&mut self, receiver: &mut impl Receiver) -> bool {
        let mut has_progressed = self.worker.progress();
        self.worker.take_arrivals(&mut self.arrivals);
        while let Some(arrival) = self.arrivals.pop_front() {
            has_progressed = true;
            let id = arrival.envelope.source as ConnectionId;
            let Some(link) = self.links.get_mut(id).filter(|link| link.endpoint.is_some()) else {
                self.worker.discard(arrival.data);
                continue;
            };
            if !std::mem::replace(&mut link.is_announced, true) {
                receiver.accept(id);
            }
            match link.reassembler.push(&mut self.worker, receiver, id, arrival) {
                Ok(()) => self.list_if_busy(id),
                Err(problem) => self.fail_link(receiver, id, &problem),
            }
        }
        has_progressed
    }

    /// Returns whether anything happened.
    fn advance_receives(&mut self, receiver: &mut impl Receiver, id: ConnectionId) -> bool {
        let link = &mut self.links[id];
        link.endpoint.is_some()
            && link.reassembler.advance(&mut self.worker, receiver, id).unwrap_or_else(|problem| {
                self.fail_link(receiver, id, &problem);
                true
            })
    }

    /// Returns whether anything happened.
    fn advance_link(&mut self, receiver: &mut impl Receiver, id: ConnectionId) -> bool {
        let has_received = self.advance_receives(receiver, id);
        let Link { endpoint, send_queue, send_error, is_listed, .. } = &mut self.links[id];
        *is_listed = false;
        let recycle = |buffer| receiver.get_pools().recycle(buffer);
        let outcome = match send_error.take() {
            Some(problem) => Err(problem),
            None => send_queue.advance(&mut self.worker, endpoint.as_ref(), recycle),
        };
        if let Err(problem) = &outcome {
            self.drain_and_fail_link(receiver, id, problem);
        }
        self.list_if_busy(id);
        has_received || outcome != Ok(false)
    }

    /// What a failed peer sent before may still be inside UCX.
    #[cold]
    fn drain_and_fail_link(&mut self, receiver: &mut impl Receiver, id: ConnectionId, problem: &str) {
        for _ in 0..MAX_DRAIN_COUNT {
            if self.links[id].endpoint.is_none() || !self.receive_arrivals(receiver) {
                break;
            }
        }
        self.advance_receives(receiver, id);
        self.fail_link(receiver, id, problem);
    }

    #[cold]
    fn fail_link(&mut self, receiver: &mut impl Receiver, id: ConnectionId, problem: &str) {
        if self.links[id].endpoint.is_some() {
            self.close(id);
            receiver.report_lost(id, &format!("UCX: {problem}{}", self.links[id].version_mismatch));
        }
    }
}

impl Backend for Ucx {
    const NAME: &str = "UCX";
    const LIMITS: Limits = Limits { inline: 8 << 10, chunk: 512 << 10 };
    const BATCH_LEN: usize = 32 << 10;
    const ENCRYPTED_PART_LEN: usize = 256 << 10;
    const IS_LAZY: bool = false;

    fn can_reach(&self, process: usize) -> bool {
        self.links.get(process).is_some_and(|link| link.endpoint.is_some())
    }

    fn connect(&mut self, process: usize) -> Result<ConnectionId, ConnectionError> {
        if !self.can_reach(process) {
            return Err(ConnectionError { description: "UCX has no endpoint to it".into(), is_refusal: true });
        }
        self.links[process].is_announced = true;
        Ok(process)
    }

    #[inline]
    fn can_send(&self, connection: ConnectionId) -> bool {
        self.links[connection].send_queue.has_room()
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, head: &[u8], body: Option<Buffer>, pools: &mut Pools) {
        let Link { endpoint: Some(to), send_queue, send_error: send_error @ None, .. } = &mut self.links[connection]
        else {
            return;
        };
        let mut outcome = send_queue.push(&mut self.worker, to, head, body);
        if outcome.is_ok() && !send_queue.is_empty() {
            outcome = send_queue.advance(&mut self.worker, Some(to), |buffer| pools.recycle(buffer)).map(drop);
        }
        *send_error = outcome.err();
        self.list_if_busy(connection);
    }

    #[inline]
    fn poll(&mut self, receiver: &mut impl Receiver, scope: PollScope) -> bool {
        let mut has_progressed = self.receive_arrivals(receiver);
        for _ in 0..self.busy_links.len() {
            has_progressed |= self.busy_links.pop_front().is_some_and(|id| self.advance_link(receiver, id));
        }
        if self.worker.take_faulted() {
            for id in 0..self.links.len() {
                if let Some(fault) = self.links[id].endpoint.as_ref().and_then(|it| self.worker.get_fault(it)) {
                    self.drain_and_fail_link(receiver, id, &fault);
                }
            }
            has_progressed = true;
        }
        if self.exit_monitor.is_check_due(scope) {
            for id in self.exit_monitor.take_exited_peers() {
                self.drain_and_fail_link(receiver, id, "the process has exited");
                has_progressed = true;
            }
        }
        has_progressed
    }

    #[inline]
    fn has_transfers(&self) -> bool {
        !self.busy_links.is_empty()
    }

    fn open_event_descriptor(&mut self) -> io::Result<Option<OwnedFd>> {
        self.exit_monitor.open_event_descriptor().map(Some)
    }

    fn arm(&mut self) -> bool {
        self.busy_links.iter().all(|&id| self.links[id].send_error.is_none()) && self.worker.arm()
    }

    fn close(&mut self, connection: ConnectionId) {
        let link = &mut self.links[connection];
        link.reassembler.abort(&mut self.worker);
        link.endpoint.take().into_iter().for_each(|endpoint| self.worker.force_close(endpoint));
    }

    fn describe_connection(&self, connection: ConnectionId) -> String {
        format!("process {connection}")
    }

    fn get_connect_advice(&self, process: usize) -> String {
        format!(
            "check that no firewall blocks UCX's ports, which UCX_TCP_PORT_RANGE selects, and that UCX_NET_DEVICES \
             names a network that joins the machines{}",
            self.links.get(process).filter(|link| link.endpoint.is_some()).map_or("", |link| &link.version_mismatch)
        )
    }
}

/// Shared memory and RDMA do not tell a peer that a worker has gone, so each open stream is ended explicitly.
impl Drop for Ucx {
    fn drop(&mut self) {
        let worker = &mut self.worker;
        let end_stream = |link: &mut Link| {
            let endpoint = link.endpoint.as_ref()?;
            link.send_queue.send_end(worker, endpoint).and_then(|()| worker.flush(endpoint)).ok()
        };
        let mut flushes: Vec<_> = self.links.iter_mut().filter_map(end_stream).collect();
        let start = Instant::now();
        while !flushes.is_empty() && start.elapsed() < LINGER_TIMEOUT {
            if !worker.progress() {
                std::thread::sleep(LINGER_POLL_INTERVAL);
            }
            flushes.retain_mut(|flush| worker.poll_request(flush).is_ok() && flush.is_some());
        }
        flushes.into_iter().for_each(|flush| worker.free_request(flush));
        worker.take_arrivals(&mut self.arrivals);
        self.arrivals.drain(..).for_each(|arrival| worker.discard(arrival.data));
        for id in 0..self.links.len() {
            self.close(id);
            self.links[id].send_queue.free_requests(&mut self.worker);
        }
    }
}
