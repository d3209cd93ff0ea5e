//! NVRTC, the kernel cache, and what happens when NVIDIA's libraries are missing.

use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use libtest_mimic::{Failed, Trial};
use rankwire_bloom::KeyHash;
use rankwire_collectives::{LogicalAnd, Min, Operator, Sum};
use rankwire_core::Element;
use rankwire_gpu::{Device, Error, compile, gpus, source};
use rankwire_numeric::{bf16, f16};

use crate::actor::{assert_says, users_kernels_run};
use crate::shim::{self, Shim};
use crate::{Case, LazyShim, block_on, cases, child, kmer, nvrtc_selection, passes, shim_trial};

pub fn steps() -> Vec<Case> {
    cases![OnRequest: users_kernels_run, lacks_nvrtc, nvrtc_is_missing, print_probe_error].into()
}

pub fn trials(shim: &LazyShim) -> Vec<Trial> {
    let has_nvrtc = !matches!(compile("", (9, 0)), Err(Error::NoNvrtc | Error::IncompatibleNvrtc { .. }));
    let compiles = |name: String, source: String, capability: (u32, u32)| {
        let body = move || {
            let image = compile(&source, capability)?;
            let is_ptx = CStr::from_bytes_with_nul(&image).is_ok_and(|text| text.to_string_lossy().contains(".entry"));
            assert!(image.starts_with(b"\x7fELF") || is_ptx, "the image is neither a cubin nor PTX");
            Ok(())
        };
        Trial::test(format!("nvrtc::{name}_sm{}{}", capability.0, capability.1), body).with_ignored_flag(!has_nvrtc)
    };
    let mut trials = Vec::new();
    for capability in [(7, 5), (9, 0), (12, 0)] {
        let modules = [
            ("f16", source::float16::<f16>()),
            ("bf16", source::float16::<bf16>()),
            ("keys32", source::keys::<u32>()),
            ("keys64", source::keys::<u64>()),
            ("hashes", source::keys::<KeyHash>()),
            ("bits", source::bits()),
            ("bf16_sum", source::collectives(bf16::DATATYPE, Operator::<bf16>::code(&Sum), 128).unwrap()),
            ("f64_min", source::collectives(f64::DATATYPE, Operator::<f64>::code(&Min), 3).unwrap()),
            ("i8_and", source::collectives(i8::DATATYPE, Operator::<i8>::code(&LogicalAnd), 1).unwrap()),
            ("kmer", source::kmer(&Default::default())),
        ];
        trials.extend(modules.map(|(name, source)| compiles(name.into(), source, capability)));
    }
    trials.extend(kmer::parameter_sets().map(|params| compiles(kmer::name(&params), source::kmer(&params), (9, 0))));

    let future_gpu = || {
        assert!(
            CStr::from_bytes_with_nul(&compile(&source::bits(), (99, 0))?)?.to_str()?.contains(".entry count_hits")
        );
        Ok(())
    };
    // A driver that is older than NVRTC accepts none of its PTX.
    let has_ptx = !matches!(compile("", (99, 0)), Err(Error::NoNvrtc | Error::IncompatibleNvrtc { .. }));
    trials.push(Trial::test("nvrtc::a_future_gpu_gets_ptx", future_gpu).with_ignored_flag(!has_ptx));

    let has_driver = !matches!(gpus(), Err(Error::NoDriver));
    let no_driver = || {
        assert_says(block_on(Device::for_rank(0)).unwrap_err(), "NVIDIA driver (libcuda.so.1)");
        Ok(())
    };
    trials.push(Trial::test("a_missing_driver_is_an_error", no_driver).with_ignored_flag(has_driver));
    // One that the loader finds without LD_LIBRARY_PATH cannot be hidden.
    let can_hide_nvrtc = passes(child("libraries::lacks_nvrtc").env_remove("LD_LIBRARY_PATH")).is_ok();
    let missing_nvrtc = shim_trial("a_missing_nvrtc_is_an_error", shim, a_missing_nvrtc_is_an_error);
    trials.push(missing_nvrtc.with_ignored_flag(!(can_hide_nvrtc && shim::can_build())));
    trials.extend(nvrtc_selection::list_trials(shim, can_hide_nvrtc && shim::can_build()));
    trials.push(shim_trial("the_cache_is_reused_and_repaired", shim, the_cache_is_reused_and_repaired));
    trials
}

fn lacks_nvrtc() {
    assert!(matches!(compile("", (9, 0)), Err(Error::NoNvrtc)));
}

fn nvrtc_is_missing() {
    assert_says(gpus().unwrap_err(), "install the CUDA toolkit");
    assert_says(block_on(Device::open(0)).unwrap_err(), "NVRTC");
}

fn print_probe_error() {
    let error = gpus().unwrap_err();
    assert!(matches!(error, Error::IncompatibleNvrtc { .. }), "{error}");
    println!("{error}");
}

fn a_missing_nvrtc_is_an_error(shim: &Shim) -> Result<(), Failed> {
    let only_driver = tempfile::tempdir()?;
    symlink(shim.path().join("libcuda.so"), only_driver.path().join("libcuda.so"))?;
    passes(child("libraries::nvrtc_is_missing").env("LD_LIBRARY_PATH", only_driver.path()))
}

fn the_cache_is_reused_and_repaired(shim: &Shim) -> Result<(), Failed> {
    let cache = tempfile::tempdir()?;
    let run =
        |cache: &Path| passes(shim.apply(&mut child("libraries::users_kernels_run")).env("RANKWIRE_CACHE_DIR", cache));
    run(cache.path())?;
    let files: Vec<PathBuf> = fs::read_dir(&cache)?.map(|entry| entry.unwrap().path()).collect();
    let [file] = &files[..] else { panic!("one kernel should be cached, not {files:?}") };
    let first = fs::metadata(file)?;

    run(cache.path())?;
    assert_eq!(fs::metadata(file)?.ino(), first.ino(), "it was compiled again");

    fs::write(file, &fs::read(file)?[..100])?;
    run(cache.path())?;
    assert!(fs::metadata(file)?.len() > 100, "it was not repaired");

    let cannot_be_made = file.join("below a file");
    run(&cannot_be_made)
}
