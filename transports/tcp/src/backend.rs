//! A process's listener and connections, under one epoll instance.

use std::io;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rankwire_core::transport::Limits;
use rankwire_core::{Buffer, Result};
use rankwire_network::{Backend, ConnectionError, ConnectionId, PollScope, Pools, Receiver};
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::io::Errno;
use slab::Slab;

use crate::socket::{SOCKET_FLAGS, Socket, describe_error};

/// The listener's value in epoll events. A connection's is its id.
const LISTENER_KEY: u64 = u64::MAX;
/// The most events, and the most new connections, that one poll handles.
const MAX_EVENT_COUNT: usize = 32;
/// The most bytes of one read that is not into a payload. It fits a core's own cache.
const SCRATCH_LEN: usize = 128 << 10;
/// Reading the connection that last had input saves a system call if it has input again. While it is the only busy one,
/// epoll is asked at one poll in this many. Otherwise it is asked at every poll.
const EPOLL_STRIDE: u32 = 8;
/// How many reads in a row make a connection the only busy one.
const MIN_STREAK_LEN: u32 = 4;
/// How long the listener is ignored when the process has no descriptor left for a connection.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The TCP back end of one process.
pub struct Tcp {
    /// `None` once it has been taken.
    listener: Option<TcpListener>,
    /// By process.
    addresses: Vec<SocketAddr>,
    epoll: OwnedFd,
    sockets: Slab<Socket>,
    /// How many of them have unsent bytes.
    blocked_count: usize,
    /// The connection that last had input, and how many reads in a row it has had.
    streak: (ConnectionId, u32),
    poll_count: u32,
    accept_paused_until: Option<Instant>,
    scratch: Vec<u8>,
}

impl Tcp {
    /// `addresses` has an entry for every process of the job, this one included.
    pub fn new(listener: TcpListener, addresses: Vec<SocketAddr>) -> Result<Tcp> {
        listener.set_nonblocking(true)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?;
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER_KEY), EventFlags::IN).map_err(io::Error::from)?;
        Ok(Tcp {
            listener: Some(listener),
            addresses,
            epoll,
            sockets: Slab::new(),
            blocked_count: 0,
            streak: (0, 0),
            poll_count: 0,
            accept_paused_until: None,
            scratch: vec![0; SCRATCH_LEN],
        })
    }

    /// Changes where the process with this index is connected to.
    pub fn set_address(&mut self, process: usize, address: SocketAddr) {
        self.addresses[process] = address;
    }

    /// Stops accepting connections, and returns the nonblocking listener. Those that exist are not affected.
    pub fn take_listener(&mut self) -> Option<TcpListener> {
        self.accept_paused_until = None;
        self.listener.take().inspect(|listener| _ = epoll::delete(&self.epoll, listener))
    }

    fn register(&mut self, socket: Socket) -> Result<ConnectionId, Errno> {
        let key = EventData::new_u64(self.sockets.vacant_key() as u64);
        epoll::add(&self.epoll, &socket.descriptor, key, EventFlags::IN)?;
        Ok(self.sockets.insert(socket))
    }

    /// Has epoll report that a socket is writable just while it has unsent bytes.
    #[inline]
    fn update_interest(&mut self, id: ConnectionId) {
        let socket = &mut self.sockets[id];
        if socket.has_unsent_bytes() != socket.is_waiting_to_send {
            socket.is_waiting_to_send ^= true;
            let (flags, change) = match socket.is_waiting_to_send {
                true => (EventFlags::IN | EventFlags::OUT, 1),
                false => (EventFlags::IN, -1),
            };
            self.blocked_count = self.blocked_count.wrapping_add_signed(change);
            // Modifying a registered descriptor allocates nothing, and so cannot fail.
            let _ = epoll::modify(&self.epoll, &socket.descriptor, EventData::new_u64(id as u64), flags);
        }
    }

    fn pause_accepting(&mut self, until: Option<Instant>) {
        let Some(listener) = &self.listener else { return };
        let flags = if until.is_some() { EventFlags::empty() } else { EventFlags::IN };
        let _ = epoll::modify(&self.epoll, listener, EventData::new_u64(LISTENER_KEY), flags);
        self.accept_paused_until = until;
    }

    fn accept_connections(&mut self, receiver: &mut impl Receiver) {
        for _ in 0..MAX_EVENT_COUNT {
            let Some(listener) = &self.listener else { return };
            let accepted = rustix::net::acceptfrom_with(listener, SOCKET_FLAGS);
            let socket =
                accepted.and_then(|(socket, remote)| Socket::new(socket, remote.and_then(|it| it.try_into().ok())));
            match socket.and_then(|socket| self.register(socket)) {
                Ok(id) => receiver.accept(id),
                Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                    return self.pause_accepting(Some(Instant::now() + ACCEPT_PAUSE));
                }
                // Nobody is calling, or the caller has hung up.
                Err(_) => return,
            }
        }
    }

    /// Returns whether anything happened.
    #[inline]
    fn receive(&mut self, id: ConnectionId, receiver: &mut impl Receiver) -> bool {
        match self.sockets[id].receive(id, &mut self.scratch, receiver) {
            Ok(false) => return false,
            Ok(true) => self.streak = (id, if self.streak.0 == id { self.streak.1.saturating_add(1) } else { 1 }),
            Err(error) => receiver.report_closed(id, error),
        }
        true
    }

    fn poll_all(&mut self, receiver: &mut impl Receiver) -> bool {
        if self.accept_paused_until.is_some_and(|until| until <= Instant::now()) {
            self.pause_accepting(None);
        }
        let mut events = [MaybeUninit::uninit(); MAX_EVENT_COUNT];
        // After an interruption the descriptors are still ready at the next poll.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) else { return false };
        for &Event { flags, data, .. } in &*events {
            if data.u64() == LISTENER_KEY {
                self.accept_connections(receiver);
                continue;
            }
            let id = data.u64() as ConnectionId;
            if flags.contains(EventFlags::OUT) {
                self.sockets[id].flush(receiver.get_pools());
                self.update_interest(id);
            }
            if flags != EventFlags::OUT {
                self.receive(id, receiver);
            }
        }
        !events.is_empty()
    }
}

impl Backend for Tcp {
    const NAME: &str = "TCP";
    const LIMITS: Limits = Limits { inline: 8 << 10, chunk: 256 << 10 };
    /// The socket's own buffer keeps the link busy, and a chunk that is sent at once is still in the cache.
    const CHUNK_WINDOW: usize = 2;
    const BATCH_LEN: usize = 32 << 10;
    const ENCRYPTED_PART_LEN: usize = 128 << 10;
    const IS_LAZY: bool = true;

    fn connect(&mut self, process: usize) -> Result<ConnectionId, ConnectionError> {
        Socket::connect(self.addresses[process]).and_then(|socket| self.register(socket)).map_err(describe_error)
    }

    #[inline]
    fn can_send(&self, connection: ConnectionId) -> bool {
        !self.sockets[connection].has_unsent_bytes()
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, head: &[u8], body: Option<Buffer>, pools: &mut Pools) {
        self.sockets[connection].send(head, body, pools);
        self.update_interest(connection);
    }

    #[inline]
    fn poll(&mut self, receiver: &mut impl Receiver, scope: PollScope) -> bool {
        self.poll_count = self.poll_count.wrapping_add(1);
        let (id, streak_len) = self.streak;
        let is_likely = scope == PollScope::Likely && streak_len >= MIN_STREAK_LEN && self.blocked_count == 0;
        if is_likely && !self.poll_count.is_multiple_of(EPOLL_STRIDE) {
            self.receive(id, receiver)
        } else {
            self.poll_all(receiver)
        }
    }

    #[inline]
    fn has_transfers(&self) -> bool {
        self.blocked_count > 0
    }

    fn open_event_descriptor(&mut self) -> io::Result<Option<OwnedFd>> {
        self.epoll.try_clone().map(Some)
    }

    fn arm(&mut self) -> bool {
        self.accept_paused_until.is_none()
    }

    fn close(&mut self, connection: ConnectionId) {
        let socket = self.sockets.remove(connection);
        // A child process between `fork` and `exec` shares the descriptor, which would keep it registered.
        let _ = epoll::delete(&self.epoll, &socket.descriptor);
        self.blocked_count -= usize::from(socket.is_waiting_to_send);
        if self.streak.0 == connection {
            self.streak.1 = 0;
        }
    }

    fn describe_connection(&self, connection: ConnectionId) -> String {
        self.sockets[connection].remote.map_or_else(|| "unknown".into(), |address| address.to_string())
    }

    fn get_connect_advice(&self, process: usize) -> String {
        format!(
            "check that no firewall blocks {}, whose port RANKWIRE_PORT selects, and that RANKWIRE_INTERFACE names a \
             network that joins the machines",
            self.addresses[process]
        )
    }
}
