//! Builds the host shim: libraries that a child process loads in place of NVIDIA's.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

const SOURCES: [(&str, &str); 6] = [
    ("blocks.h", include_str!("blocks.h")),
    ("cuda.h", include_str!("cuda.h")),
    ("driver.cpp", include_str!("driver.cpp")),
    ("memory.h", include_str!("memory.h")),
    ("nvrtc.cpp", include_str!("nvrtc.cpp")),
    ("streams.h", include_str!("streams.h")),
];

fn compiler() -> String {
    env::var("CXX").unwrap_or_else(|_| "c++".into())
}

/// Whether there is a C++ compiler that can build it: GCC 12 or Clang 15, or later, on Linux.
pub fn can_build() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let macros = Command::new(compiler()).args(["-dM", "-E", "-x", "c++", "/dev/null"]).output();
        macros.is_ok_and(|macros| String::from_utf8_lossy(&macros.stdout).contains("__FLT16_MAX__"))
    });
    cfg!(target_os = "linux") && *ANSWER
}

/// A directory with the shim's libraries and its kernel cache.
pub struct Shim(TempDir);

impl Shim {
    pub fn build() -> Self {
        let shim = Self(TempDir::new().unwrap());
        let (directory, compiler) = (shim.path(), compiler());
        for (name, text) in SOURCES {
            fs::write(directory.join(name), text).unwrap();
        }
        let options = "-std=c++17 -O1 -shared -fPIC -fno-strict-aliasing";
        let checks = "-fsanitize=shift,bounds,alignment -fsanitize-undefined-trap-on-error";
        let kernels = format!("{compiler} {options} {checks} -include '{}/cuda.h'", directory.display());
        for (source, library) in [("driver.cpp", "libcuda.so"), ("nvrtc.cpp", "libnvrtc.so.13")] {
            let status = Command::new(&compiler)
                .args(options.split(' '))
                .args([&format!("-DSHIM_COMPILE={kernels:?}"), source, "-o", library, "-ldl"])
                .current_dir(directory)
                .status();
            assert!(status.unwrap().success(), "{source} did not compile");
        }
        shim
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Makes `command` run on the shim.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("LD_LIBRARY_PATH", self.path()).env("RANKWIRE_CACHE_DIR", self.path().join("cache"))
    }
}
