//! Replaces the libc functions with which UCX's libraries create descriptors, in those libraries only.
//!
//! - UCX sets close-on-exec on almost nothing, and a child that inherits a socket hides its parent's death. UCX accepts
//!   connections on its own thread at any time, so only the creating call can set the flag without a race.
//! - UCX fills each POSIX shared memory segment under a name in `/dev/shm`, and then unlinks it. That takes about 4 MiB
//!   of a container's 64 for each process, and a kill leaves the file behind. A memfd has neither problem.
//!
//! No setting of UCX changes either, so the entries in the libraries' global offset tables (GOT) are overwritten. UCX
//! hooks `mmap` in the same way.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicPtr, Ordering::Release};

use libc::{FILE, mode_t, sockaddr, socklen_t};
use plt_rs::DynamicLibrary;
use rankwire_core::{Error, Result};
use rustix::mm::{MprotectFlags, mprotect};

/// The starts of the file names of UCX's libraries and modules.
const LIBRARY_PREFIXES: [&str; 4] = ["libucm", "libucp", "libucs", "libuct"];

/// A symbol, and a function with its signature.
type Replacement = (&'static str, *mut c_void);

const CLOSE_ON_EXEC: &[Replacement] = &[
    ("accept", accept as _),
    ("epoll_create", epoll_create as _),
    ("fopen", fopen as _),
    ("open", open as _),
    ("pipe", pipe as _),
    ("socket", socket as _),
    ("timerfd_create", timerfd_create as _),
];
const ANONYMOUS_SEGMENTS: &[Replacement] = &[("shm_open", shm_open as _), ("shm_unlink", shm_unlink as _)];

/// Makes every descriptor that the loaded UCX libraries create from now on close-on-exec.
pub(crate) fn enable_close_on_exec() -> Result<()> {
    replace_imports(CLOSE_ON_EXEC)
}

/// Makes UCX's POSIX shared memory segments memfds. Peers must open them through `/proc`, since they have no name.
pub(crate) fn enable_anonymous_segments() -> Result<()> {
    replace_imports(ANONYMOUS_SEGMENTS)
}

fn replace_imports(replacements: &[Replacement]) -> Result<()> {
    for module in plt_rs::collect_modules() {
        let path = module.name().to_owned();
        let file_name = path.rsplit('/').next().unwrap_or_default();
        if !file_name.split_once(['.', '_', '-']).is_some_and(|(stem, _)| LIBRARY_PREFIXES.contains(&stem)) {
            continue;
        }
        let create_error = |cause: &dyn std::fmt::Display| {
            Error::transport(format_args!("the libc imports of {path} could not be replaced: {cause}"))
        };
        let library = DynamicLibrary::initialize(module).map_err(|error| create_error(&error))?;
        for &(symbol, function) in replacements {
            if let Some(relocation) = library.try_find_function(symbol) {
                // SAFETY: the relocation is the library's for `symbol`, whose signature `function` has.
                unsafe { write_got_entry(&library, relocation.r_offset as usize, function) }
                    .map_err(|error| create_error(&error))?;
            }
        }
    }
    Ok(())
}

/// `plt_rs::patch` is not used, because it leaves the page read-only even where lazy binding still writes to it.
///
/// # Safety
///
/// `offset` must be that of a GOT entry of `library`, for a symbol with the signature of `function`.
unsafe fn write_got_entry(library: &DynamicLibrary<'_>, offset: usize, function: *mut c_void) -> io::Result<()> {
    let (page_size, base) = (rustix::param::page_size(), library.base_addr());
    let round_to_page = |offset: usize| (base + offset) / page_size * page_size;
    // The loader rounds both ends of the RELRO segment down.
    let is_read_only = library.library().program_headers().any(|header| {
        let pages = round_to_page(header.virtual_addr())..round_to_page(header.virtual_addr() + header.memory_size());
        header.header_type() == libc::PT_GNU_RELRO && pages.contains(&(base + offset))
    });
    let page = std::ptr::with_exposed_provenance_mut(round_to_page(offset));
    // SAFETY: UCX is never unloaded, and the page is its data, which stays readable and ends with the loader's
    // protection. A GOT entry is an aligned pointer, so another thread calls either the old or the new function.
    unsafe {
        mprotect(page, page_size, MprotectFlags::READ | MprotectFlags::WRITE)?;
        AtomicPtr::from_ptr(std::ptr::with_exposed_provenance_mut(base + offset)).store(function, Release);
        if is_read_only {
            mprotect(page, page_size, MprotectFlags::READ)?;
        }
    }
    Ok(())
}

unsafe extern "C" fn accept(listener: c_int, address: *mut sockaddr, address_len: *mut socklen_t) -> c_int {
    // SAFETY: the pointers have the same requirements as in `accept`.
    unsafe { libc::accept4(listener, address, address_len, libc::SOCK_CLOEXEC) }
}

extern "C" fn epoll_create(_size: c_int) -> c_int {
    // SAFETY: it has no preconditions.
    unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) }
}

unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut FILE {
    // SAFETY: the caller passes C strings, and the new mode ends with a NUL.
    unsafe { libc::fopen(path, [CStr::from_ptr(mode).to_bytes(), b"e\0"].concat().as_ptr().cast()) }
}

/// `open` is variadic. On Linux's 64-bit ABIs `mode` is in the register of a fixed argument, and is ignored if absent.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: the caller passes a C string.
    unsafe { libc::open(path, flags | libc::O_CLOEXEC, mode) }
}

unsafe extern "C" fn pipe(fds: *mut c_int) -> c_int {
    // SAFETY: the pointer has the same requirements as in `pipe`.
    unsafe { libc::pipe2(fds, libc::O_CLOEXEC) }
}

extern "C" fn socket(domain: c_int, socket_type: c_int, protocol: c_int) -> c_int {
    // SAFETY: it has no preconditions.
    unsafe { libc::socket(domain, socket_type | libc::SOCK_CLOEXEC, protocol) }
}

extern "C" fn timerfd_create(clock: c_int, flags: c_int) -> c_int {
    // SAFETY: it has no preconditions.
    unsafe { libc::timerfd_create(clock, flags | libc::TFD_CLOEXEC) }
}

/// Without `O_CREAT`, UCX is attaching the segment of a peer that is configured to use names.
unsafe extern "C" fn shm_open(name: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: the caller passes a C string.
    unsafe {
        if flags & libc::O_CREAT == 0 {
            libc::shm_open(name, flags, mode)
        } else {
            libc::memfd_create(name, libc::MFD_CLOEXEC)
        }
    }
}

/// UCX unlinks only the segments that it created, which have no name.
extern "C" fn shm_unlink(_name: *const c_char) -> c_int {
    0
}
