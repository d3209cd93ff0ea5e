//! A host program's own use of MPI.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use mpi_sys::*;
use rankwire::MpiComm;

pub const KNOWN_PAYLOAD: &[u8; 32] = b"a payload that the host knows...";

/// While sends are searched for [`KNOWN_PAYLOAD`], whether one has had it.
static HAS_SEEN_PAYLOAD: Mutex<Option<bool>> = Mutex::new(None);

/// Whether rankwire gives MPI a message with [`KNOWN_PAYLOAD`] while `run` runs.
pub fn is_payload_sent_during(run: impl FnOnce()) -> bool {
    *HAS_SEEN_PAYLOAD.lock().unwrap() = Some(false);
    run();
    HAS_SEEN_PAYLOAD.lock().unwrap().take().unwrap()
}

/// Stands between rankwire and MPI in every test, by MPI's profiling interface, to impose the least tag limit there is,
/// and to see what MPI sees.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Isend(
    bytes: *const c_void,
    count: c_int,
    datatype: MPI_Datatype,
    to: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: *mut MPI_Request,
) -> c_int {
    assert!((0..=32_767).contains(&tag), "tag {tag}");
    if let Some(has_seen) = &mut *HAS_SEEN_PAYLOAD.lock().unwrap() {
        // SAFETY: only rankwire calls this, with `count` bytes of a slice.
        let message = unsafe { std::slice::from_raw_parts(bytes.cast::<u8>(), count as usize) };
        *has_seen |= message.array_windows().any(|window| window == KNOWN_PAYLOAD);
    }
    // SAFETY: the caller's arguments, unchanged.
    unsafe { PMPI_Isend(bytes, count, datatype, to, tag, comm, request) }
}

#[derive(Clone, Copy)]
pub enum Level {
    Single,
    Funneled,
    Serialized,
    Multiple,
}

/// An initialised MPI. Its errors are fatal, so no call's result is checked.
pub struct Host {
    pub rank: c_int,
}

impl Host {
    pub fn new(level: Level) -> Host {
        let (mut provided, mut rank) = (0, 0);
        // SAFETY: each program does this once.
        unsafe {
            let levels = [RSMPI_THREAD_SINGLE, RSMPI_THREAD_FUNNELED, RSMPI_THREAD_SERIALIZED, RSMPI_THREAD_MULTIPLE];
            MPI_Init_thread(null_mut(), null_mut(), levels[level as usize], &mut provided);
            assert_eq!(provided, levels[level as usize]);
            MPI_Comm_rank(RSMPI_COMM_WORLD, &mut rank);
        }
        Host { rank }
    }

    /// The processes of this colour, in reverse order. Without a colour, the null communicator.
    pub fn split(&self, colour: Option<c_int>) -> MpiComm {
        // SAFETY: MPI is running, the communicator is never freed, and the programs heed the thread level.
        unsafe {
            let mut comm = RSMPI_COMM_NULL;
            MPI_Comm_split(RSMPI_COMM_WORLD, colour.unwrap_or(RSMPI_UNDEFINED), -self.rank, &mut comm);
            MpiComm::from_fortran(RSMPI_Comm_c2f(comm))
        }
    }

    /// An intercommunicator between two processes.
    pub fn bridge(&self) -> MpiComm {
        // SAFETY: as in `split`.
        unsafe {
            let mut comm = RSMPI_COMM_NULL;
            MPI_Intercomm_create(RSMPI_COMM_SELF, 0, RSMPI_COMM_WORLD, 1 - self.rank, 0, &mut comm);
            MpiComm::from_fortran(RSMPI_Comm_c2f(comm))
        }
    }

    /// Sends one byte to the other process of two. Both MPIs do that without waiting for the receive.
    pub fn send(&self, tag: c_int) {
        // SAFETY: the buffer holds one byte.
        unsafe { MPI_Send([7u8].as_ptr().cast(), 1, RSMPI_UINT8_T, 1 - self.rank, tag, RSMPI_COMM_WORLD) };
    }

    /// Receives any message, which must be one of `send`'s, and returns its tag.
    pub fn receive(&self) -> c_int {
        // SAFETY: the buffer holds one byte, and a status is plain integers.
        unsafe {
            let (mut byte, mut status, any) = ([0u8], std::mem::zeroed(), RSMPI_ANY_SOURCE);
            MPI_Recv(byte.as_mut_ptr().cast(), 1, RSMPI_UINT8_T, any, RSMPI_ANY_TAG, RSMPI_COMM_WORLD, &mut status);
            assert_eq!(byte, [7]);
            status.MPI_TAG
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert!(!is_finalised());
            // SAFETY: on the thread that initialised it.
            unsafe { MPI_Finalize() };
        }
    }
}

pub fn is_finalised() -> bool {
    let mut flag = 0;
    // SAFETY: it may be called at any time.
    unsafe { MPI_Finalized(&mut flag) };
    flag != 0
}

/// The handlers of the signals that MPIs like to take.
pub fn handlers() -> [libc::sighandler_t; 6] {
    [libc::SIGHUP, libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV].map(|signal| {
        // SAFETY: zeros are a valid action, and with nothing to set the call only writes it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, null(), &mut action);
            action.sa_sigaction
        }
    })
}

/// Pretends that a launcher has started this many processes.
pub fn claim_size(size: usize) {
    // SAFETY: MPI's threads, the only others, read no variables once it has started.
    unsafe { std::env::set_var("OMPI_COMM_WORLD_SIZE", size.to_string()) };
}
