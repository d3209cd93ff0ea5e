// Enough of CUDA C to run our kernels on the host. The threads of a block are fibers, which switch at barriers.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#define HOST_SHIM
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) alignas(n)
// A launch runs its blocks one after another on one thread.
#define __shared__ static thread_local

struct uint3 {
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// The running thread, as driver.cpp sees it.
struct ShimThread {
  uint3 thread, block, threads, blocks;
  uint64_t *warp_slots;
  void (*sync_warp)();
  void (*sync_block)();
};

#ifndef SHIM_DRIVER
// The driver rewrites the one ShimThread at every switch.
static thread_local const ShimThread *shim;
#define threadIdx (shim->thread)
#define blockIdx (shim->block)
#define blockDim (shim->threads)
#define gridDim (shim->blocks)

template <class... A, size_t... I> void shim_call(void (*kernel)(A...), void **args, std::index_sequence<I...>) {
  kernel(*static_cast<A *>(args[I])...);
}
template <class... A> void shim_call(void (*kernel)(A...), void **args) {
  shim_call(kernel, args, std::index_sequence_for<A...>());
}
// Static, or the loader would share one array among all modules with the same signature.
template <class... A> static const size_t *shim_get_sizes(void (*)(A...)) {
  static const size_t sizes[] = {sizeof(A)..., 0};
  return sizes;
}
#define SHIM_ENTRY(name)                                                                                               \
  extern "C" const size_t *shim_sizes_##name() { return shim_get_sizes(name); }                                        \
  extern "C" void shim_entry_##name(const ShimThread *thread, void **args) {                                           \
    shim = thread;                                                                                                     \
    shim_call(name, args);                                                                                             \
  }

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a < b ? b : a; }

inline void __syncthreads() { shim->sync_block(); }
inline void __syncwarp() { shim->sync_warp(); }

// Every lane offers a value and takes that of lane `from`, or keeps its own if there is no such lane.
template <class T> T shim_exchange(T value, unsigned from) {
  memcpy(shim->warp_slots + threadIdx.x % 32, &value, sizeof value);
  __syncwarp();
  if (from < 32)
    memcpy(&value, shim->warp_slots + from, sizeof value);
  __syncwarp();
  return value;
}
template <class T> T __shfl_sync(unsigned, T value, unsigned lane) { return shim_exchange(value, lane % 32); }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned by) {
  return shim_exchange(value, threadIdx.x % 32 - by);
}
template <class T> T __shfl_down_sync(unsigned, T value, unsigned by) {
  return shim_exchange(value, threadIdx.x % 32 + by);
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  shim->warp_slots[threadIdx.x % 32] = vote;
  __syncwarp();
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++)
    votes |= shim->warp_slots[lane] << lane;
  __syncwarp();
  return votes;
}

template <class T> T atomicOr(T *to, T bits) { return __atomic_fetch_or(to, bits, __ATOMIC_RELAXED); }
template <class T> T atomicAdd(T *to, T value) { return __atomic_fetch_add(to, value, __ATOMIC_RELAXED); }
// Only one kernel runs at a time.
inline float atomicAdd(float *to, float value) { return std::exchange(*to, *to + value); }
template <class T> T __ldg(const T *from) { return *from; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __ffsll(unsigned long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) >> by % 32;
}
inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; bit++)
    reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; i++)
    bytes |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return bytes;
}
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

// The two conversions that the kernels write in PTX.
inline float f16_to_f32(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short f32_to_f16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
#endif
