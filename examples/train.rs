//! Data-parallel training of a small network, with gradients that travel as bf16.
//!
//! `cargo run --release --example train` learns which points lie inside a circle. Each rank sees only its share of the
//! points. The sum of the gradients has the same bits on every rank, so the copies of the model never drift apart.
//!
//! A rank with a GPU keeps its model and its gradients there, and the others use their CPU.

#[path = "train/on_gpu.rs"]
mod on_gpu;

use std::process::ExitCode;

use rankwire::gpu::{self, Device};
use rankwire::prelude::*;
use rankwire::{Error, Result, bf16, numeric};

const HIDDEN: usize = 16;
/// Each hidden unit has two input weights, a bias and an output weight. The output's bias comes last.
const WEIGHTS: usize = 4 * HIDDEN + 1;
const POINTS: usize = 1024;
const STEPS: usize = 400;
const RATE: f32 = 0.5;
const MOMENTUM: f32 = 0.9;
const LEAST_ACCURACY: f32 = 0.97;

/// A number in -1..1 that depends on `seed` alone.
fn noise(seed: usize) -> f32 {
    let mixed = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// A point with a constant 1 for the bias, and whether it is inside the circle.
type Sample = ([f32; 3], bool);

fn sample(index: usize) -> Sample {
    let (x, y) = (noise(WEIGHTS + 2 * index), noise(WEIGHTS + 2 * index + 1));
    ([x, y, 1.0], x.hypot(y) < 0.8)
}

/// The hidden units' values, and the probability that the point is inside.
fn forward(weights: &[f32], point: [f32; 3]) -> ([f32; HIDDEN], f32) {
    let hidden = std::array::from_fn(|unit| (0..3).map(|at| weights[4 * unit + at] * point[at]).sum::<f32>().tanh());
    let score = weights[WEIGHTS - 1] + (0..HIDDEN).map(|unit| weights[4 * unit + 3] * hidden[unit]).sum::<f32>();
    (hidden, 1.0 / (1.0 + (-score).exp()))
}

/// These samples' part of the gradient of the mean cross-entropy.
fn gradient(weights: &[f32], samples: &[Sample]) -> [f32; WEIGHTS] {
    let mut gradient = [0.0; WEIGHTS];
    for &(point, inside) in samples {
        let (hidden, probability) = forward(weights, point);
        let error = (probability - f32::from(inside)) / POINTS as f32;
        for (unit, value) in hidden.into_iter().enumerate() {
            let back = error * weights[4 * unit + 3] * (1.0 - value * value);
            (0..3).for_each(|at| gradient[4 * unit + at] += back * point[at]);
            gradient[4 * unit + 3] += error * value;
        }
        gradient[WEIGHTS - 1] += error;
    }
    gradient
}

async fn fit_on_cpu(comm: &Comm, mut weights: Vec<f32>, samples: &[Sample]) -> Result<Vec<f32>> {
    let (mut shared, mut velocity) = (vec![bf16::ZERO; WEIGHTS], [0.0; WEIGHTS]);
    for _ in 0..STEPS {
        numeric::narrow(&gradient(&weights, samples), &mut shared);
        // The ranks' parts are added in f32, and rounded to bf16 once.
        shared = comm.allreduce(shared, Sum).await?;
        for ((weight, velocity), gradient) in weights.iter_mut().zip(&mut velocity).zip(&shared) {
            *velocity = MOMENTUM * *velocity - RATE * gradient.to_f32();
            *weight += *velocity;
        }
    }
    Ok(weights)
}

/// This rank's GPU, unless its machine has none that can be used.
async fn find_device(comm: &Comm) -> Result<Option<Device>> {
    use gpu::Error::{IncompatibleNvrtc, NoDriver, NoGpu, NoNvrtc};
    match Device::for_comm(comm).await {
        Err(NoDriver | NoGpu(_) | NoNvrtc | IncompatibleNvrtc { .. }) => Ok(None),
        device => Ok(Some(device?)),
    }
}

/// Returns the accuracy on points that no rank has trained on.
async fn train(comm: &Comm, device: Option<Device>) -> Result<f32> {
    let share = |first: usize| (first + comm.rank()..first + POINTS).step_by(comm.size()).map(sample);
    let samples: Vec<_> = share(0).collect();
    let mut weights: Vec<f32> = if comm.rank() == 0 { (0..WEIGHTS).map(noise).collect() } else { Vec::new() };
    comm.broadcast_vec(&mut weights, 0).await?;
    let weights = match device {
        Some(device) => on_gpu::fit(comm, device, weights, &samples).await?,
        None => fit_on_cpu(comm, weights, &samples).await?,
    };

    if comm.allreduce(weights.clone(), Min).await? != comm.allreduce(weights.clone(), Max).await? {
        return Err(Error::other("the ranks' models have drifted apart"));
    }
    let right = share(POINTS).filter(|&(point, inside)| (forward(&weights, point).1 > 0.5) == inside).count();
    let accuracy = comm.allreduce(vec![right], Sum).await?[0] as f32 / POINTS as f32;
    if accuracy < LEAST_ACCURACY {
        return Err(Error::other(format!("the model's accuracy is only {accuracy}")));
    }
    Ok(accuracy)
}

fn main() -> ExitCode {
    let run = World::from_env().and_then(|world| {
        world.run(|comm| async move {
            let device = find_device(&comm).await?;
            let percent = 100.0 * train(&comm, device).await?;
            if comm.rank() == 0 {
                let hardware = device.as_ref().map_or("the CPU", |device| &device.gpu().name);
                println!(
                    "{} ranks took {STEPS} steps on {hardware}; {percent:.1}% of new points are right",
                    comm.size()
                );
            }
            Ok(())
        })
    });
    if run.inspect_err(|error| eprintln!("train: {error}")).is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
#[path = "train/tests.rs"]
mod tests;
