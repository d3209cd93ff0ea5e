//! Starts the processes of a job, and reads what their ranks receive.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::ControlFlow;
use std::sync::{LazyLock, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use rankwire_core::transport::{Communicator, Fate, Header, Payload, Sink, Wakes};
use rankwire_core::{Buffer, CauseKind, Rank};
use rankwire_network::{Credentials, JobId, Network, Process, Settings};
use rankwire_tcp::{Port, Tcp, bind_listener};

/// Only a test that fails waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub fn wait_until(description: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < TEST_TIMEOUT, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn bind_loopback() -> (TcpListener, SocketAddr) {
    let listener = bind_listener(Some(Ipv4Addr::LOCALHOST.into()), 0).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A job with one rank in each process.
pub struct Job {
    pub settings: Settings,
    pub addresses: Vec<SocketAddr>,
    listeners: Vec<Option<TcpListener>>,
}

impl Job {
    pub fn new(size: usize, is_encrypted: bool) -> Job {
        LazyLock::force(&LOG);
        let (listeners, addresses) =
            (0..size).map(|_| bind_loopback()).map(|(it, address)| (Some(it), address)).unzip();
        let settings = Settings {
            job_id: JobId::generate().unwrap(),
            processes: (0..size).map(|rank| Process { ranks: rank..rank + 1, incarnation: 0 }).collect(),
            local_index: 0,
            peer_timeout: 10 * TEST_TIMEOUT,
            credentials: is_encrypted.then(|| Credentials::from_secret(b"the secret of this test").unwrap()),
        };
        Job { settings, addresses, listeners }
    }

    /// Gives a process a new listener, for its next start.
    pub fn rebind(&mut self, index: usize) {
        let (listener, address) = bind_loopback();
        (self.listeners[index], self.addresses[index]) = (Some(listener), address);
    }

    /// Closes the listener of a process that has not started, as its death would.
    pub fn close_listener(&mut self, index: usize) {
        self.listeners[index] = None;
    }

    pub fn start_process(&mut self, index: usize) -> Member {
        let backend = Tcp::new(self.listeners[index].take().unwrap(), self.addresses.clone()).unwrap();
        let (network, mut ports) =
            Network::start(backend, Settings { local_index: index, ..self.settings.clone() }).unwrap();
        ports[0].start(Waker::noop().clone());
        Member { network, port: ports.remove(0), events: EventLog::default() }
    }

    pub fn start_all(&mut self) -> Vec<Member> {
        let members: Vec<_> = (0..self.addresses.len()).map(|index| self.start_process(index)).collect();
        members.iter().for_each(Member::wait_for_connections);
        members
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Frame(Rank, Vec<u8>),
    Finished(Rank),
    Failed(Rank, CauseKind),
}

#[derive(Default)]
struct EventLog(Vec<Event>);

impl Sink for EventLog {
    fn frame(&mut self, from: Rank, _: &Header, payload: Payload<'_>) -> ControlFlow<()> {
        self.0.push(Event::Frame(from, payload.bytes().to_vec()));
        ControlFlow::Continue(())
    }

    fn gone(&mut self, rank: Rank, fate: &Fate) {
        self.0.push(match fate {
            Fate::Finished => Event::Finished(rank),
            Fate::Failed(cause) => Event::Failed(rank, cause.kind),
        });
    }

    fn reclaim(&mut self) {}
}

pub struct Member {
    pub network: Network<Tcp>,
    pub port: Port,
    events: EventLog,
}

impl Member {
    pub fn wait_for_connections(&self) {
        self.network.wait_for_connections(TEST_TIMEOUT).unwrap();
    }

    pub fn send(&mut self, to: Rank, payload: &[u8]) {
        let payload = Payload::Owned(Buffer::from_vec(payload.to_vec()));
        self.port.send(to, &Header::zeroed(), payload, &mut Wakes::new());
    }

    /// Waits for at least `count` more events, and returns all that have come.
    pub fn take_events(&mut self, count: usize) -> Vec<Event> {
        wait_until(&format!("rank {} has {count} events", self.port.rank()), || {
            self.port.poll(&mut self.events);
            self.events.0.len() >= count
        });
        std::mem::take(&mut self.events.0)
    }

    pub fn finish(self) {
        Box::new(self.port).close(&Fate::Finished);
    }
}

/// Checks that a frame goes from the first member to the second.
pub fn assert_connected(members: &mut [Member]) {
    let (from, to) = (members[0].port.rank(), members[1].port.rank());
    members[0].send(to, b"still connected");
    assert_eq!(members[1].take_events(1), [Event::Frame(from, b"still connected".to_vec())]);
}

/// The text of all `tracing` events of this process.
static LOG: LazyLock<Mutex<String>> = LazyLock::new(|| {
    tracing_subscriber::fmt().with_writer(|| LogWriter).init();
    Mutex::default()
});

struct LogWriter;

impl std::io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Waits for a `tracing` event that contains all of `texts`.
pub fn wait_for_trace(texts: &[&str]) {
    let is_match = |line: &str| texts.iter().all(|text| line.contains(text));
    wait_until(&format!("an event has {texts:?}"), || LOG.lock().unwrap().lines().any(is_match));
}
