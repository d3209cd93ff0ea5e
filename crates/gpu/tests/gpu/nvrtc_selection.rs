//! Which of several installed NVRTCs compiles a kernel, and to what, for each driver and GPU.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use libtest_mimic::{Failed, Trial};

use crate::shim::Shim;
use crate::{LazyShim, child, passes, shim_trial};

/// A machine's driver version as `cuDriverGetVersion` gives it, its GPUs' architecture, and its NVRTC libraries.
#[derive(Clone, Copy)]
struct Machine(u32, u32, &'static [Library]);

/// The name that the dynamic loader finds, and the version.
type Library = (&'static str, &'static str);

const V11_8: Library = ("libnvrtc.so.11.2", "11.8");
const V12_4: Library = ("libnvrtc.so.12", "12.4");
const V12_8: Library = ("libnvrtc.so.12", "12.8");
const V13_0: Library = ("libnvrtc.so.13", "13.0");

const fn link_unversioned(version: &'static str) -> Library {
    ("libnvrtc.so", version)
}

/// Each with the NVRTC version and the target that are expected.
const COMPATIBLE: &[(&str, Machine, &str)] = &[
    ("newest_version_wins", Machine(13000, 90, &[V11_8, V12_8, V13_0]), "13.0 sm_90"),
    ("versioned_name_wins", Machine(13000, 90, &[link_unversioned("12.4"), V13_0]), "13.0 sm_90"),
    ("unversioned_name_alone", Machine(13000, 90, &[link_unversioned("12.4")]), "12.4 sm_90"),
    ("newer_major_is_skipped", Machine(12040, 90, &[link_unversioned("13.0"), V13_0, V12_4]), "12.4 sm_90"),
    ("newer_minor_gives_a_cubin", Machine(12000, 90, &[V12_8]), "12.8 sm_90"),
    ("cuda_11", Machine(12040, 80, &[V11_8, V13_0]), "11.8 sm_80"),
    ("future_major", Machine(15000, 90, &[V13_0, ("libnvrtc.so.15", "15.0")]), "15.0 sm_90"),
    ("old_gpu_takes_an_older_version", Machine(13000, 70, &[V12_8, V13_0]), "12.8 sm_70"),
    ("new_gpu_takes_ptx", Machine(13000, 120, &[V11_8, V12_4]), "12.4 compute_90"),
    ("unlisted_gpu_takes_older_ptx", Machine(13000, 103, &[V12_8]), "12.8 compute_100"),
    ("cubin_wins_over_ptx", Machine(13000, 120, &[V12_4, link_unversioned("12.8")]), "12.8 sm_120"),
];

/// Each with a part of the expected error.
const INCOMPATIBLE: &[(&str, Machine, &str)] = &[
    (
        "newer_major_than_the_driver",
        Machine(12040, 90, &[V13_0, link_unversioned("13.0")]),
        "capability 9.0 with a driver for CUDA 12.4 (NVRTC 13.0 needs a driver for CUDA 13.0 or later);",
    ),
    ("gpu_too_old", Machine(13000, 70, &[V13_0]), "NVRTC 13.0 needs compute capability 7.5 or later"),
    (
        "ptx_newer_than_the_driver",
        Machine(12040, 103, &[V12_8]),
        "CUDA 12.4 (NVRTC 12.8 has only PTX for this GPU, which needs a driver for CUDA 12.8)",
    ),
    (
        "every_version_is_named",
        Machine(12040, 80, &[link_unversioned("11.1"), V13_0]),
        "NVRTC 11.1 is older than 11.2, the oldest supported version; NVRTC 13.0 needs",
    ),
];

/// They are ignored unless `can_run`: an NVRTC on the system's library path would take part in the selection.
pub fn list_trials(shim: &LazyShim, can_run: bool) -> Vec<Trial> {
    let compatible = COMPATIBLE.iter().map(|&(name, machine, expected)| {
        shim_trial(&format!("nvrtc_selection::{name}"), shim, move |shim| {
            let cache = tempfile::tempdir()?;
            machine.run_kernel(shim, cache.path())?;
            assert_eq!(list_cached_targets(cache.path())?, [expected]);
            Ok(())
        })
    });
    let incompatible = INCOMPATIBLE.iter().map(|&(name, machine, expected)| {
        shim_trial(&format!("nvrtc_selection::{name}"), shim, move |shim| {
            let output = machine.run_step(shim, &mut child("libraries::print_probe_error"))?;
            assert!(output.contains(expected), "{expected:?} is not in: {output}");
            Ok(())
        })
    });
    let cache = shim_trial("nvrtc_selection::cache_key_covers_version_and_target", shim, check_cache_key);
    compatible.chain(incompatible).chain([cache]).map(|trial| trial.with_ignored_flag(!can_run)).collect()
}

fn check_cache_key(shim: &Shim) -> Result<(), Failed> {
    let cache = tempfile::tempdir()?;
    // The last machine's driver is the only difference from the first, and does not change the image.
    for machine in [
        Machine(13000, 90, &[V12_4]),
        Machine(13000, 90, &[V12_8]),
        Machine(13000, 120, &[V12_4]),
        Machine(12040, 90, &[V12_4]),
    ] {
        machine.run_kernel(shim, cache.path())?;
    }
    assert_eq!(list_cached_targets(cache.path())?, ["12.4 compute_90", "12.4 sm_90", "12.8 sm_90"]);
    Ok(())
}

impl Machine {
    fn run_kernel(self, shim: &Shim, cache_directory: &Path) -> Result<(), Failed> {
        self.run_step(shim, child("libraries::users_kernels_run").env("RANKWIRE_CACHE_DIR", cache_directory))?;
        Ok(())
    }

    /// Runs a child process that sees only this machine's libraries, and returns its standard output.
    fn run_step(self, shim: &Shim, command: &mut Command) -> Result<String, Failed> {
        let (Machine(driver_version, architecture, libraries), directory) = (self, tempfile::tempdir_in(shim.path())?);
        let directory = directory.path();
        symlink(shim.path().join("libcuda.so"), directory.join("libcuda.so"))?;
        for (index, (name, version)) in libraries.iter().enumerate() {
            let file = directory.join(format!("libnvrtc.so.{version}.{index}"));
            fs::copy(shim.path().join("libnvrtc.so.13"), &file)?;
            symlink(file, directory.join(name))?;
        }
        let output_path = directory.join("stdout");
        command.env("LD_LIBRARY_PATH", directory).stdout(fs::File::create(&output_path)?);
        command.env("SHIM_DRIVER_VERSION", driver_version.to_string()).env("SHIM_CAPABILITY", architecture.to_string());
        passes(command)?;
        Ok(fs::read_to_string(output_path)?)
    }
}

/// The last line of each cached image, where the stand-in writes its version and the target. Sorted.
fn list_cached_targets(cache_directory: &Path) -> Result<Vec<String>, Failed> {
    let mut targets = Vec::new();
    for entry in fs::read_dir(cache_directory)? {
        let image = fs::read(entry?.path())?;
        let line = str::from_utf8(image.rsplit(|&byte| byte == b'\n').next().unwrap())?;
        assert_eq!(line.ends_with('\0'), line.contains("compute_"), "exactly PTX is NUL-terminated: {line:?}");
        targets.push(line.trim_end_matches('\0').to_owned());
    }
    targets.sort();
    Ok(targets)
}
