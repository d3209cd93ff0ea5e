//! Finds the job through PMIx, which `mpirun` and `srun` serve. The library is loaded on first use.
//!
//! What this relies on, from `pmix.h`: the calls are thread-safe; `PMIx_Init` is counted, so the host's MPI may use the
//! library too; `PMIx_Put` copies its value; the value from `PMIx_Get` is the caller's to free. A fence's own timeout
//! is optional for servers, so the waiting is done on another thread.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use rankwire_core::{Error, Result};
use rankwire_shm::list_ancestors;

use crate::Bootstrap;

const LIBRARY_NAME: &str = "libpmix.so.2";

// These types and constants are part of the PMIx standard's ABI.
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;
const GLOBAL: u8 = 3;
const RANK_WILDCARD: u32 = u32::MAX - 1;

#[derive(Clone, Copy)]
#[repr(C)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    bytes: Bytes,
    /// The size of the largest member.
    whole: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes(*const u8, usize);

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// How long to wait for each rank's entry when looking for the one that is missing.
const ENQUIRY: Duration = Duration::from_secs(2);

struct Client {
    me: Proc,
    /// A child that was forked since must not finalise.
    process: u32,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// Connected once, since not every server takes a client back, and a program may run several worlds in turn.
static CLIENT: OnceLock<Result<Client>> = OnceLock::new();
/// Makes each call's key a new one.
static CALLS: AtomicU32 = AtomicU32::new(0);
/// A thread is still inside a call that timed out.
static STUCK: AtomicBool = AtomicBool::new(false);

/// The job that `mpirun` or `srun` started.
pub struct Pmix {
    client: &'static Client,
    size: u32,
    timeout: Duration,
}

impl Pmix {
    /// Whether a launcher that serves PMIx started this process.
    pub fn is_offered() -> bool {
        ["PMIX_NAMESPACE", "PMIX_RANK"].iter().all(|name| std::env::var_os(name).is_some())
    }

    /// Connects to the launcher. Each all-gather then waits at most `timeout` for the other processes.
    pub fn join(timeout: Duration) -> Result<Pmix> {
        let client = CLIENT.get_or_init(Client::start).as_ref().map_err(Error::clone)?;
        if STUCK.load(SeqCst) {
            return Err(Error::transport("an earlier world of this job did not start, so no other can"));
        }
        // SAFETY: `get` has checked that the value is of this kind.
        let size = client.get(RANK_WILDCARD, c"pmix.job.size", UINT32, |data| unsafe { data.uint32 })?;
        Ok(Pmix { client, size, timeout })
    }

    /// The first rank whose entry cannot be had.
    fn absentee(&self, key: CString) -> Option<u32> {
        let (client, size, (found, finds)) = (self.client, self.size, mpsc::channel());
        let enquire =
            move || (0..size).try_for_each(|rank| client.entry(rank, &key).ok().and_then(|_| found.send(()).ok()));
        std::thread::Builder::new().name("rankwire-pmix".into()).spawn(enquire).ok()?;
        (0..size).find(|_| finds.recv_timeout(ENQUIRY).is_err())
    }
}

impl Bootstrap for Pmix {
    fn index(&self) -> usize {
        self.client.me.rank as usize
    }

    fn all_gather(&mut self, entry: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let key = CString::new(format!("rankwire.{}", CALLS.fetch_add(1, SeqCst))).map_err(Error::other)?;
        let (client, size, name, (done, outcome)) = (self.client, self.size, key.clone(), mpsc::channel());
        let gather = move || {
            client.share(&name, &entry).and_then(|()| (0..size).map(|rank| client.entry(rank, &name)).collect())
        };
        std::thread::Builder::new().name("rankwire-pmix".into()).spawn(move || drop(done.send(gather())))?;
        outcome.recv_timeout(self.timeout).unwrap_or_else(|_| {
            STUCK.store(true, SeqCst);
            let who = self.absentee(key).map_or_else(|| "a rank".into(), |rank| format!("rank {rank}"));
            Err(Error::transport(format_args!(
                "{who} did not join the job within {:?}; see its output, or raise RANKWIRE_START_TIMEOUT",
                self.timeout
            )))
        })
    }
}

/// Prefers a library that the host program has loaded, since a process can hold only one, and then the launcher's,
/// which matches its server and need not be on the loader's path.
fn open_library() -> Result<Library, libloading::Error> {
    // SAFETY: its constructors have no preconditions. Its plug-ins need its symbols to be global.
    let open = |path: &Path, flags| unsafe {
        Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NODELETE | flags)
    };
    let name = Path::new(LIBRARY_NAME);
    let preferred = open(name, libc::RTLD_NOLOAD).ok();
    let preferred = preferred.or_else(|| list_launcher_libraries().find_map(|path| open(&path, 0).ok()));
    preferred.map_or_else(|| open(name, 0), Ok)
}

/// The libraries that this process's ancestors have mapped. The launcher's daemon is one of those, on every machine.
/// Where it is hidden, as from a container, Open MPI 5 still names its library directory.
fn list_launcher_libraries() -> impl Iterator<Item = PathBuf> {
    let mapped = list_ancestors("self").filter_map(|pid| {
        let maps = std::fs::read(format!("/proc/{}/maps", pid.as_raw_pid())).ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
        let is_library = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(LIBRARY_NAME.as_bytes());
        paths.find(|path| path.file_name().is_some_and(is_library)).map(Path::to_owned)
    });
    let directory = std::env::var_os("OMPI_LIBDIR_LOC").map(PathBuf::from).filter(|path| path.is_absolute());
    mapped.chain(directory.map(|directory| directory.join(LIBRARY_NAME)))
}

impl Client {
    fn start() -> Result<Client> {
        let missing = |error: libloading::Error| {
            // The loader's message is the error's source.
            let error = std::error::Error::source(&error).unwrap_or(&error);
            Error::transport(format_args!(
                "a launcher started this process with PMIx, but its library is not available ({error}); install it \
                 with `apt install libpmix2` or `dnf install pmix`, or add the launcher's to LD_LIBRARY_PATH"
            ))
        };
        let library = open_library().map_err(missing)?;
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: each signature is that in `pmix.h`, and the library is never unloaded.
                *unsafe { library.get($name) }.map_err(missing)?
            };
        }
        let init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int = function!(b"PMIx_Init");
        let mut client = Client {
            me: Proc { namespace: [0; 256], rank: 0 },
            process: std::process::id(),
            finalize: function!(b"PMIx_Finalize"),
            put: function!(b"PMIx_Put"),
            commit: function!(b"PMIx_Commit"),
            fence: function!(b"PMIx_Fence"),
            get: function!(b"PMIx_Get"),
            error_string: function!(b"PMIx_Error_string"),
        };
        // SAFETY: it writes this process's name, and there are no directives.
        let status = unsafe { init(&mut client.me, null_mut(), 0) };
        client.check(status, "reach the launcher")?;
        // SAFETY: the function takes no arguments and does not unwind.
        unsafe { libc::atexit(finalize) };
        Ok(client)
    }

    fn check(&self, status: c_int, what: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static C string for any value.
        let why = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::transport(format_args!("PMIx could not {what}: {why}")))
    }

    /// Publishes an entry, and waits until every process has.
    fn share(&self, key: &CStr, entry: &[u8]) -> Result<()> {
        let mut value = Value { kind: BYTE_OBJECT, data: Data { whole: [0; 3] } };
        value.data.bytes = Bytes(entry.as_ptr(), entry.len());
        // SAFETY: the key and the bytes are copied during the call.
        self.check(unsafe { (self.put)(GLOBAL, key.as_ptr(), &mut value) }, "publish this process's address")?;
        // SAFETY: the client is initialised.
        self.check(unsafe { (self.commit)() }, "publish this process's address")?;
        let mut collect = Info { key: [0; 512], flags: 0, value: Value { kind: BOOL, data: Data { whole: [0; 3] } } };
        collect.key[..12].copy_from_slice(b"pmix.collect");
        collect.value.data.flag = true;
        let everyone = Proc { rank: RANK_WILDCARD, ..self.me };
        // SAFETY: each array has the one element that its length says.
        self.check(unsafe { (self.fence)(&everyone, 1, &collect, 1) }, "gather the job's processes")
    }

    fn entry(&self, rank: u32, key: &CStr) -> Result<Vec<u8>> {
        // SAFETY: `get` has checked that the value is a byte object, whose bytes are ours to free.
        self.get(rank, key, BYTE_OBJECT, |data| unsafe {
            let Bytes(start, len) = data.bytes;
            let entry = if start.is_null() { Vec::new() } else { std::slice::from_raw_parts(start, len).to_vec() };
            libc::free(start.cast_mut().cast());
            entry
        })
    }

    fn get<T>(&self, rank: u32, key: &CStr, kind: u16, read: impl FnOnce(&Data) -> T) -> Result<T> {
        let (what, mut value) = (format!("get {} from rank {rank}", key.to_string_lossy()), null_mut());
        // SAFETY: the name and the key last for the call, and there are no directives.
        self.check(unsafe { (self.get)(&Proc { rank, ..self.me }, key.as_ptr(), null(), 0, &mut value) }, &what)?;
        // SAFETY: on success it is null or a value from `malloc`.
        let found = unsafe { value.as_ref() }.filter(|value| value.kind == kind).map(|value| read(&value.data));
        // SAFETY: as above, and it is not used again.
        unsafe { libc::free(value.cast::<c_void>()) };
        found.ok_or_else(|| Error::transport(format_args!("PMIx could not {what}: it has another type")))
    }
}

/// A launcher takes a process that exits without this for one that crashed.
extern "C" fn finalize() {
    if let Some(Ok(client)) = CLIENT.get()
        && client.process == std::process::id()
        && !STUCK.load(SeqCst)
    {
        // SAFETY: it balances the one `PMIx_Init`.
        unsafe { (client.finalize)(null(), 0) };
    }
}
