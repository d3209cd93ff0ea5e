//! CUDA's compatibility rules between NVRTC, the driver and the GPU.

use std::fmt;

/// A CUDA release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A kind of image, with its architecture: 90 for compute capability 9.0. It displays as NVRTC's option value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    /// Machine code. Any driver of NVRTC's major version or a later one loads it.
    Cubin(u32),
    /// The driver compiles it for that architecture or any later one, unless NVRTC is newer than the driver.
    Ptx(u32),
}

impl Target {
    /// The best target of an NVRTC that supports `architectures`, or why it has none.
    pub(super) fn select(
        nvrtc_version: Version,
        architectures: &[u32],
        driver_version: Option<Version>,
        (major, minor): (u32, u32),
    ) -> Result<Self, String> {
        let reject = |reason: &str| Err(format!("NVRTC {nvrtc_version} {reason}"));
        let gpu_architecture = major.saturating_mul(10).saturating_add(minor);
        if driver_version.is_some_and(|driver| nvrtc_version.major > driver.major) {
            return reject(&format!("needs a driver for CUDA {}.0 or later", nvrtc_version.major));
        }
        let Some(oldest) = architectures.iter().min() else {
            return reject("is older than 11.2, the oldest supported version");
        };
        match architectures.iter().copied().filter(|&architecture| architecture <= gpu_architecture).max() {
            None => reject(&format!("needs compute capability {}.{} or later", oldest / 10, oldest % 10)),
            Some(newest) if newest == gpu_architecture => Ok(Self::Cubin(newest)),
            Some(newest) if driver_version.is_none_or(|driver| nvrtc_version <= driver) => Ok(Self::Ptx(newest)),
            Some(_) => reject(&format!("has only PTX for this GPU, which needs a driver for CUDA {nvrtc_version}")),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cubin(architecture) => write!(f, "sm_{architecture}"),
            Self::Ptx(architecture) => write!(f, "compute_{architecture}"),
        }
    }
}
