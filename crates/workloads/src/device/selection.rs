//! The rule behind [`Device::Auto`](super::Device::Auto).
//!
//! It estimates the time that a GPU would save on the input, and compares that with the cost of starting CUDA. The
//! costs are round figures for the default DNA parameters and a filter that exceeds the caches.

use crate::files::Input;

/// Starting and ending CUDA, with a margin for a first run that compiles the kernels. Where the devices are about
/// equally fast, the CPU is the better choice: it takes no GPU from another program.
const GPU_STARTUP_SECONDS: f64 = 1.5;

/// One thread decompresses, at gzip's speed at best, and neither device can go faster.
const DECOMPRESSION_SECONDS_PER_GB: f64 = 1.0;

/// Sequence files shrink at least this much.
const COMPRESSION_RATIO: f64 = 3.0;

/// What a job does with its input.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Build,
    Screen,
}

/// The core-seconds that a gigabyte of text takes on each device.
struct Costs {
    on_cpu: f64,
    /// Reading, parsing and writing, which stay on the ranks.
    with_gpu: f64,
}

impl Operation {
    fn get_costs(self) -> Costs {
        match self {
            Self::Build => Costs { on_cpu: 10.0, with_gpu: 1.0 },
            // For FASTQ, of which half is quality scores.
            Self::Screen => Costs { on_cpu: 2.0, with_gpu: 1.0 },
        }
    }

    fn estimate_saved_seconds(self, stored_bytes: u64, is_compressed: bool, core_count: usize) -> f64 {
        let (ratio, floor) = if is_compressed { (COMPRESSION_RATIO, DECOMPRESSION_SECONDS_PER_GB) } else { (1.0, 0.0) };
        let estimate_seconds = |cost: f64| stored_bytes as f64 * 1e-9 * ratio * (cost / core_count as f64).max(floor);
        let Costs { on_cpu, with_gpu } = self.get_costs();
        estimate_seconds(on_cpu) - estimate_seconds(with_gpu)
    }
}

/// Whether a GPU saves more time than its start costs. A pipe counts as empty, since its size is unknown.
pub(super) fn is_gpu_faster(operation: Operation, inputs: &[Input], core_count: usize) -> bool {
    let estimate = |input: &Input| {
        input.len().map_or(0.0, |len| operation.estimate_saved_seconds(len, input.open_plain().is_none(), core_count))
    };
    inputs.iter().map(estimate).sum::<f64>() > GPU_STARTUP_SECONDS
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;

    use super::*;

    /// The choice for a sparse file of `megabytes` that starts with `head`.
    fn chooses_gpu(operation: Operation, head: &[u8], megabytes: u64, core_count: usize) -> bool {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(head).unwrap();
        file.as_file().set_len(megabytes * 1_000_000).unwrap();
        is_gpu_faster(operation, &[Input::new(file.path()).unwrap()], core_count)
    }

    #[test]
    fn the_gpu_takes_inputs_that_are_large_for_the_cores() {
        for operation in [Operation::Build, Operation::Screen] {
            assert!(chooses_gpu(operation, b">", 10_000, 4));
            assert!(!chooses_gpu(operation, b">", 10_000, 256));
            assert!(!chooses_gpu(operation, b">", 50, 1));
        }
    }

    #[test]
    fn the_cpu_takes_inputs_that_one_reader_limits() {
        let gzip = b"\x1f\x8b";
        assert!(!chooses_gpu(Operation::Screen, gzip, 100_000, 8));
        assert!(chooses_gpu(Operation::Build, gzip, 1000, 2));
        assert!(!is_gpu_faster(Operation::Build, &[Input::new(Path::new("-")).unwrap()], 1));
    }
}
