// Comes first in every module. src/source.rs adds constants and other files from this directory: none includes another.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffff;

INLINE size_t thread_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// The total of `value` over a warp, in lane 0.
template <class T> INLINE T warp_sum(T value) {
#pragma unroll
  for (int by = 16; by > 0; by /= 2)
    value += __shfl_down_sync(ALL_LANES, value, by);
  return value;
}
