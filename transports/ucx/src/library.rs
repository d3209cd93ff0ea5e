//! Loads UCX, and keeps it from taking over the process's signals and output.

use std::ffi::{CStr, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use rankwire_core::{Error, Result};
use rankwire_ucx_sys as sys;
use rankwire_ucx_sys::Ucx;

use crate::address::Version;
use crate::config::is_set;
use crate::{interpose, log};

const NAME: &str = "libucp.so.0";

/// The library. It is never unloaded, since it patches `mmap` and has a thread of its own.
fn ucx() -> Result<&'static Ucx> {
    static UCX: OnceLock<Result<Ucx>> = OnceLock::new();
    UCX.get_or_init(load).as_ref().map_err(Error::clone)
}

/// The library, with its transport modules loaded and its libc imports [replaced](interpose).
pub(crate) fn prepare_transports() -> Result<&'static Ucx> {
    static PREPARED: OnceLock<Result<()>> = OnceLock::new();
    let ucx = ucx()?;
    let prepare = || {
        let uses_proc_link = query_proc_link(ucx)?;
        interpose::enable_close_on_exec()?;
        if uses_proc_link { interpose::enable_anonymous_segments() } else { Ok(()) }
    };
    PREPARED.get_or_init(prepare).clone().map(|()| ucx)
}

/// Whether peers open this process's POSIX segments through `/proc` rather than by name. UCX is asked, because the
/// setting may come from a `ucx.conf` file. As a side effect, UCX loads its transport modules.
fn query_proc_link(ucx: &Ucx) -> Result<bool> {
    let (mut components, mut component_count) = (null_mut(), 0);
    // SAFETY: it only writes the list and its length.
    attempt(ucx, "list its components", || unsafe { ucx.uct_query_components(&mut components, &mut component_count) })?;
    let uses_proc_link = (0..component_count as usize).any(|index| {
        let (mut config, mut value) = (null_mut(), [0u8; 8]);
        // SAFETY: the index is in the list, the length is the buffer's, and the settings are released once.
        unsafe {
            if ucx.uct_md_config_read(*components.add(index), null(), null(), &mut config) == sys::UCS_OK {
                // Only the POSIX component has this setting. The others leave `value` empty.
                ucx.uct_config_get(config.cast(), c"USE_PROC_LINK".as_ptr(), value.as_mut_ptr().cast(), value.len());
                ucx.uct_config_release(config.cast());
            }
        }
        CStr::from_bytes_until_nul(&value) == Ok(c"y")
    });
    // SAFETY: the list is from the query, and is not used again.
    unsafe { ucx.uct_release_component_list(components) };
    Ok(uses_proc_link)
}

/// The version of the installed UCX, or an error that says what to install.
pub fn version() -> Result<String> {
    Ok(get_version(ucx()?).to_string())
}

pub(crate) fn get_version(ucx: &Ucx) -> Version {
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    // SAFETY: it only writes the three numbers.
    unsafe { ucx.ucp_get_version(&mut major, &mut minor, &mut patch) };
    Version { major, minor, patch }
}

fn load() -> Result<Ucx> {
    let missing = |problem: &dyn std::fmt::Display| {
        Error::transport(format_args!(
            "UCX 1.13 or later is not available ({problem}); install it with `apt install libucx0`, `dnf install ucx` \
             or `conda install ucx`, or add its directory to LD_LIBRARY_PATH"
        ))
    };
    // SAFETY: with RTLD_NOLOAD no code runs.
    let hosts = unsafe { Library::open(Some("libucs.so.0"), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok();
    let before = Signals::current();
    // SAFETY: UCX's constructors have no preconditions. Its modules need its symbols to be global.
    let library = unsafe { Library::open(Some(NAME), RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NODELETE) };
    // SAFETY: the signatures are from the headers of 1.13, and UCX keeps its ABI throughout 1.x.
    let ucx = library.and_then(|library| unsafe { Ucx::from_library(library) });
    // The loader's message is the error's source.
    let ucx = ucx.map_err(|error| missing(std::error::Error::source(&error).unwrap_or(&error)))?;
    // A host program that loaded UCX itself has already settled its signals and its logging.
    if !hosts {
        before.restore(&ucx);
    }
    log::install_handler(&ucx, hosts);
    match get_version(&ucx) {
        Version { major: sys::UCP_API_MAJOR, minor: sys::UCP_API_MINOR.., .. } => Ok(ucx),
        version => Err(missing(&format_args!("found {version}"))),
    }
}

/// The handlers of the signals that UCX takes as it loads, and this thread's signal stack.
struct Signals {
    handlers: Vec<(c_int, libc::sighandler_t)>,
    stack: libc::stack_t,
}

impl Signals {
    fn current() -> Signals {
        let errors = [libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE].map(|it| (it, "HANDLE_ERRORS"));
        let signals = errors.into_iter().chain([(libc::SIGHUP, "DEBUG_SIGNO")]).filter(|(_, asked)| !is_set(asked));
        let mut stack = libc::stack_t { ss_sp: null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: with no new stack, it only writes the current one.
        unsafe { libc::sigaltstack(null(), &mut stack) };
        Signals { handlers: signals.map(|(signal, _)| (signal, handler(signal))).collect(), stack }
    }

    fn restore(&self, ucx: &Ucx) {
        for &(signal, _) in self.handlers.iter().filter(|&&(signal, before)| handler(signal) != before) {
            // SAFETY: it puts back the action that UCX replaced. Unlike `sigaction`, it also keeps UCX from doing so
            // again at exit.
            unsafe { ucx.ucs_debug_disable_signal(signal) };
        }
        // SAFETY: this thread had that stack a moment ago, and nothing has freed it.
        unsafe { libc::sigaltstack(&self.stack, null_mut()) };
    }
}

fn handler(signal: c_int) -> libc::sighandler_t {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only writes the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action);
        action.sa_sigaction
    }
}

/// UCX's words for a status.
pub(crate) fn describe(ucx: &Ucx, status: sys::ucs_status_t) -> String {
    // SAFETY: it returns a C string for any value.
    unsafe { CStr::from_ptr(ucx.ucs_status_string(status)) }.to_string_lossy().into_owned()
}

/// Makes a call that sets something up, and turns its failure into an error with what UCX logged meanwhile.
pub(crate) fn attempt(ucx: &Ucx, what: &str, call: impl FnOnce() -> sys::ucs_status_t) -> Result<()> {
    log::take_errors();
    let status = call();
    if status == sys::UCS_OK {
        return Ok(());
    }
    let errors = log::take_errors();
    let why = if errors.is_empty() { describe(ucx, status) } else { errors.join("; ") };
    Err(Error::transport(format_args!(
        "UCX could not {what}: {why}; check the UCX_* variables, and the devices that `ucx_info -d` lists"
    )))
}
