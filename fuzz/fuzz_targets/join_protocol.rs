//! The join protocol: a root and a member, with this target as the other side of each on loopback.
//!
//! The input goes to the root from a caller with no token, and to the member from a root with none. Both must refuse it.
//! The target then completes each handshake, and sends the input under TLS. Neither may panic, hang or invent data.

#![no_main]

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use rankwire_cluster::{Bootstrap, LoopbackPort, Root};
use rankwire_network::{Credentials, SendBuffer, Session};

const TOKEN: &str = "the fuzz target's token";
/// The lengths of a member's first message, and of the root's reply. They are the same in every version.
const CLAIM_LEN: usize = 20;
const REPLY_LEN: usize = 8;
/// The length of the root's message that all have joined.
const VERDICT_LEN: usize = 10;

const TIMEOUT: Duration = Duration::from_secs(120);

static CREDENTIALS: LazyLock<Credentials> = LazyLock::new(|| Credentials::from_secret(TOKEN.as_bytes()).unwrap());
static ROOT_PORT: LazyLock<LoopbackPort> = LazyLock::new(|| LoopbackPort::reserve().unwrap());
static PROXY: LazyLock<TcpListener> = LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap());

/// Joins a job of two processes, and exchanges an empty entry.
fn run_process(rank: usize, address: &str) -> rankwire_core::Result<Vec<Vec<u8>>> {
    Root::join(rank, 2, address, &TOKEN.parse().unwrap(), TIMEOUT)?.all_gather(Vec::new())
}

fn connect_to_root() -> TcpStream {
    let start = Instant::now();
    loop {
        match TcpStream::connect(ROOT_PORT.address()) {
            Ok(stream) => return stream,
            Err(error) => assert!(start.elapsed() < TIMEOUT, "cannot connect to the root: {error}"),
        }
        thread::sleep(Duration::from_micros(50));
    }
}

/// A connection under TLS, with the job's token.
struct TlsPeer {
    stream: TcpStream,
    session: Session,
    output: SendBuffer,
    plaintext: Vec<u8>,
}

impl TlsPeer {
    fn connect(stream: TcpStream) -> TlsPeer {
        let mut output = SendBuffer::default();
        let session = Session::connect(&CREDENTIALS, &mut output).unwrap();
        let mut peer = TlsPeer { stream, session, output, plaintext: Vec::new() };
        peer.receive_until(|peer| peer.session.is_established());
        peer
    }

    fn accept(stream: TcpStream) -> TlsPeer {
        let session = Session::accept(&CREDENTIALS).unwrap();
        TlsPeer { stream, session, output: SendBuffer::default(), plaintext: Vec::new() }
    }

    fn receive_until(&mut self, is_done: impl Fn(&TlsPeer) -> bool) {
        while !is_done(self) {
            let mut input = [0; 4096];
            self.stream.write_all(std::mem::take(&mut self.output).as_bytes()).unwrap();
            let len = self.stream.read(&mut input).unwrap();
            assert!(len > 0, "the connection was closed");
            let deliver = &mut |bytes: &[u8]| self.plaintext.extend_from_slice(bytes);
            self.session.decrypt(&mut input[..len], &mut self.output, deliver).unwrap();
        }
    }

    fn send_and_close(mut self, bytes: &[u8]) {
        self.session.encrypt(bytes, &mut self.output).unwrap();
        exchange_bytes(&self.stream, self.output.as_bytes());
    }
}

/// Sends `bytes` and the end of the stream, and returns the reply. The peer may close its end at any point.
fn exchange_bytes(mut stream: &TcpStream, bytes: &[u8]) -> Vec<u8> {
    let mut reply = Vec::new();
    let _ = stream.write_all(bytes);
    let _ = stream.shutdown(Shutdown::Write);
    let _ = stream.read_to_end(&mut reply);
    reply
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let start_member = || thread::spawn(|| run_process(1, &PROXY.local_addr().unwrap().to_string()));
    let mut member = start_member();
    exchange_bytes(&PROXY.accept().unwrap().0, bytes);
    // The member either fails, or calls again.
    PROXY.set_nonblocking(true).unwrap();
    let mut stream = PROXY.accept();
    while stream.is_err() && !member.is_finished() {
        thread::sleep(Duration::from_micros(50));
        stream = PROXY.accept();
    }
    PROXY.set_nonblocking(false).unwrap();
    if stream.is_err() {
        let outcome = std::mem::replace(&mut member, start_member()).join().unwrap();
        assert!(outcome.is_err(), "the member joined a root with no token");
        stream = PROXY.accept();
    }
    let mut member_peer = TlsPeer::accept(stream.unwrap().0);
    member_peer.receive_until(|peer| peer.plaintext.len() >= CLAIM_LEN);

    let root = thread::spawn(|| run_process(0, &ROOT_PORT.address().to_string()));
    exchange_bytes(&connect_to_root(), bytes);
    // Had the root admitted that caller, it would not admit this one.
    let mut root_peer = TlsPeer::connect(connect_to_root());
    root_peer.session.encrypt(&member_peer.plaintext, &mut root_peer.output).unwrap();
    root_peer.receive_until(|peer| peer.plaintext.len() >= REPLY_LEN + VERDICT_LEN);

    member_peer.send_and_close(&[&root_peer.plaintext[..REPLY_LEN], bytes].concat());
    root_peer.send_and_close(bytes);
    for entries in [root, member].into_iter().filter_map(|process| process.join().unwrap().ok()) {
        assert!(entries.len() + entries.concat().len() <= bytes.len(), "{entries:?} is more than was sent");
    }
});
