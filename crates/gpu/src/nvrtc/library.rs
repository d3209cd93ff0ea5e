//! Bindings to one NVRTC library. cudarc's load only the first name that resolves, whatever its version.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;

use super::target::{Target, Version};
use crate::error::{Error, Result};

/// `nvrtcResult`, which is 0 for success.
type Status = c_int;
/// `nvrtcProgram`.
type Handle = *mut c_void;
type Strings = *const *const c_char;

/// A loaded NVRTC.
pub(super) struct Nvrtc {
    library: Library,
    pub(super) version: Version,
    /// Empty before NVRTC 11.2, which cannot list them.
    pub(super) architectures: Vec<u32>,
}

impl Nvrtc {
    /// Returns `None` if the dynamic loader has no NVRTC under `name`.
    pub(super) fn load(name: &str) -> Option<Self> {
        // SAFETY: NVRTC's initialisers have no preconditions.
        let library = unsafe { Library::new(name) };
        let library = library.inspect_err(|error| tracing::debug!(?error, name, "could not load NVRTC")).ok()?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the signature is nvrtc.h's, and the function writes one `int` to each argument.
        let status = unsafe {
            library.get::<unsafe extern "C" fn(*mut u32, *mut u32) -> Status>("nvrtcVersion").ok()?(
                &mut major, &mut minor,
            )
        };
        let mut nvrtc = Self { library, version: Version { major, minor }, architectures: Vec::new() };
        nvrtc.architectures = nvrtc.list_architectures().unwrap_or_default();
        (status == 0).then_some(nvrtc)
    }

    fn list_architectures(&self) -> Result<Vec<u32>> {
        type Query = unsafe extern "C" fn(*mut u32) -> Status;
        let mut count = 0;
        // SAFETY: the signature is nvrtc.h's, and the function writes one `int`.
        unsafe { self.call("nvrtcGetNumSupportedArchs", |query: Query| query(&mut count)) }?;
        let mut architectures = vec![0; count as usize];
        // SAFETY: the signature is nvrtc.h's, and the function writes `count` elements.
        unsafe { self.call("nvrtcGetSupportedArchs", |query: Query| query(architectures.as_mut_ptr())) }?;
        Ok(architectures)
    }

    pub(super) fn compile(&self, source: &str, target: Target) -> Result<Vec<u8>> {
        type Compile = unsafe extern "C" fn(Handle, c_int, Strings) -> Status;
        let program = Program::new(self, source)?;
        let architecture = format!("--gpu-architecture={target}\0");
        let options = [architecture.as_ptr().cast(), c"--std=c++17".as_ptr()];
        // SAFETY: the signature is nvrtc.h's, the program is live, and each option is NUL-terminated.
        let compiled = unsafe {
            self.call("nvrtcCompileProgram", |compile: Compile| {
                compile(program.handle, options.len() as c_int, options.as_ptr())
            })
        };
        compiled.map_err(|error| program.get_log().map_or(error, Error::Compile))?;
        program.get_output(match target {
            Target::Cubin(_) => "nvrtcGetCUBIN",
            Target::Ptx(_) => "nvrtcGetPTX",
        })
    }

    /// Passes the function called `name` to `invoke`, and checks the status that it returns.
    ///
    /// # Safety
    ///
    /// `F` must be that function's pointer type.
    unsafe fn call<F: Copy>(&self, name: &str, invoke: impl FnOnce(F) -> Status) -> Result<()> {
        let fail = |problem: &str| Error::Compile(format!("{name} of NVRTC {} {problem}", self.version));
        // SAFETY: the caller guarantees the type, and the library stays loaded while `invoke` runs.
        let function = unsafe { self.library.get::<F>(name) }.map_err(|_| fail("is missing"))?;
        match invoke(*function) {
            0 => Ok(()),
            status => Err(fail(&format!("returned nvrtcResult {status}"))),
        }
    }
}

/// Owns a live `nvrtcProgram`.
struct Program<'a> {
    nvrtc: &'a Nvrtc,
    handle: Handle,
    /// NVRTC does not document that it copies the source.
    _source: CString,
}

impl<'a> Program<'a> {
    fn new(nvrtc: &'a Nvrtc, source: &str) -> Result<Self> {
        type Create =
            unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> Status;
        let source = CString::new(source).map_err(|_| Error::Compile("the source holds a NUL byte".into()))?;
        let mut handle = null_mut();
        // SAFETY: the signature is nvrtc.h's, both strings outlive the program, and with no headers the arrays may be
        // null.
        unsafe {
            nvrtc.call("nvrtcCreateProgram", |create: Create| {
                create(&mut handle, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null())
            })
        }?;
        Ok(Self { nvrtc, handle, _source: source })
    }

    /// `getter` is `nvrtcGetCUBIN`, `nvrtcGetPTX` or `nvrtcGetProgramLog`. Text includes its terminating NUL.
    fn get_output(&self, getter: &str) -> Result<Vec<u8>> {
        type Get<T> = unsafe extern "C" fn(Handle, *mut T) -> Status;
        let mut size = 0;
        // SAFETY: each getter's size function has this signature in nvrtc.h, and the program is live.
        unsafe { self.nvrtc.call(&format!("{getter}Size"), |get: Get<usize>| get(self.handle, &mut size)) }?;
        let mut output = vec![0; size];
        // SAFETY: each getter has this signature in nvrtc.h, and writes `size` bytes.
        unsafe { self.nvrtc.call(getter, |get: Get<u8>| get(self.handle, output.as_mut_ptr())) }?;
        Ok(output)
    }

    fn get_log(&self) -> Option<String> {
        let log = self.get_output("nvrtcGetProgramLog").ok()?;
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').trim_end().to_owned();
        (!log.is_empty()).then_some(log)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        type Destroy = unsafe extern "C" fn(*mut Handle) -> Status;
        // SAFETY: the signature is nvrtc.h's, and the program is live and is not used again.
        let _ = unsafe { self.nvrtc.call("nvrtcDestroyProgram", |destroy: Destroy| destroy(&mut self.handle)) };
    }
}
