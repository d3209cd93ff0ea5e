use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

/// The result of a GPU operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a GPU could not be used, or why a task on it failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// NVIDIA's driver library could not be loaded.
    #[error("the NVIDIA driver (libcuda.so.1) was not found; install it, or run on the CPU")]
    NoDriver,
    /// The driver is installed but offers no GPU.
    #[error("the NVIDIA driver offers no GPU ({0}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or run on the CPU")]
    NoGpu(String),
    /// NVIDIA's run-time compiler could not be loaded.
    #[error(
        "NVRTC (libnvrtc.so, 11.2 or later), which compiles the GPU kernels, was not found; install the CUDA toolkit \
         or the nvidia-cuda-nvrtc package and put its library directory on LD_LIBRARY_PATH, or run on the CPU"
    )]
    NoNvrtc,
    /// NVRTC is installed, but no version of it suits both the driver and the GPU.
    #[error(
        "no installed NVRTC can compile for a GPU of compute capability {}.{}{} ({}); update the driver, or put an \
         NVRTC that suits both on LD_LIBRARY_PATH, or run on the CPU",
        capability.0,
        capability.1,
        driver_version.map(|(major, minor)| format!(" with a driver for CUDA {major}.{minor}")).unwrap_or_default(),
        reasons.join("; ")
    )]
    IncompatibleNvrtc {
        /// The newest CUDA version that the driver supports, if a driver is installed.
        driver_version: Option<(u32, u32)>,
        /// The GPU's compute capability.
        capability: (u32, u32),
        /// Each installed version, and why it cannot be used.
        reasons: Vec<String>,
    },
    /// The ordinal names no GPU.
    #[error("there is no GPU {ordinal}: this machine has {count}, numbered from 0")]
    NoSuchGpu {
        /// The ordinal asked for.
        ordinal: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// An allocation did not fit. The device stays usable.
    #[error(
        "GPU {ordinal} is out of memory: {requested} bytes were asked for and {free} are free; \
         use smaller buffers, or run on the CPU"
    )]
    OutOfMemory {
        /// The GPU.
        ordinal: usize,
        /// The bytes asked for.
        requested: u128,
        /// The bytes that were free.
        free: usize,
    },
    /// NVRTC refused a kernel's source.
    #[error("a GPU kernel did not compile:\n{0}")]
    Compile(String),
    /// A call into the driver failed.
    #[error("GPU {ordinal} could not {action}: {cause}")]
    Cuda {
        /// The GPU.
        ordinal: usize,
        /// What was being done.
        action: String,
        /// The driver's error, and what to do about it where that is known.
        cause: String,
    },
    /// The arguments do not fit together.
    #[error("{0}")]
    Invalid(String),
    /// A filter could not be made on the host.
    #[error(transparent)]
    Filter(#[from] rankwire_bloom::Error),
    /// The task's closure panicked. The device stays usable.
    #[error("a task on GPU {ordinal} panicked: {message}")]
    Panicked {
        /// The GPU.
        ordinal: usize,
        /// The panic's message.
        message: String,
    },
    /// The device actor could not be started or reached.
    #[error("the GPU's actor is not running: {0}")]
    Actor(String),
}

/// Lets a rank's body pass on a task's error with `?`.
impl From<Error> for rankwire_core::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// The driver's words for an error, with advice for those whose remedy they do not give.
pub(crate) fn describe(error: DriverError) -> String {
    let advice = match error.0 {
        CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
        | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
        | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUresult::CUDA_ERROR_LAUNCH_FAILED
        | CUresult::CUDA_ERROR_ASSERT => {
            "; a kernel faulted, after which CUDA refuses this process further work: find it with compute-sanitizer"
        }
        CUresult::CUDA_ERROR_INVALID_IMAGE | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU => {
            "; use an NVRTC whose major version is no newer than the driver's"
        }
        _ => "",
    };
    match error.error_string() {
        Ok(text) => format!("{} ({:?}){advice}", text.to_string_lossy(), error.0),
        Err(_) => format!("{:?}{advice}", error.0),
    }
}

/// Names the GPU and the action in a driver's error.
pub(crate) trait During<T> {
    fn during(self, ordinal: usize, action: impl std::fmt::Display) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, ordinal: usize, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| Error::Cuda { ordinal, action: action.to_string(), cause: describe(error) })
    }
}
