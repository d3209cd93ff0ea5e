// Loads and stores of elements. A u16 is a 16-bit float here. Constant: IS_BF16.

#ifndef HOST_SHIM
INLINE float f16_to_f32(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

INLINE u16 f32_to_f16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

INLINE float value_of(float x) { return x; }
INLINE float value_of(u16 bits) { return IS_BF16 ? __uint_as_float(u32(bits) << 16) : f16_to_f32(bits); }

INLINE void assign(float &to, float x) { to = x; }
INLINE void assign(u16 &to, float x) {
  if (!IS_BF16) {
    to = f32_to_f16(x);
    return;
  }
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to) : "f"(x));
#else
  u32 bits = __float_as_uint(x);
  to = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Elements that move in one instruction.
template <class T, int N> struct alignas(N * sizeof(T)) Group {
  T at[N];
};
