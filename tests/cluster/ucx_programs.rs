//! The rank programs of [`crate::ucx_scenarios`].

use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use rankwire::prelude::*;
use rankwire::{CauseKind, Error, Result};
use rankwire_ucx::{Devices, JobSize, Worker};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, getpid, pidfd_getfd, pidfd_open, setrlimit};

use crate::programs::{TAG, count, die, run};

/// The text of the message that the `fatal-log` and `error-log` programs log through UCX.
pub const LOGGED_TEXT: &str = "completion with error 42";

pub fn find_program(name: &str) -> Option<fn() -> Result<()>> {
    Some(match name {
        "allreduce" => || run(count),
        "child-descriptors" => check_child_descriptors,
        "killed-during-allocation" => die_during_allocation,
        "fatal-log" => || log_through_ucx(0),
        "error-log" => || log_through_ucx(1),
        "timed-kill" => measure_kill_detection,
        "rdma-only" => check_rdma_only_worker,
        "kill-during-sends" => kill_during_sends,
        _ => return None,
    })
}

fn set_limit(resource: Resource, limit: u64) {
    setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
}

/// The file types of a new child process's descriptors, apart from the empty file that marks a member of a job.
fn list_child_descriptors() -> Vec<char> {
    let arguments = ["/proc/self/fd/", "!", "-lname", "/memfd:rankwire-member-*", "-printf", "%Y"];
    let output = Command::new("find").args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut types: Vec<_> = output.stdout.into_iter().map(char::from).collect();
    types.sort_unstable();
    types
}

fn duplicate_descriptors() -> impl Iterator<Item = std::os::fd::OwnedFd> {
    let names = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let numbers: Vec<i32> = names.map(|name| name.to_str().unwrap().parse().unwrap()).collect();
    let process = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
    numbers.into_iter().filter_map(move |fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty()).ok())
}

fn find_tcp_listener() -> Option<SocketAddr> {
    duplicate_descriptors()
        .filter(|fd| rustix::net::sockopt::socket_acceptconn(fd) == Ok(true))
        .find_map(|fd| SocketAddr::try_from(rustix::net::getsockname(fd).ok()?).ok())
}

/// UCX may use loopback alone, which is no RDMA device. So the worker that `auto` asks for must not fall back to it.
fn check_rdma_only_worker() -> Result<()> {
    let job_size = JobSize { process_count: 2, machine_process_count: 1 };
    assert!(Worker::new(job_size, Devices::Rdma).is_err());
    assert_eq!(find_tcp_listener(), None);
    let _worker = Worker::new(job_size, Devices::All)?;
    assert!(find_tcp_listener().is_some());
    Ok(())
}

/// Connects to this process's own UCX listener, and waits until UCX has accepted the connection.
fn connect_to_own_listener() -> TcpStream {
    let address = find_tcp_listener().expect("UCX listens on TCP");
    assert!(address.ip().is_loopback(), "{address}");
    let client = TcpStream::connect(address).unwrap();
    let client_address = Ok(Some(client.local_addr().unwrap().into()));
    while !duplicate_descriptors().any(|fd| rustix::net::getpeername(fd) == client_address) {
        std::thread::sleep(Duration::from_millis(5));
    }
    client
}

fn check_child_descriptors() -> Result<()> {
    let expected = list_child_descriptors();
    let body = move |comm: Comm| {
        let expected = expected.clone();
        async move {
            // A long message makes UCX open the lanes and segments that it creates on demand.
            comm.allreduce(vec![1u32; 1 << 20], Sum).await?;
            let _client = connect_to_own_listener();
            assert_eq!(list_child_descriptors(), expected);
            comm.barrier().await
        }
    };
    World::from_env()?.run(body).map(drop)
}

/// The kernel kills the process with SIGXFSZ while UCX fills its first large POSIX shared memory segment.
fn die_during_allocation() -> Result<()> {
    set_limit(Resource::Core, 0);
    set_limit(Resource::Fsize, 1 << 20);
    run(count)
}

/// Logs at `level` as UCX's InfiniBand transports do for a failed completion. Level 0 is fatal, and 1 is an error.
#[allow(unsafe_code)]
fn log_through_ucx(level: u32) -> Result<()> {
    use std::ffi::{CString, c_char, c_void};
    type Dispatch = unsafe extern "C" fn(*const c_char, u32, *const c_char, u32, *mut c_void, *const c_char, ...);
    set_limit(Resource::Core, 0);
    let (world, text) = (World::from_env()?, CString::new(LOGGED_TEXT).unwrap());
    // SAFETY: the world has loaded UCX with global symbols. The signature is that in `log_def.h`, the first field of
    // `ucs_global_opts` is the log component, and the format has one string argument.
    unsafe {
        let [dispatch, component] =
            [c"ucs_log_dispatch", c"ucs_global_opts"].map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        assert!(!dispatch.is_null() && !component.is_null());
        let dispatch = std::mem::transmute::<*mut c_void, Dispatch>(dispatch);
        dispatch(c"test.c".as_ptr(), 1, c"test".as_ptr(), level, component, c"%s".as_ptr(), text.as_ptr());
    }
    world.run(count).map(drop)
}

/// The time on a clock that all processes of the machine share.
fn read_clock() -> Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap()
}

/// The last rank is killed at a time that all ranks know. The others must notice within a second.
fn measure_kill_detection() -> Result<()> {
    run(|comm| async move {
        let victim = comm.size() - 1;
        let proposal = read_clock() + Duration::from_millis(std::process::id() as u64 % 4 * 20);
        let kill_time = Duration::from_nanos(comm.allreduce(vec![proposal.as_nanos() as u64], Max).await?[0]);
        if comm.rank() == victim {
            std::thread::sleep(kill_time.saturating_sub(read_clock()));
            die();
        }
        let error = comm.recv::<u8>(&mut [], victim, TAG).await.unwrap_err();
        let delay = read_clock().saturating_sub(kill_time);
        assert!(
            matches!(&error, Error::RankFailed { rank, cause } if *rank == victim && cause.kind == CauseKind::Unreachable),
            "{error}"
        );
        assert!(delay < Duration::from_secs(1), "the kill was noticed after {delay:?}: {error}");
        comm.acknowledge_failures();
        Ok(())
    })
}

/// Rank 2 is killed while it sends to rank 0 in a loop. Rank 0 must notice, and still receive from rank 1.
fn kill_during_sends() -> Result<()> {
    run(|comm| async move {
        comm.barrier().await?;
        let mut message = [0u8; 6000];
        if comm.rank() == 2 {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(20));
                die();
            });
            loop {
                comm.send(&message, 0, TAG).await?;
            }
        }
        while comm.recv(&mut message, 2, TAG).await.is_ok() {}
        comm.acknowledge_failures();
        comm.send::<u8>(&[], 1 - comm.rank(), TAG).await?;
        comm.recv::<u8>(&mut [], 1 - comm.rank(), TAG).await.map(drop)
    })
}
