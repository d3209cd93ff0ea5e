//! The training loop on a GPU. Nothing goes to the host between its first step and its last.

use rankwire::gpu::{self, Arg, Buffer, Device, Grid, Kernel, Stream};
use rankwire::prelude::*;
use rankwire::{Result, bf16};

use super::{HIDDEN, MOMENTUM, POINTS, RATE, STEPS, Sample, WEIGHTS};

struct Model {
    add_gradient: Kernel,
    update: Kernel,
    samples: Buffer<[f32; 4]>,
    weights: Buffer<f32>,
    velocity: Buffer<f32>,
    gradient: Buffer<f32>,
}

impl Model {
    fn upload(stream: &mut Stream, weights: &[f32], samples: &[[f32; 4]]) -> gpu::Result<Self> {
        let source = format!(
            "constexpr int HIDDEN = {HIDDEN}, WEIGHTS = {WEIGHTS}, POINTS = {POINTS};\n\
             constexpr float RATE = {RATE:e}f, MOMENTUM = {MOMENTUM:e}f;\n{}",
            include_str!("kernels.cu")
        );
        Ok(Self {
            add_gradient: stream.kernel(&source, "add_gradient")?,
            update: stream.kernel(&source, "update")?,
            samples: stream.upload(samples)?,
            weights: stream.upload(weights)?,
            velocity: stream.zeros(WEIGHTS)?,
            gradient: stream.zeros(WEIGHTS)?,
        })
    }

    /// Applies the gradient in `shared`, and replaces it by this rank's part of the next.
    fn run_step(&mut self, stream: &mut Stream, shared: &mut Buffer<bf16>) -> gpu::Result<()> {
        stream.widen(shared, &mut self.gradient)?;
        let args = [Arg::shared(&self.gradient), Arg::buffer(&self.velocity), Arg::buffer(&self.weights)];
        // SAFETY: the arguments match the kernel's, and there is a thread for each of their elements.
        unsafe { stream.launch(&self.update, Grid::covering(WEIGHTS, WEIGHTS as u32), &args) }?;

        stream.clear(&mut self.gradient)?;
        let sample_count = self.samples.len();
        let (weights, samples) = (Arg::shared(&self.weights), Arg::shared(&self.samples));
        let args = [weights, samples, Arg::value(&sample_count), Arg::buffer(&self.gradient)];
        // SAFETY: the arguments match the kernel's, and it stays below `sample_count` and `WEIGHTS`.
        unsafe { stream.launch(&self.add_gradient, Grid::covering(sample_count, 128), &args) }?;
        stream.narrow(&self.gradient, shared)
    }
}

/// Returns the trained weights.
pub async fn fit(comm: &Comm, device: Device, weights: Vec<f32>, samples: &[Sample]) -> Result<Vec<f32>> {
    let samples: Vec<_> = samples.iter().map(|&([x, y, bias], inside)| [x, y, bias, inside.into()]).collect();
    let upload = device.run(move |stream| Ok((Model::upload(stream, &weights, &samples)?, stream.zeros(WEIGHTS)?)));
    // The first gradient is zero, and changes nothing.
    let (mut model, mut shared) = upload.await?;
    for step in 0..=STEPS {
        let task = device.run(move |stream| model.run_step(stream, &mut shared).map(|()| (model, shared)));
        (model, shared) = task.await?;
        if step < STEPS {
            shared = device.allreduce(comm, shared, Sum).await?;
        }
    }
    Ok(device.run(move |stream| stream.download(&model.weights)).await?)
}
