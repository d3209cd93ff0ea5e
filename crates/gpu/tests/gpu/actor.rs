//! Tasks, buffers and users' kernels.

use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use futures::future::try_join_all;
use rankwire_gpu::{Arg, Buffer, Device, Error, Grid, Result, Stream, gpus};

use crate::layouts::get_shim_function;
use crate::{Case, block_on, cases, device, size, task};

pub fn all() -> Vec<Case> {
    let mut all = Vec::from(cases![Everywhere:
        users_kernels_run,
        errors_fail_only_their_task,
        dropped_buffers_are_freed,
        waiting_leaves_the_runtime_free,
        tasks_overlap_and_the_rest_queue,
        a_dropped_task_still_runs,
        a_buffer_handed_over_in_mid_task_has_its_contents,
        ranks_take_the_gpus_in_turn,
    ]);
    all.extend(cases![OnShim: a_buffer_stays_on_its_gpu, a_refused_allocation_leaves_no_memory_reserved]);
    all.extend(cases![OnGpu: a_faulting_kernel_is_an_error]);
    all
}

pub const SCALE: &str = r#"
extern "C" __global__ void scale(float *values, float by, size_t len) {
  size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < len)
    values[i] *= by;
}"#;

pub fn scale(stream: &mut Stream, values: &mut Buffer<f32>, by: f32, threads: u32) -> Result<()> {
    let (kernel, len) = (stream.kernel(SCALE, "scale")?, values.len());
    // SAFETY: the arguments match, and the kernel stays below `len`.
    unsafe {
        stream.launch(&kernel, Grid::covering(len, threads), &[Arg::buffer(values), Arg::value(&by), Arg::value(&len)])
    }
}

fn a_buffer_handed_over_in_mid_task_has_its_contents() {
    let ((hand_over, handed), (finish, finished)) = (mpsc::channel(), mpsc::channel());
    let maker = device().run(move |stream| {
        hand_over.send(stream.upload(&[7u32; 1000])?).unwrap();
        finished.recv().unwrap();
        Ok(())
    });
    let values = task(move |stream| stream.download(&handed.recv().unwrap()));
    finish.send(()).unwrap();
    block_on(maker).unwrap();
    assert_eq!(values, [7; 1000]);
}

pub fn users_kernels_run() {
    for len in [0, 1, 1000] {
        let scaled = task(move |stream| {
            let mut values = stream.upload(&vec![1.5; len])?;
            scale(stream, &mut values, 4.0, 64)?;
            stream.download(&values)
        });
        assert_eq!(scaled, vec![6.0; len]);
    }
}

fn error_of<T: Send + 'static>(work: impl FnOnce(&mut Stream) -> Result<T> + Send + 'static) -> Error {
    block_on(device().run(work)).err().expect("the task should have failed")
}

#[track_caller]
pub fn assert_says(error: Error, words: &str) {
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
}

fn errors_fail_only_their_task() {
    assert_says(error_of(|stream| stream.zeros::<u64>(usize::MAX)), "GPU 0 is out of memory");
    let _taken = task(|stream| stream.zeros::<u8>(1 << 20));
    assert_says(error_of(|stream| stream.zeros::<u8>(stream.gpu().memory - 1)), "GPU 0 is out of memory");
    assert_says(error_of(|stream| stream.kernel("int f() { return undeclared_name; }", "f")), "undeclared_name");
    assert_says(error_of(|stream| stream.kernel("\0", "f")), "NUL");
    assert_says(error_of(|stream| stream.kernel(SCALE, "scale\0")), "NUL");
    assert_says(error_of(|stream| stream.kernel(SCALE, "sale")), "named `sale`");
    let too_many_threads = |stream: &mut Stream| stream.zeros(1).and_then(|mut one| scale(stream, &mut one, 1.0, 5000));
    assert_says(error_of(too_many_threads), "could not launch `scale`");
    let too_long = |stream: &mut Stream| stream.zeros(1).and_then(|mut one| stream.write(&[1u8, 2], &mut one));
    assert_says(error_of(too_long), "2 and 1 elements");
    // More panics than there are streams.
    for _ in 0..10 {
        assert_says(error_of::<()>(|_| panic!("on purpose")), "panicked: on purpose");
    }
    users_kernels_run();
}

fn dropped_buffers_are_freed() {
    let fortieth = device().gpu().memory / 40;
    for _ in 0..50 {
        assert_eq!(task(move |stream| stream.zeros::<u8>(fortieth)).len(), fortieth);
    }
    // Within one task this fills the GPU, which the other tests need.
    let in_one_task = size(50, 5);
    task(move |stream| (0..in_one_task).try_for_each(|_| stream.zeros::<u8>(fortieth).map(drop)));
}

fn a_refused_allocation_leaves_no_memory_reserved() {
    let total = device().gpu().memory;
    let half = task(move |stream| stream.zeros::<u8>(total / 2));
    assert_says(error_of(move |stream| stream.zeros::<u8>(total / 2 + 1)), &format!("{} are free", total / 2));
    drop(half);
    // SAFETY: it takes two pointers to integers, and the task has made a context current.
    let get_unreserved_bytes = |_: &mut Stream| unsafe {
        let (mut free, mut total) = (0usize, 0usize);
        let get_info = get_shim_function::<unsafe extern "C" fn(_, _) -> i32>("cuMemGetInfo_v2");
        assert_eq!(get_info(&raw mut free, &raw mut total), 0);
        Ok(free)
    };
    let is_returned = |_| {
        std::thread::sleep(Duration::from_millis(1));
        task(get_unreserved_bytes) >= total - total / 16
    };
    assert!((0..60_000).any(is_returned), "the freed memory did not go back to the driver");
}

/// The task ends only if the one thread that awaits it can do something else meanwhile.
fn waiting_leaves_the_runtime_free() {
    let (sender, receiver) = mpsc::channel();
    let waiting = device().run(move |_| Ok(receiver.recv_timeout(Duration::from_secs(60))));
    let (received, ()) = block_on(futures::future::join(waiting, async { sender.send(7).unwrap() }));
    assert_eq!(received.unwrap(), Ok(7));
}

fn tasks_overlap_and_the_rest_queue() {
    let (device, barrier) = (device(), Arc::new(Barrier::new(8)));
    let start = |number: usize| {
        let barrier = barrier.clone();
        device.run(move |stream| {
            barrier.wait();
            let mut values = stream.upload(&[number as f32; 500])?;
            scale(stream, &mut values, 2.0, 32)?;
            stream.download(&values)
        })
    };
    for (number, values) in block_on(try_join_all((0..64).map(start))).unwrap().into_iter().enumerate() {
        assert_eq!(values, [2.0 * number as f32; 500]);
    }
}

fn a_dropped_task_still_runs() {
    let (sender, receiver) = mpsc::channel();
    drop(device().run(move |stream| {
        let values = stream.upload(&[1u8, 2, 3])?;
        Ok(sender.send(stream.download(&values)?))
    }));
    assert_eq!(receiver.recv_timeout(Duration::from_secs(60)), Ok(vec![1, 2, 3]));
}

fn ranks_take_the_gpus_in_turn() {
    let gpus = gpus().unwrap();
    for rank in 0..5 {
        assert_eq!(block_on(Device::for_rank(rank)).unwrap().gpu(), &gpus[rank % gpus.len()]);
    }
    assert_says(block_on(Device::open(gpus.len())).unwrap_err(), &format!("there is no GPU {}", gpus.len()));
}

fn a_buffer_stays_on_its_gpu() {
    let buffer = block_on(async { Device::open(1).await?.run(|stream| stream.zeros::<u8>(1)).await }).unwrap();
    assert_says(error_of(move |stream| stream.download(&buffer)), "a buffer of GPU 1 was used in a task on GPU 0");
}

fn a_faulting_kernel_is_an_error() {
    let trap = |stream: &mut Stream| {
        let kernel = stream.kernel(r#"extern "C" __global__ void fault() { __trap(); }"#, "fault")?;
        // SAFETY: the kernel takes no arguments and touches no memory.
        unsafe { stream.launch(&kernel, Grid::covering(1, 1), &[]) }
    };
    assert_says(error_of(trap), "a kernel faulted");
    assert_says(error_of(|stream| stream.zeros::<u8>(1)), "a kernel faulted");
}
