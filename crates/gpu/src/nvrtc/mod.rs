//! Selects the installed NVRTC that suits the driver and the GPU, and compiles CUDA C with it.

mod library;
mod target;

use std::sync::LazyLock;

use cudarc::driver::sys;

use crate::driver::is_driver_installed;
use crate::error::{Error, Result};
use library::Nvrtc;
use target::{Target, Version};

/// The newest major version whose library is tried even if the driver is older, so that an error can name it.
const NEWEST_KNOWN_MAJOR: u32 = 13;

type LazyNvrtc = LazyLock<Option<Nvrtc>, Box<dyn FnOnce() -> Option<Nvrtc> + Send>>;

/// The libraries in order of preference. Each is loaded when the search first reaches it, and is never unloaded.
static CANDIDATES: LazyLock<Vec<LazyNvrtc>> = LazyLock::new(|| {
    let driver_major = get_driver_version().map_or(NEWEST_KNOWN_MAJOR, |version| version.major);
    let format_name = |major| format!("libnvrtc.so.{major}");
    // Every release from 11.2 to 11.8 has the soname of 11.2. The unversioned name may be any release.
    let names = (12..=driver_major).rev().map(format_name).chain(["libnvrtc.so.11.2".into(), "libnvrtc.so".into()]);
    let newer_names = (driver_major + 1..=driver_major.max(NEWEST_KNOWN_MAJOR) + 1).map(format_name);
    names.chain(newer_names).map(|name| LazyNvrtc::new(Box::new(move || Nvrtc::load(&name)))).collect()
});

/// The newest CUDA version that the driver supports, or `None` without a driver. It does not start the driver.
pub(crate) fn get_driver_version() -> Option<Version> {
    let mut encoded = 0;
    // SAFETY: the library is present, and this function may precede `cuInit` and writes one `int`.
    let succeeded = is_driver_installed() && unsafe { sys::cuDriverGetVersion(&mut encoded) }.result().is_ok();
    succeeded.then_some(Version { major: encoded as u32 / 1000, minor: encoded as u32 % 1000 / 10 })
}

fn iter_installed() -> impl Iterator<Item = &'static Nvrtc> {
    CANDIDATES.iter().filter_map(|candidate| candidate.as_ref())
}

/// Loads the preferred NVRTC ahead of its first use. That takes 0.3 s if its 100 MB are not in the page cache.
pub(crate) fn preload() {
    iter_installed().next();
}

/// An NVRTC, and what it must generate for the GPUs of one compute capability.
pub(crate) struct Compiler {
    nvrtc: &'static Nvrtc,
    target: Target,
}

impl Compiler {
    /// Selects the first NVRTC that generates a cubin which the driver loads, or else the first whose PTX it accepts.
    pub(crate) fn select(capability: (u32, u32)) -> Result<Self> {
        let (mut ptx_compiler, mut reasons) = (None, Vec::new());
        for nvrtc in iter_installed() {
            match Target::select(nvrtc.version, &nvrtc.architectures, get_driver_version(), capability) {
                Ok(target @ Target::Cubin(_)) => return Ok(Self { nvrtc, target }),
                Ok(target @ Target::Ptx(_)) => ptx_compiler = ptx_compiler.or(Some(Self { nvrtc, target })),
                // The unversioned name is usually a link to one of the others.
                Err(reason) if reasons.contains(&reason) => {}
                Err(reason) => reasons.push(reason),
            }
        }
        ptx_compiler.ok_or_else(|| match reasons.is_empty() {
            true => Error::NoNvrtc,
            false => Error::IncompatibleNvrtc {
                driver_version: get_driver_version().map(|version| (version.major, version.minor)),
                capability,
                reasons,
            },
        })
    }

    /// Everything but the source that determines the image.
    pub(crate) fn format_cache_key(&self) -> String {
        format!("{} {}", self.nvrtc.version, self.target)
    }

    pub(crate) fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.nvrtc.compile(source, self.target)
    }
}

/// Compiles CUDA C++17 to an image for `cuModuleLoadData` on GPUs of one compute capability.
///
/// The image is a cubin, or NUL-terminated PTX if the GPU is newer than every usable NVRTC. It needs NVRTC, but no GPU
/// or driver. If a driver is installed, the image is one that it can load.
///
/// # Errors
///
/// [`Error::NoNvrtc`], [`Error::IncompatibleNvrtc`], or [`Error::Compile`] with the compiler's log.
pub fn compile(source: &str, capability: (u32, u32)) -> Result<Vec<u8>> {
    Compiler::select(capability)?.compile(source)
}
