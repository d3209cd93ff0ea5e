//! Finds GPUs. cudarc panics when a library is missing, so every path into it starts here.

use std::{fmt, thread};

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{DriverError, result};

use crate::driver::is_driver_installed;
use crate::error::{During, Error, Result, describe};
use crate::nvrtc::{self, Compiler, get_driver_version};

/// A GPU that the driver offers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// Its number, for [`Device::open`](crate::Device::open).
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Its memory in bytes.
    pub memory: usize,
    /// Its compute capability: `(9, 0)` for an H100.
    pub capability: (u32, u32),
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.capability;
        write!(f, "{} ({} MiB, compute capability {major}.{minor})", self.name, self.memory >> 20)
    }
}

/// Lists this machine's GPUs, of which there is at least one, or says why none can be used.
///
/// The first call starts the driver, which may block for a second.
///
/// # Errors
///
/// [`Error::NoDriver`], [`Error::NoGpu`], [`Error::NoNvrtc`], or [`Error::IncompatibleNvrtc`] if kernels can be
/// compiled for none of the GPUs.
pub fn gpus() -> Result<Vec<Gpu>> {
    if !is_driver_installed() {
        return Err(Error::NoDriver);
    }
    // cudarc panics on a function that the driver lacks.
    if let Some(version) = get_driver_version().filter(|version| (version.major, version.minor) < (11, 4)) {
        return Err(Error::NoGpu(format!("it supports CUDA {version}, and 11.4 or later is needed")));
    }
    let count = thread::scope(|scope| {
        // NVRTC loads while the driver starts. If the thread cannot be spawned, `Compiler::select` loads it.
        let _ = thread::Builder::new().spawn_scoped(scope, nvrtc::preload);
        result::init().and_then(|()| result::device::get_count()).map_err(|error| Error::NoGpu(describe(error)))
    })?;
    let gpus = (0..count as usize).map(|ordinal| inspect(ordinal).during(ordinal, "report its properties"));
    let gpus = gpus.collect::<Result<Vec<_>>>()?;
    let any_compiler = gpus.iter().map(|gpu| Compiler::select(gpu.capability)).reduce(Result::or);
    any_compiler.ok_or_else(|| Error::NoGpu("it counts none".into()))??;
    Ok(gpus)
}

fn inspect(ordinal: usize) -> Result<Gpu, DriverError> {
    let device = result::device::get(ordinal as i32)?;
    // SAFETY: `device` came from the driver.
    let attribute = |which| unsafe { result::device::get_attribute(device, which) }.map(|value| value as u32);
    Ok(Gpu {
        ordinal,
        name: result::device::get_name(device)?,
        // SAFETY: as above.
        memory: unsafe { result::device::total_mem(device) }?,
        capability: (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
    })
}
