// The training step of train.rs. Constants: HIDDEN, WEIGHTS, POINTS, RATE, MOMENTUM.

struct Sample {
  float point[3], inside;
};

// A thread to a sample: adds its part of the gradient of the mean cross-entropy to `gradient`.
extern "C" __global__ void add_gradient(const float *weights, const Sample *samples, size_t sample_count,
                                        float *gradient) {
  size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= sample_count)
    return;
  Sample sample = samples[index];
  float hidden[HIDDEN], score = weights[WEIGHTS - 1];
  for (int unit = 0; unit < HIDDEN; unit++) {
    const float *row = weights + 4 * unit;
    hidden[unit] = tanhf(row[0] * sample.point[0] + row[1] * sample.point[1] + row[2] * sample.point[2]);
    score += row[3] * hidden[unit];
  }
  float error = (1 / (1 + expf(-score)) - sample.inside) / POINTS;
  for (int unit = 0; unit < HIDDEN; unit++) {
    float back = error * weights[4 * unit + 3] * (1 - hidden[unit] * hidden[unit]);
    for (int axis = 0; axis < 3; axis++)
      atomicAdd(gradient + 4 * unit + axis, back * sample.point[axis]);
    atomicAdd(gradient + 4 * unit + 3, error * hidden[unit]);
  }
  atomicAdd(gradient + WEIGHTS - 1, error);
}

// A thread to a weight. __fmul_rn is never fused with an addition, so the bits are those of a rank on the CPU.
extern "C" __global__ void update(const float *gradient, float *velocity, float *weights) {
  unsigned index = threadIdx.x;
  velocity[index] = __fmul_rn(MOMENTUM, velocity[index]) - __fmul_rn(RATE, gradient[index]);
  weights[index] += velocity[index];
}
