//! Ports driven by hand, and peers that write what no port would.

mod exclusion;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of};
use rankwire_core::transport::{Communicator, Fate, Header, Payload, Sink, Wakes};
use rankwire_core::{Buffer, Cause, CauseKind, Rank};
use rankwire_ring::ring::Writer;

use crate::join::join_as;
use crate::layout::{CHUNK, mark};
use crate::link::{Address, Link};
use crate::port::{self, Placement};
use crate::segment::{Segment, allocate};
use crate::{Cores, Host, Joined, Port, Process, Rendezvous};

const PATIENCE: Duration = Duration::from_secs(60);

/// Keeps all that it is given, and gives no chunk back.
#[derive(Default)]
struct Hoard {
    frames: Vec<Buffer>,
    gone: Vec<(Rank, Fate)>,
}

impl Sink for Hoard {
    fn frame(&mut self, _: Rank, _: &Header, payload: Payload<'_>) -> ControlFlow<()> {
        self.frames.push(payload.into_buffer());
        ControlFlow::Continue(())
    }

    fn gone(&mut self, rank: Rank, fate: &Fate) {
        self.gone.push((rank, fate.clone()));
    }

    fn reclaim(&mut self) {}
}

/// A segment for `size` ranks, and the ports of the first `ours`.
fn ports(size: usize, ours: usize) -> (Arc<Segment>, Vec<Port>) {
    let segment = Segment::map(&allocate(size).unwrap(), vec![0; size].into()).unwrap();
    let placement = Placement { size, ranks: (0..size).collect(), ours: 0..ours, crowded: false };
    (segment.clone(), port::open(segment, placement, Vec::new()).unwrap())
}

fn send(port: &mut Port, to: Rank, bytes: Vec<u8>) {
    port.send(to, &Header::zeroed(), Payload::Owned(Buffer::from_vec(bytes)), &mut Wakes::new());
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + len) as u8).collect()
}

#[test]
fn frames_pass_a_receiver_that_never_returns_a_chunk() {
    // The second world has the smallest rings.
    for size in [2, 129] {
        let (_, mut ports) = ports(size, 2);
        let lengths = [0, 24, 25, 513, 8193, CHUNK, CHUNK + 1, 3 * CHUNK].repeat(40);
        lengths.iter().for_each(|&len| send(&mut ports[0], 1, pattern(len)));
        let (mut hoard, start) = (Hoard::default(), Instant::now());
        while hoard.frames.len() < lengths.len() {
            assert!(start.elapsed() < PATIENCE);
            ports.iter_mut().for_each(|port| port.poll(&mut hoard));
        }
        assert!(hoard.frames.iter().zip(lengths).all(|(frame, len)| **frame == pattern(len)));
    }
}

#[test]
fn a_peer_that_never_reads_holds_up_no_other() {
    let (_, mut ports) = ports(4, 2);
    [2, 3, 1].into_iter().for_each(|to| send(&mut ports[0], to, pattern(2 << 20)));
    let (mut hoard, start) = (Hoard::default(), Instant::now());
    while hoard.frames.is_empty() {
        assert!(start.elapsed() < PATIENCE);
        ports.iter_mut().for_each(|port| port.poll(&mut hoard));
    }
    assert!(*hoard.frames[0] == pattern(2 << 20));
}

#[test]
fn impossible_entries_are_errors() {
    let chunk = |index: u32, len: usize| (mark::CHUNK, bytes_of(&[index, len as u32]).to_vec());
    let parts = |len: u64| (mark::PARTS, len.to_ne_bytes().to_vec());
    let cases = [
        vec![(9, vec![])],
        vec![chunk(64, 1)],
        vec![chunk(u32::MAX, 1)],
        vec![chunk(63, CHUNK + 1)],
        vec![(mark::CHUNK, vec![0; 3])],
        vec![(mark::PARTS, vec![])],
        vec![parts(u64::MAX)],
        vec![parts(10), parts(10)],
        vec![parts(10), (mark::BYTES, vec![0; 11])],
        vec![parts(10), chunk(0, 11)],
    ];
    for entries in cases {
        let (segment, mut ports) = ports(2, 1);
        let (mut ring, mut hoard): (Writer, _) = (segment.rings(1, 0).0, Hoard::default());
        for (mark, bytes) in entries.iter().chain([&(mark::BYTES, vec![0; 10])]) {
            assert!(ring.push(&Header::zeroed(), *mark, bytes));
        }
        segment.notify(0, false);
        (0..2).for_each(|_| ports[0].poll(&mut hoard));
        assert!(matches!(hoard.gone[..], [(1, Fate::Failed(Cause { kind: CauseKind::Corrupt, .. }))]), "{entries:?}");
        assert!(hoard.frames.is_empty() && !ports[0].ready());
    }
}

#[test]
fn a_scribbled_record_is_an_error() {
    for state in [2, 77] {
        let (segment, mut ports) = ports(2, 1);
        segment.control(1).last_words.iter().for_each(|byte| byte.store(0xff, Relaxed));
        segment.control(1).state.store(state, Relaxed);
        segment.notify(0, false);
        let mut hoard = Hoard::default();
        ports[0].poll(&mut hoard);
        assert!(matches!(hoard.gone[..], [(1, Fate::Failed(Cause { kind: CauseKind::Corrupt, .. }))]));
    }
}

#[test]
fn a_long_cause_is_cut_between_characters() {
    let (_, mut ports) = ports(2, 2);
    Box::new(ports.remove(1)).close(&Fate::Failed(Cause::new(CauseKind::Errored, "€".repeat(2000))));
    let mut hoard = Hoard::default();
    ports[0].poll(&mut hoard);
    assert!(matches!(&hoard.gone[..], [(1, Fate::Failed(cause))] if cause.detail.starts_with(&"€".repeat(1000))));
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let file = rustix::fs::memfd_create("unsealed", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, crate::footprint(2).unwrap() as u64).unwrap();
    assert!(Segment::map(&file, [0, 1].into()).is_err());
    assert!(rustix::fs::ftruncate(allocate(2).unwrap(), 0).is_err());
}

#[test]
fn only_a_caller_with_the_secret_joins() {
    let host = Host::new(2, Cores::default()).unwrap();
    let _silent: Vec<_> = (0..100).map(|_| Link::connect(&host.address).unwrap()).collect();
    assert!(join_as(&Address { secret: !host.address.secret, ..host.address }, 0).is_err());
    assert!(join_as(&host.address, 2).is_err_and(|error| error.to_string() == "the job has no rank 2"));
    assert!(matches!(join_as(&host.address, 0), Ok(Joined::Rank(..))));
}

#[test]
fn a_rendezvous_connects_only_the_near_processes() {
    let [first, second] = [(); 2].map(|()| Rendezvous::new().unwrap());
    let process = |card, ranks: &[Rank]| Process { card, ranks: ranks.into() };
    let processes = [process(first.card(), &[3, 0]), process(b"far".into(), &[1, 4]), process(second.card(), &[2])];
    assert!(first.is_near(&second.card()) && !first.is_near(b"far"));
    let (mut ours, mut theirs) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| second.connect(&processes, PATIENCE).unwrap());
        (first.connect(&processes, PATIENCE).unwrap(), theirs.join().unwrap())
    });
    assert_eq!((ours[0].rank(), ours[1].rank(), theirs[0].rank(), ours[0].size()), (3, 0, 2, 5));
    assert_eq!((0..6).filter(|&rank| theirs[0].reaches(rank)).collect::<Vec<_>>(), [0, 2, 3]);
    send(&mut theirs[0], 3, pattern(100));
    let mut hoard = Hoard::default();
    ours[0].poll(&mut hoard);
    assert!(*hoard.frames[0] == pattern(100));
}

#[test]
fn a_rendezvous_names_the_process_that_does_not_come() {
    let [first, second] = [(); 2].map(|()| Rendezvous::new().unwrap());
    let processes = [(&first, 0), (&second, 1)].map(|(it, rank)| Process { card: it.card(), ranks: vec![rank] });
    let missing = first.connect(&processes, Duration::from_millis(20)).err().unwrap();
    assert_eq!(missing.to_string(), "cannot share memory with the process of rank 1: timed out");
    assert!(second.connect(&processes, PATIENCE).is_err_and(|error| error.to_string().contains("rank 0")));
}

#[test]
fn an_arrival_signals_the_descriptor_only_while_that_is_watched() {
    let (_, mut ports) = ports(2, 2);
    let descriptor = ports[1].open_wakeup_descriptors().remove(0);
    for is_watched in [true, false, true] {
        while !ports[1].arm() {
            ports[1].poll(&mut Hoard::default());
        }
        ports[1].set_descriptor_watched(is_watched);
        send(&mut ports[0], 1, vec![1]);
        assert_eq!(rustix::io::read(&descriptor, &mut [0; 8]).is_ok(), is_watched);
    }
}
