// Conversion, arithmetic and sums of 16-bit floats. Constants: THREADS, MAP_GROUPS, SUM_GROUPS.
//
// All arithmetic is in f32, as on the CPU. It has over twice the precision, so rounding again changes nothing.

// Sets out[i] to f(left[i], right[i]). `out` may be `left`. A thread loads all its groups before it stores any, which
// keeps enough bytes in flight to fill the memory bus.
template <class L, class R, class O, class F> INLINE void map(const L *left, const R *right, O *out, size_t len, F f) {
  constexpr int N = sizeof(L) == 4 || sizeof(O) == 4 ? 4 : 8, TILE = THREADS * MAP_GROUPS * 8, GROUPS = TILE / THREADS / N;
  size_t first = size_t(blockIdx.x) * TILE;
  if (len - first < TILE) {
    for (size_t i = first + threadIdx.x; i < len; i += THREADS)
      assign(out[i], f(value_of(left[i]), value_of(right[i])));
    return;
  }
  Group<L, N> a[GROUPS];
  Group<R, N> b[GROUPS];
#pragma unroll
  for (int g = 0; g < GROUPS; g++) {
    a[g] = reinterpret_cast<const Group<L, N> *>(left + first)[g * THREADS + threadIdx.x];
    b[g] = reinterpret_cast<const Group<R, N> *>(right + first)[g * THREADS + threadIdx.x];
  }
#pragma unroll
  for (int g = 0; g < GROUPS; g++) {
    Group<O, N> result;
#pragma unroll
    for (int i = 0; i < N; i++)
      assign(result.at[i], f(value_of(a[g].at[i]), value_of(b[g].at[i])));
    reinterpret_cast<Group<O, N> *>(out + first)[g * THREADS + threadIdx.x] = result;
  }
}

// IEEE 754's minimum. The two orders disagree only on zeros and NaNs, where the union of their bits is -0 or a NaN.
INLINE float minimum(float a, float b) {
  return __uint_as_float(__float_as_uint(a < b ? a : b) | __float_as_uint(b < a ? b : a));
}

// `op` is numbered as in float16.rs.
template <class T> INLINE void apply(u32 op, const T *left, const u16 *right, T *out, size_t len) {
  switch (op) {
  case 0:
    return map(left, right, out, len, [](float a, float b) { return a + b; });
  case 1:
    return map(left, right, out, len, [](float a, float b) { return a - b; });
  case 2:
    return map(left, right, out, len, [](float a, float b) { return a * b; });
  case 3:
    return map(left, right, out, len, [](float a, float b) { return a / b; });
  case 4:
    return map(left, right, out, len, [](float a, float b) { return minimum(a, b); });
  default:
    return map(left, right, out, len, [](float a, float b) { return -minimum(-a, -b); });
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void widen(const u16 *source, float *out, size_t len) {
  map(source, source, out, len, [](float a, float) { return a; });
}

extern "C" __global__ __launch_bounds__(THREADS) void narrow(const float *source, u16 *out, size_t len) {
  map(source, source, out, len, [](float a, float) { return a; });
}

extern "C" __global__ __launch_bounds__(THREADS) void combine(u32 op, const u16 *left, const u16 *right, u16 *out,
                                                              size_t len) {
  apply(op, left, right, out, len);
}

extern "C" __global__ __launch_bounds__(THREADS) void accumulate(u32 op, const float *left, const u16 *right,
                                                                 float *out, size_t len) {
  apply(op, left, right, out, len);
}

// The total of `value` over the block, in thread 0.
INLINE double block_sum(double value) {
  __shared__ double warps[32];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0)
    warps[threadIdx.x / 32] = value;
  __syncthreads();
  return threadIdx.x < 32 ? warp_sum(threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : 0.0) : 0.0;
}

// Each thread adds 8 * SUM_GROUPS terms in f32. From there on the sum is in f64.
template <bool WEIGHTED> INLINE void sum_tile(const u16 *values, const u16 *weights, double *totals, size_t len) {
  constexpr int TILE = THREADS * SUM_GROUPS * 8;
  auto term = [](u16 value, u16 weight) { return WEIGHTED ? value_of(value) * value_of(weight) : value_of(value); };
  size_t first = size_t(blockIdx.x) * TILE;
  float total = 0;
  if (len - first < TILE) {
    for (size_t i = first + threadIdx.x; i < len; i += THREADS)
      total += term(values[i], weights[i]);
  } else {
#pragma unroll
    for (int g = 0; g < SUM_GROUPS; g++) {
      auto a = reinterpret_cast<const Group<u16, 8> *>(values + first)[g * THREADS + threadIdx.x];
      auto b = reinterpret_cast<const Group<u16, 8> *>(weights + first)[g * THREADS + threadIdx.x];
#pragma unroll
      for (int i = 0; i < 8; i++)
        total += term(a.at[i], b.at[i]);
    }
  }
  double all = block_sum(total);
  if (threadIdx.x == 0)
    totals[blockIdx.x] = all;
}

extern "C" __global__ __launch_bounds__(THREADS) void sum(const u16 *values, const u16 *, double *totals, size_t len) {
  sum_tile<false>(values, values, totals, len);
}

extern "C" __global__ __launch_bounds__(THREADS) void dot(const u16 *left, const u16 *right, double *totals,
                                                          size_t len) {
  sum_tile<true>(left, right, totals, len);
}

// One block adds the tiles' totals.
extern "C" __global__ void finish_sum(const double *totals, float *out, size_t len) {
  double total = 0;
#pragma unroll 8
  for (size_t i = threadIdx.x; i < len; i += blockDim.x)
    total += totals[i];
  total = block_sum(total);
  if (threadIdx.x == 0)
    *out = float(total);
}
