//! An endpoint whose peers are played by the test, which sends it valid, damaged and random frames.

use std::collections::{HashMap, HashSet, VecDeque};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rand::{Rng, RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use rankwire_core::transport::{Communicator, Fate, Header, Limits, Payload, Sink, Taken, Wakes};
use rankwire_core::{
    ANY_SOURCE, Buffer, CauseKind, Clock, Comm, Datatype, Element, Endpoint, Exchange, Operation, Rank, Settings,
    Signature, Sleep, Source, Spin, Tag,
};

const OPERATION: Operation = Operation::new("check");
const SEEDS: u64 = 3000;
const BUDGET: usize = 4096;
const PEERS: [Rank; 2] = [1, 2];
static LONG: [u32; BUDGET] = [7; BUDGET];

const MESSAGE: u8 = 1;
const EAGER_ENVELOPE: u8 = 2;
const CHUNK: u8 = 3;
const CREDIT: u8 = 4;
const RENDEZVOUS_REQUEST: u8 = 6;
const CLEAR_TO_SEND: u8 = 7;
const CANCEL: u8 = 8;
const POISON: u8 = 9;
const EXCLUDE: u8 = 10;
const MARK_QUERY: u8 = 11;
const CALL_ENDED: u8 = 12;
const FETCH: u8 = 13;
const REFERENCE: u8 = 14;
const RELEASE: u8 = 15;
const FETCHED: u8 = 16;
const COMMIT: u8 = 17;
const CANCEL_ACK: u8 = 18;
const HISTORY_REQUEST: u8 = 19;
const HISTORY: u8 = 20;
const FINAL_HISTORY: u8 = 21;
const FLUSH: u8 = 22;
const SUBSCRIBE: u8 = 23;
const DROPPED: u8 = 24;
const CALL_FAILED: u8 = 25;

/// A header as it is on the wire.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Fields {
    context: u64,
    datatype: Datatype,
    tag: u32,
    generation: u32,
    transfer: u32,
    incarnation: u16,
    kind: u8,
    class: u8,
}

impl Fields {
    fn of(kind: u8) -> Fields {
        Fields { kind, datatype: u32::DATATYPE, ..Fields::zeroed() }
    }
}

/// The payload of a `POISON` frame.
#[derive(serde::Serialize, serde::Deserialize)]
enum Notice {
    Mismatch(u32, u32, String),
    Finished(u32),
    By(u32, String),
}

/// The payload of a `HISTORY` frame: the first call's number, and each call's mark and arguments.
type History = (u64, Vec<(u64, String, u64, usize, (u64, String), u64, (String, Vec<usize>))>);

enum Arrival {
    Frame(Fields, Vec<u8>),
    Finished,
}

#[derive(Default)]
struct Link {
    arrivals: VecDeque<(Rank, Arrival)>,
    alarm: Option<Waker>,
    armed: bool,
}

/// Rank 0's transport. What the rank sends is dropped.
#[derive(Clone, Default)]
struct Wire(Arc<Mutex<Link>>);

impl Wire {
    fn connect() -> (Wire, Endpoint) {
        let (wire, spin, clock) = (Wire::default(), Spin::Never, Arc::new(Stopped));
        let settings = Settings {
            budget: BUDGET,
            spin,
            spin_timeout: rankwire_core::SpinTimeout::ZERO,
            may_pause: false,
            topology: rankwire_core::Topology::uniform(1, 1 + PEERS.len(), 1, 1 + PEERS.len()),
            one_process: false,
            incarnation: 0,
            clock,
        };
        (wire.clone(), Endpoint::new(Box::new(wire), settings))
    }

    fn deliver(&self, from: Rank, arrival: Arrival) {
        let mut link = self.0.lock().unwrap();
        let urgent = matches!(&arrival, Arrival::Frame(fields, _) if fields.kind >= RENDEZVOUS_REQUEST);
        link.arrivals.push_back((from, arrival));
        let alarm = link.alarm.clone().filter(|_| std::mem::take(&mut link.armed) || urgent);
        drop(link);
        alarm.into_iter().for_each(Waker::wake);
    }
}

impl Communicator for Wire {
    fn rank(&self) -> Rank {
        0
    }

    fn size(&self) -> usize {
        1 + PEERS.len()
    }

    fn limits(&self, _to: Rank) -> Limits {
        Limits { inline: 512, chunk: 1024 }
    }

    fn start(&mut self, alarm: Waker) {
        self.0.lock().unwrap().alarm = Some(alarm);
    }

    fn send(&mut self, to: Rank, _header: &Header, _payload: Payload<'_>, _wakes: &mut Wakes) {
        assert!(PEERS.contains(&to), "a frame was sent to rank {to}");
    }

    /// The window is always full, so a long send takes several polls.
    fn lease(&mut self, _to: Rank, _len: usize) -> Result<Buffer, u64> {
        Err(0)
    }

    fn ready(&mut self) -> bool {
        !self.0.lock().unwrap().arrivals.is_empty()
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        while let Some((from, arrival)) = self.0.lock().unwrap().arrivals.pop_front() {
            let Arrival::Frame(fields, bytes) = arrival else {
                sink.gone(from, &Fate::Finished);
                continue;
            };
            let payload =
                if bytes.len() < 100 { Payload::Inline(&bytes) } else { Payload::Owned(Buffer::from_vec(bytes)) };
            if sink.frame(from, &bytemuck::cast(fields), payload).is_break() {
                return;
            }
        }
    }

    fn take(&mut self, from: Rank, header: &Header, buffer: &mut [u8]) -> Taken {
        let arrivals = &mut self.0.lock().unwrap().arrivals;
        let len = match arrivals.front() {
            None => return Taken::Nothing,
            Some((sender, Arrival::Frame(fields, bytes)))
                if (*sender, bytemuck::cast(*fields)) == (from, *header) && bytes.len() <= buffer.len() =>
            {
                buffer[..bytes.len()].copy_from_slice(bytes);
                bytes.len()
            }
            Some(_) => return Taken::Other,
        };
        arrivals.pop_front();
        Taken::Bytes(len)
    }

    fn arm(&mut self) -> bool {
        self.0.lock().unwrap().armed = true;
        !self.ready()
    }

    fn close(self: Box<Self>, _fate: &Fate) {
        self.0.lock().unwrap().alarm = None;
    }
}

struct Stopped;

impl Clock for Stopped {
    fn sleep(&self, _duration: Duration) -> Sleep {
        Box::pin(std::future::pending())
    }
}

/// A peer, with the rules that say whether its frames are valid.
#[derive(Default)]
struct Peer {
    /// The bytes still to come of each announced message.
    open: HashMap<u32, u64>,
    /// Those with a reference, which the receiver may have released and forgotten.
    referenced: HashSet<u32>,
    failure: Option<CauseKind>,
}

impl Peer {
    fn valid_frame(&self, rng: &mut impl Rng) -> (Fields, Vec<u8>) {
        let (tag, transfer) = (rng.random_range(0..2), rng.random_range(0..4));
        let (class, len) = (*[0, 0, 0, 2].choose(rng).unwrap(), *[0u64, 8, 8, 64, 400, 3000].choose(rng).unwrap());
        let (kind, payload) = match (rng.random_range(0..100), self.open.get(&transfer)) {
            (0..30, _) => (MESSAGE, vec![1; len as usize]),
            (30..80, None) => (*[EAGER_ENVELOPE, RENDEZVOUS_REQUEST].choose(rng).unwrap(), len.to_le_bytes().to_vec()),
            (30..40, Some(_)) => (*[REFERENCE, COMMIT, FETCH, RELEASE].choose(rng).unwrap(), vec![3; 8]),
            (40..80, Some(&left)) => {
                (*[CHUNK, CHUNK, FETCHED].choose(rng).unwrap(), vec![2; left.min(rng.random_range(0..2000)) as usize])
            }
            (80..86, _) => (CREDIT, len.to_le_bytes().to_vec()),
            (86..93, _) => (CLEAR_TO_SEND, vec![0; 8]),
            (93..99, _) => (CANCEL, Vec::new()),
            _ => (POISON, postcard::to_vec(&Notice::By(1, "revoked it".into())).unwrap()),
        };
        let transfer = if kind == MESSAGE { 0 } else { transfer };
        (Fields { tag, transfer, class, ..Fields::of(kind) }, payload)
    }

    /// Whether the frame is invalid only if the receiver has not released its message, or only if it has.
    fn is_ambiguous(&self, fields: &Fields, payload: &[u8]) -> bool {
        self.referenced.contains(&fields.transfer)
            && match fields.kind {
                FETCHED => payload.len() as u64 > self.open[&fields.transfer],
                kind => matches!(kind, CHUNK | EAGER_ENVELOPE | RENDEZVOUS_REQUEST),
            }
    }

    fn note(&mut self, fields: &Fields, payload: &[u8]) {
        let number = payload.try_into().map(u64::from_le_bytes).ok();
        let size = fields.datatype.size() as u64;
        let addressed = fields.tag <= Tag::MAX.to_i32() as u32 && fields.class <= 3;
        let possible = |len: u64| addressed && size > 0 && len.is_multiple_of(size) && len <= isize::MAX as u64;
        let valid = match fields.kind {
            MESSAGE => possible(payload.len() as u64),
            EAGER_ENVELOPE | RENDEZVOUS_REQUEST => {
                number.is_some_and(|len| possible(len) && self.open.insert(fields.transfer, len).is_none())
            }
            FETCHED if !self.open.contains_key(&fields.transfer) => true,
            CHUNK | FETCHED => {
                let left = self.open.remove(&fields.transfer).and_then(|left| left.checked_sub(payload.len() as u64));
                self.open.extend(left.filter(|&left| left > 0).map(|left| (fields.transfer, left)));
                left.is_some()
            }
            CREDIT => number.is_some(),
            CLEAR_TO_SEND | COMMIT | FETCH | REFERENCE | RELEASE => true,
            CANCEL => {
                self.open.remove(&fields.transfer);
                true
            }
            POISON => postcard::from_bytes::<Notice>(payload).is_ok(),
            CANCEL_ACK | HISTORY_REQUEST | FLUSH | SUBSCRIBE | DROPPED => true,
            HISTORY | FINAL_HISTORY => postcard::from_bytes::<History>(payload).is_ok(),
            CALL_FAILED => postcard::from_bytes::<String>(payload).is_ok(),
            MARK_QUERY | CALL_ENDED => fields.class == 2,
            _ => false,
        };
        self.referenced.extend((fields.kind == REFERENCE).then_some(fields.transfer));
        self.referenced.retain(|transfer| self.open.contains_key(transfer));
        let kind = if fields.kind == EXCLUDE { CauseKind::Unreachable } else { CauseKind::Corrupt };
        self.failure = self.failure.or((!valid).then_some(kind));
    }
}

fn damage(rng: &mut impl Rng, fields: &mut Fields, payload: &mut Vec<u8>) {
    match rng.random_range(0..7) {
        0 => rng.fill(bytemuck::bytes_of_mut(fields)),
        1 => fields.kind = rng.random_range(0..27),
        2 => bytemuck::bytes_of_mut(fields)[rng.random_range(0..32)] ^= 1 << rng.random_range(0..8),
        3 => payload.resize((payload.len() + rng.random_range(0..6)).saturating_sub(3), 0),
        4 => *payload = (1u64 << rng.random_range(0..64)).to_le_bytes().to_vec(),
        5 => *payload = u64::MAX.to_le_bytes().to_vec(),
        _ => rng.fill(&mut payload[..]),
    }
    // Frames of another incarnation are a matter for restarts, not damage.
    fields.incarnation = 0;
}

/// One operation of any sort. Errors are as good as results here.
async fn operate(comm: &Comm, sort: u32, peer: Rank, from: Source, tag: Tag) -> rankwire_core::Result<()> {
    let mut buffer = [0u32; 750];
    match sort {
        0 | 1 => comm.recv(&mut buffer, from, tag).await.map(drop),
        2 => comm.recv(&mut buffer[..2], from, None).await.map(drop),
        3 => comm.recv_vec::<u32>(from, tag).await.map(drop),
        4 => comm.matched_probe(from, tag).await?.recv_vec::<u32>().await.map(drop),
        5 => comm.probe(from, tag).await.map(drop),
        6 => comm.try_recv(&mut buffer, from, tag).map(drop),
        7 => comm.send(&LONG, peer, tag).await,
        8 => comm.send(&LONG[..600], peer, tag).await,
        9 => Ok(comm.send_vec(LONG.to_vec(), peer, tag).await?),
        10 => comm.sendrecv(&LONG, peer, &mut buffer, from, tag).await.map(drop),
        _ => {
            let mut exchange = Exchange::begin(comm, None, Signature::new(&OPERATION))?;
            let checked = exchange.expect_signature(peer);
            Ok(exchange.finish(checked)?)
        }
    }
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

type Task<'a> = (Arc<Woken>, Pin<Box<dyn Future<Output = rankwire_core::Result<()>> + 'a>>);

/// Polls only the tasks that were woken, so that a lost wake-up leaves one behind.
fn run_woken(tasks: &mut Vec<Task<'_>>) {
    tasks.retain_mut(|(woken, task)| {
        !woken.0.swap(false, Relaxed)
            || task.as_mut().poll(&mut Context::from_waker(&woken.clone().into())).is_pending()
    });
}

/// Returns how many peers sent a corrupt frame. The fuzz target `frames` calls it too, with its input as `rng`.
pub fn play(seed: u64, rng: &mut impl Rng) -> usize {
    let (wire, endpoint) = Wire::connect();
    let (comm, damaged) = (endpoint.world(), *[0.0, 0.03, 0.2].choose(rng).unwrap());
    let (mut peers, mut tasks) = (PEERS.map(|_| Peer::default()), Vec::<Task>::new());
    for _ in 0..120 {
        let rank = *PEERS.choose(rng).unwrap();
        match rng.random_range(0..10) {
            0..2 => {
                let from = if rng.random_bool(0.3) { ANY_SOURCE } else { rank.into() };
                let task = operate(&comm, rng.random_range(0..12), rank, from, Tag::new(0, rng.random_range(0..2)));
                tasks.push((Arc::new(Woken(true.into())), Box::pin(task)));
            }
            2 if !tasks.is_empty() => drop(tasks.remove(rng.random_range(0..tasks.len()))),
            2..5 => run_woken(&mut tasks),
            _ => {
                let peer = &mut peers[rank - 1];
                let (mut fields, mut payload) = peer.valid_frame(rng);
                if rng.random_bool(damaged) {
                    damage(rng, &mut fields, &mut payload);
                }
                if !peer.is_ambiguous(&fields, &payload) {
                    peer.note(&fields, &payload);
                    wire.deliver(rank, Arrival::Frame(fields, payload));
                }
            }
        }
    }
    PEERS.into_iter().for_each(|rank| wire.deliver(rank, Arrival::Finished));
    (0..10).for_each(|_| run_woken(&mut tasks));
    assert_eq!(tasks.len(), 0, "seed {seed}: operations still wait, though every peer has ended");
    let failures = comm.failures();
    for (rank, peer) in PEERS.into_iter().zip(&peers) {
        let failure = failures.iter().find(|(failed, _)| *failed == rank).map(|(_, cause)| cause.kind);
        assert_eq!(failure, peer.failure, "seed {seed}, rank {rank}");
    }
    endpoint.close(&Fate::Finished);
    peers.iter().filter(|peer| peer.failure == Some(CauseKind::Corrupt)).count()
}

fn peak_resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn exactly_the_invalid_frames_fail_their_sender() {
    let (done, outcome) = mpsc::channel();
    std::thread::spawn(move || {
        done.send((0..SEEDS).map(|seed| play(seed, &mut SmallRng::seed_from_u64(seed))).sum::<usize>())
    });
    let corrupt = outcome.recv_timeout(Duration::from_secs(300)).expect("the endpoint neither panics nor hangs");
    assert!((SEEDS / 4..SEEDS * 3 / 2).contains(&(corrupt as u64)), "{corrupt} corrupt peers is a lopsided sample");
    // Peers announce lengths up to 2^63, but send only kilobytes.
    assert!(peak_resident_kib() < 64 << 10, "the process grew to {} KiB", peak_resident_kib());
}

const TAG: Tag = Tag::new(0, 0);

fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn a_ragged_message_is_corrupt_also_when_its_receive_is_ready() {
    let (wire, endpoint) = Wire::connect();
    let comm = endpoint.world();
    assert!(comm.try_probe(1, TAG).unwrap().is_none());
    wire.deliver(1, Arrival::Frame(Fields::of(MESSAGE), vec![0; 7]));
    let received = poll_once(pin!(comm.recv(&mut [0u32; 2], 1, TAG)));
    assert!(matches!(received, Poll::Ready(Err(_))), "{received:?}");
    assert_eq!(comm.failures()[0].1.kind, CauseKind::Corrupt);
}

#[test]
fn a_matched_probe_outlasts_a_message_that_it_never_reported() {
    let (wire, endpoint) = Wire::connect();
    let comm = endpoint.world();
    let probe = pin!(comm.matched_probe(ANY_SOURCE, TAG));
    wire.deliver(1, Arrival::Frame(Fields::of(RENDEZVOUS_REQUEST), 8000u64.to_le_bytes().to_vec()));
    wire.deliver(1, Arrival::Frame(Fields::of(CANCEL), Vec::new()));
    wire.deliver(2, Arrival::Frame(Fields::of(MESSAGE), vec![0; 4]));
    let found = poll_once(probe).map_ok(|matched| matched.status().count);
    assert!(matches!(found, Poll::Ready(Ok(1))), "{found:?}");
}

/// Does what another thread might, as soon as the endpoint's lock is free.
struct Repay(Wire);

impl Wake for Repay {
    fn wake(self: Arc<Self>) {
        self.0.deliver(1, Arrival::Frame(Fields::of(CREDIT), u64::MAX.to_le_bytes().to_vec()));
        // Urgent, so that the credit is taken in.
        self.0.deliver(1, Arrival::Frame(Fields { transfer: 99, ..Fields::of(CANCEL) }, Vec::new()));
    }
}

#[test]
fn credit_that_comes_while_a_send_is_being_called_releases_it() {
    let (wire, endpoint) = Wire::connect();
    let (comm, most) = (endpoint.world(), &LONG[..BUDGET / 4]);
    assert!(comm.try_send(most, 1, TAG).unwrap());
    let (probe, repay) = (pin!(comm.probe(2, TAG)), Waker::from(Arc::new(Repay(wire.clone()))));
    assert!(probe.poll(&mut Context::from_waker(&repay)).is_pending());
    // The send takes this in when it looks for credit, and so wakes the probe just after finding none.
    wire.0.lock().unwrap().arrivals.push_back((2, Arrival::Frame(Fields::of(MESSAGE), Vec::new())));
    assert!(matches!(poll_once(pin!(comm.send(most, 1, TAG))), Poll::Ready(Ok(()))));
}

#[test]
fn a_receive_that_is_held_back_outlasts_the_end_of_its_peer() {
    for is_cancelled in [false, true] {
        let (wire, endpoint) = Wire::connect();
        let comm = endpoint.world();
        let (_wildcard, mut second) = (comm.recv_vec::<u32>(ANY_SOURCE, TAG), pin!(comm.recv_vec::<u32>(2, TAG)));
        wire.deliver(1, Arrival::Frame(Fields::of(RENDEZVOUS_REQUEST), 8u64.to_le_bytes().to_vec()));
        wire.deliver(2, Arrival::Frame(Fields::of(MESSAGE), vec![0; 4]));
        wire.deliver(2, Arrival::Finished);
        let woken = Arc::new(Woken(false.into()));
        assert!(second.as_mut().poll(&mut Context::from_waker(&woken.clone().into())).is_pending());
        wire.deliver(1, Arrival::Frame(Fields::of(if is_cancelled { CANCEL } else { CHUNK }), vec![0; 8]));
        assert!(woken.0.load(Relaxed));
        // After a cancellation the older receive gets rank 2's message.
        assert!(matches!(poll_once(second), Poll::Ready(result) if result.is_err() == is_cancelled));
    }
}
