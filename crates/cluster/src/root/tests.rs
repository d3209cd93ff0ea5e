use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::{JoinHandle, sleep, spawn};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;

const TOKEN: &str = "the token of this test";
const LONG: Duration = Duration::from_secs(120);

fn derive_credentials() -> Credentials {
    TOKEN.parse::<Token>().unwrap().derive_credentials().unwrap()
}

/// A loopback port that stays this test's, and that nothing listens on yet.
struct Job {
    address: String,
    _reserved: LoopbackPort,
}

impl Job {
    fn new() -> Job {
        let port = LoopbackPort::reserve().unwrap();
        Job { address: port.address().to_string(), _reserved: port }
    }

    /// Starts a process, which joins and then contributes its rank to an all-gather.
    fn start_with(&self, rank: usize, size: usize, token: &str, timeout: Duration) -> JoinHandle<Result<Vec<u8>>> {
        let (address, token) = (self.address.clone(), token.parse().unwrap());
        spawn(move || Ok(Root::join(rank, size, &address, &token, timeout)?.all_gather(vec![rank as u8])?.concat()))
    }

    fn start(&self, rank: usize, size: usize) -> JoinHandle<Result<Vec<u8>>> {
        self.start_with(rank, size, TOKEN, LONG)
    }

    /// Connects as soon as the root listens.
    fn stray(&self) -> TcpStream {
        let attempt = |_| TcpStream::connect(&self.address).inspect_err(|_| sleep(Duration::from_millis(10))).ok();
        (0..10_000).find_map(attempt).unwrap()
    }
}

fn assert_all_join(processes: impl IntoIterator<Item = JoinHandle<Result<Vec<u8>>>>, size: u8) {
    processes.into_iter().for_each(|process| assert_eq!(process.join().unwrap().unwrap(), Vec::from_iter(0..size)));
}

fn assert_all_say(processes: impl IntoIterator<Item = JoinHandle<Result<Vec<u8>>>>, text: &str) {
    for process in processes {
        let error = process.join().unwrap().unwrap_err().to_string();
        assert!(error.contains(text), "{error}");
    }
}

#[test]
fn ranks_start_in_any_order() {
    let job = Job::new();
    let start = |rank| (job.start(rank, 4), sleep(Duration::from_millis(30))).0;
    assert_all_join([3, 1, 0, 2].map(start), 4);
}

#[test]
fn more_ranks_than_the_backlog_holds_can_call_at_once() {
    let job = Job::new();
    assert_all_join((0..200).rev().map(|rank| job.start(rank, 200)).collect::<Vec<_>>(), 200);
}

#[test]
fn missing_ranks_are_named() {
    let job = Job::new();
    let processes = [job.start(2, 4), job.start_with(0, 4, TOKEN, Duration::from_secs(3))];
    assert_all_say(processes, "ranks 1, 3 did not join");
}

#[test]
fn a_missing_root_is_named() {
    assert_all_say([Job::new().start_with(1, 2, TOKEN, Duration::from_millis(50))], "did not find rank 0");
}

#[test]
fn a_duplicate_rank_is_named() {
    let job = Job::new();
    assert_all_say([0, 1, 1].map(|rank| job.start(rank, 3)), "two processes were given rank 1");
}

#[test]
fn a_duplicate_root_is_named() {
    let job = Job::new();
    let first = job.start(0, 2);
    drop(job.stray());
    assert_all_say([job.start(0, 2), first], "two processes were given rank 0");
}

#[test]
fn another_size_is_named() {
    let job = Job::new();
    assert_all_say([job.start(0, 2), job.start(1, 3)], "rank 1 was given the size 3");
}

#[test]
fn another_version_is_named() {
    let job = Job::new();
    let root = job.start(0, 2);
    drop(job.stray());
    let ticket = Ticket {
        rank: 1,
        size: 2,
        address: &job.address,
        credentials: &derive_credentials(),
        timeout: LONG,
        find_exit: &|| None,
    };
    assert!(member::call(ticket, 99).unwrap().err().unwrap().to_string().contains("rank 1 speaks version 99"));
    assert_all_say([root], "rank 1 speaks version 99");
}

#[test]
fn a_wrong_token_is_refused_and_harms_nothing() {
    let job = Job::new();
    let root = job.start(0, 2);
    assert_all_say([job.start_with(1, 2, "the token of another job", LONG)], "bad value for token");
    assert_all_join([root, job.start(1, 2)], 2);
}

#[test]
fn stray_and_silent_connections_harm_nothing() {
    let job = Job::new();
    let root = job.start(0, 2);
    let silent: Vec<_> = (0..150).map(|_| job.stray()).collect();
    job.stray().write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    let (mut noisy, mut heard) = (job.stray(), Vec::new());
    noisy.write_all(&[7; 60]).unwrap();
    noisy.read_to_end(&mut heard).unwrap();
    assert_eq!(heard, b"");
    assert_all_join([root, job.start(1, 2)], 2);
    drop(silent);
}

#[test]
fn another_service_at_the_root_address_is_named() {
    let (job, greeting) = (Job::new(), b"220 a mail server is listening here\r\n");
    let (listener, member) = (TcpListener::bind(&job.address).unwrap(), job.start(1, 2));
    let mut stream = listener.accept().unwrap().0;
    stream.write_all(greeting).unwrap();
    assert_all_say([member], "is not a rankwire job");
}

/// Small bytes are common, since they are the likely lengths and variants.
fn noise(rng: &mut SmallRng, longest: usize) -> Vec<u8> {
    (0..rng.random_range(0..=longest)).map(|_| rng.random::<u8>() >> rng.random_range(0..8)).collect()
}

#[test]
fn callers_that_send_noise_are_never_admitted() {
    let (job, mut rng) = (Job::new(), SmallRng::seed_from_u64(1));
    let root = job.start(0, 2);
    for _ in 0..200 {
        let (mut stray, mut heard) = (job.stray(), Vec::new());
        // The root may hang up at any point.
        let _ = stray.write_all(&noise(&mut rng, 120));
        let _ = stray.shutdown(std::net::Shutdown::Write);
        let _ = stray.read_to_end(&mut heard);
        assert_eq!(heard, b"");
    }
    assert_all_join([root, job.start(1, 2)], 2);
}

#[test]
fn a_root_that_sends_noise_is_never_joined() {
    let (job, credentials, mut rng) = (Job::new(), &derive_credentials(), SmallRng::seed_from_u64(2));
    let listener = TcpListener::bind(&job.address).unwrap();
    let ticket = Ticket { rank: 1, size: 2, address: &job.address, credentials, timeout: LONG, find_exit: &|| None };
    for _ in 0..200 {
        std::thread::scope(|scope| {
            let member = scope.spawn(|| member::call(ticket, crate::PROTOCOL));
            let mut stream = listener.accept().unwrap().0;
            let record_header = &[22, 3, 3, 0][..if rng.random_ratio(3, 4) { 4 } else { 0 }];
            let _ = stream.write_all(&[record_header, &noise(&mut rng, 120)].concat());
            let _ = stream.shutdown(std::net::Shutdown::Write);
            assert!(!matches!(member.join().unwrap(), Ok(Ok(_))));
        });
    }
}

#[test]
fn a_message_takes_no_more_memory_than_its_bytes_justify() {
    let (mut rng, mut understood) = (SmallRng::seed_from_u64(3), 0);
    for _ in 0..20_000 {
        let body = noise(&mut rng, 40);
        let claimed = if rng.random() { body.len() as u64 } else { rng.random::<u64>() >> rng.random_range(0..64) };
        let bytes = [&claimed.to_le_bytes()[..], &body].concat();
        match receive(&bytes[..]) {
            Ok(message) => assert!(message == body[..claimed as usize] && message.capacity() <= 128),
            Err(_) => assert!(claimed > body.len() as u64),
        }
        if let Ok(entries) = hear(&bytes[..]) {
            assert!(entries.iter().map(|entry| 1 + entry.len()).sum::<usize>() < body.len());
            understood += 1;
        }
    }
    assert!(understood > 100);
}

#[test]
fn impossible_settings_are_refused() {
    let token = TOKEN.parse().unwrap();
    let error = |rank, size, address| Root::join(rank, size, address, &token, LONG).err().unwrap().to_string();
    assert!(error(2, 2, "localhost:1").contains("rank: 2 is not below"));
    assert!(error(0, 0, "localhost:1").contains("size: 0"));
    assert!(
        ["localhost", ":1", "localhost:0", "localhost:x"]
            .iter()
            .all(|root| error(1, 2, root).contains("host and port"))
    );
    assert!("short".parse::<Token>().is_err() && !format!("{token:?}").contains("test"));
}
