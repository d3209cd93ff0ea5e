//! Starts and ends MPI, and finds out what the host program has done about that.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use mpi_sys as sys;
use rankwire_core::{Error, Result};

use super::{Calls, check, words};

/// The signals that Open MPI, or the UCX beneath an MPI, takes over to print a backtrace.
const SIGNALS: [c_int; 6] = [libc::SIGHUP, libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];

pub(crate) enum Stage {
    Fresh,
    Running(Level),
    Finalised,
}

/// A thread level.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    Single,
    Funneled,
    Serialized,
    Multiple,
}

impl Level {
    fn of(level: c_int) -> Level {
        // SAFETY: constants.
        let steps = unsafe { [sys::RSMPI_THREAD_FUNNELED, sys::RSMPI_THREAD_SERIALIZED, sys::RSMPI_THREAD_MULTIPLE] };
        [Level::Single, Level::Funneled, Level::Serialized, Level::Multiple][steps.partition_point(|&it| it <= level)]
    }
}

/// The name and version of the MPI that this program is linked to. It does not initialise MPI.
pub fn version() -> String {
    // SAFETY: the buffer has the size that MPI asks for, and any thread may make this call at any time (11.4.1).
    let mut text = unsafe {
        let mut text = vec![0u8; sys::RSMPI_MAX_LIBRARY_VERSION_STRING as usize + 1];
        sys::MPI_Get_library_version(text.as_mut_ptr().cast(), &mut 0);
        text
    };
    // What follows is a page of build options.
    text.iter_mut().filter(|byte| matches!(**byte, b',' | b'\n')).for_each(|byte| *byte = 0);
    words(&text)
}

impl Calls {
    pub fn stage(&mut self) -> Stage {
        let (mut initialised, mut finalised, mut level) = (0, 0, 0);
        // SAFETY: any thread may make the first two calls at any time, and the third while MPI runs (11.2.1).
        unsafe {
            sys::MPI_Initialized(&mut initialised);
            sys::MPI_Finalized(&mut finalised);
            if finalised != 0 || initialised == 0 {
                return if finalised != 0 { Stage::Finalised } else { Stage::Fresh };
            }
            sys::MPI_Query_thread(&mut level);
        }
        Stage::Running(Level::of(level))
    }

    /// Initialises an MPI that is [`Stage::Fresh`]. The same thread must finalise it (11.6.2).
    pub fn initialise(&mut self) -> Result<()> {
        let mut level = 0;
        // SAFETY: MPI accepts null for the arguments. All zeros are a valid `sigaction`, and each signal gets back the
        // action that it had.
        unsafe {
            let mut actions: [libc::sigaction; SIGNALS.len()] = std::mem::zeroed();
            SIGNALS.iter().zip(&mut actions).for_each(|(&signal, action)| _ = libc::sigaction(signal, null(), action));
            let code = sys::MPI_Init_thread(null_mut(), null_mut(), sys::RSMPI_THREAD_SERIALIZED, &mut level);
            SIGNALS.iter().zip(&actions).for_each(|(&signal, action)| _ = libc::sigaction(signal, action, null_mut()));
            check("MPI_Init_thread", code)?;
            for comm in [sys::RSMPI_COMM_WORLD, sys::RSMPI_COMM_SELF] {
                check("MPI_Comm_set_errhandler", sys::MPI_Comm_set_errhandler(comm, sys::RSMPI_ERRORS_RETURN))?;
            }
        }
        match Level::of(level) {
            Level::Serialized | Level::Multiple => Ok(()),
            _ => Err(Error::transport("this MPI does not offer MPI_THREAD_SERIALIZED; build it with thread support")),
        }
    }

    /// Calls `callback` if the host program finalises MPI. A process has only one. `MPI_Finalize` begins by deleting
    /// the attributes of `MPI_COMM_SELF`, while all of MPI still works (11.2.4).
    pub fn watch_for_finalise(&mut self, callback: fn()) -> Result<()> {
        static CALLBACK: OnceLock<fn()> = OnceLock::new();
        CALLBACK.get_or_init(|| callback);
        extern "C" fn copy(_: sys::MPI_Comm, _: c_int, _: Opaque, _: Opaque, _: Opaque, copied: *mut c_int) -> c_int {
            // SAFETY: MPI passes the place for the answer.
            unsafe { *copied = 0 };
            sys::MPI_SUCCESS as c_int
        }
        extern "C" fn delete(_: sys::MPI_Comm, _: c_int, _: Opaque, _: Opaque) -> c_int {
            CALLBACK.get().inspect(|callback| callback());
            sys::MPI_SUCCESS as c_int
        }
        type Opaque = *mut c_void;
        let mut key = 0;
        // SAFETY: MPI is running, and the callbacks use none of the null pointers.
        unsafe {
            check(
                "MPI_Comm_create_keyval",
                sys::MPI_Comm_create_keyval(Some(copy), Some(delete), &mut key, null_mut()),
            )?;
            check("MPI_Comm_set_attr", sys::MPI_Comm_set_attr(sys::RSMPI_COMM_SELF, key, null_mut()))?;
            check("MPI_Comm_free_keyval", sys::MPI_Comm_free_keyval(&mut key))
        }
    }

    /// Finalises the MPI that this thread initialised, once no world is left. It waits for every other process, so it
    /// does not take the lock.
    pub fn finalise() {
        // SAFETY: all our requests are complete, and no world can be made from here on.
        unsafe { sys::MPI_Finalize() };
    }
}
