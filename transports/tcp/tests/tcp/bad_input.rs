//! What a listener does with callers that are not its peers, and with records that are not its peer's.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_core::CauseKind;
use rankwire_network::{Credentials, JobId};

use crate::relay::Relay;
use crate::support::*;

/// Sends `bytes`, and checks that the listener closes the connection with an event that contains `problem`.
fn assert_rejected(address: SocketAddr, bytes: &[u8], problem: &str) {
    let mut caller = TcpStream::connect(address).unwrap();
    caller.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    // The listener may close its end before it has read all.
    let _ = caller.write_all(bytes);
    let outcome = caller.read_to_end(&mut Vec::new()).map(drop).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(()) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
    wait_for_trace(&["not admitted", &format!("\"{}\"", caller.local_addr().unwrap()), problem]);
}

/// Two processes, of which the first has connected to the second through the relay.
fn start_with_relay() -> (Job, Vec<Member>, Relay) {
    let mut job = Job::new(2, true);
    let (address, relay) = (job.addresses[1], Relay::start(job.addresses[1]));
    // The second process's own connection is never accepted, so it cannot win the race.
    let (_unused_listener, unused_address) = bind_loopback();
    job.addresses = vec![unused_address, relay.address];
    let mut members = job.start_all();
    assert_connected(&mut members);
    job.addresses[1] = address;
    (job, members, relay)
}

#[test]
fn random_bytes_are_rejected() {
    let mut rng = SmallRng::seed_from_u64(1);
    for is_encrypted in [true, false] {
        let mut job = Job::new(2, is_encrypted);
        let mut members = job.start_all();
        for prefix in [&[][..], &[22, 3, 1, 0, 40, 1, 0, 0, 36], b"rw-link1"].repeat(10) {
            let noise: Vec<u8> = (0..70_000).map(|_| rng.random()).collect();
            assert_rejected(job.addresses[1], &[prefix, &noise].concat(), "");
        }
        assert_connected(&mut members);
    }
}

#[test]
fn a_stalled_handshake_is_closed() {
    let mut job = Job::new(1, true);
    job.settings.peer_timeout = Duration::from_millis(300);
    let _members = job.start_all();
    for bytes in [&[][..], &[22, 3, 1, 0, 200, 1]] {
        assert_rejected(job.addresses[0], bytes, "did not complete within");
    }
}

#[test]
fn of_a_thousand_idle_connections_few_are_kept_and_a_peer_still_connects() {
    let mut job = Job::new(4, true);
    let (mut members, mut callers) = (job.start_all(), Vec::new());
    let is_open = |caller: &TcpStream| caller.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    // In rounds, so that the test needs few descriptors.
    for _ in 0..10 {
        callers.extend((0..100).map(|_| TcpStream::connect(job.addresses[2]).unwrap()));
        callers.iter().for_each(|caller| caller.set_nonblocking(true).unwrap());
        wait_until("at most 128 callers are connected", || {
            callers.retain(is_open);
            callers.len() <= 128
        });
    }
    wait_for_trace(&["not admitted", "incomplete handshakes"]);
    // Processes 0 and 2 are not neighbours in the ring, so this is a new connection.
    members.swap(1, 2);
    assert_connected(&mut members);
}

#[test]
fn a_process_with_another_token_or_job_id_is_refused() {
    type Change = fn(&mut Job);
    let changes: [(bool, Change, &str); 3] = [
        (
            true,
            |job| job.settings.credentials = Credentials::from_secret(b"another").ok(),
            "not hold a key of this job",
        ),
        (true, |job| job.settings.job_id = JobId::generate().unwrap(), "refused this process"),
        (false, |job| job.settings.job_id = JobId::generate().unwrap(), "refused this process"),
    ];
    for (is_encrypted, change, problem) in changes {
        let mut job = Job::new(2, is_encrypted);
        let mut members = job.start_all();
        change(&mut job);
        job.rebind(0);
        let error = job.start_process(0).network.wait_for_connections(TEST_TIMEOUT).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
        assert_connected(&mut members);
    }
    wait_for_trace(&["not admitted", "another job"]);
    wait_for_trace(&["not admitted", "wrong token"]);
}

#[test]
fn a_replayed_connection_is_rejected() {
    let (job, mut members, relay) = start_with_relay();
    assert_rejected(job.addresses[1], &relay.get_recording(), "TLS");
    assert_connected(&mut members);
}

#[test]
fn an_altered_record_is_the_peers_failure_and_never_data() {
    let (_job, mut members, relay) = start_with_relay();
    relay.alter_next(|bytes| *bytes.last_mut().unwrap() ^= 1);
    members[0].send(1, b"altered");
    assert_eq!(members[1].take_events(1), [Event::Failed(0, CauseKind::Unreachable)]);
    assert_eq!(members[0].take_events(1), [Event::Failed(1, CauseKind::Unreachable)]);
    wait_for_trace(&["gave up on a process", "cannot decrypt"]);
}

#[test]
fn a_replayed_record_is_the_peers_failure_and_is_delivered_once() {
    let (_job, mut members, relay) = start_with_relay();
    relay.alter_next(|bytes| bytes.extend_from_within(..));
    members[0].send(1, b"once");
    let expected = [Event::Frame(0, b"once".to_vec()), Event::Failed(0, CauseKind::Unreachable)];
    assert_eq!(members[1].take_events(2), expected);
}
