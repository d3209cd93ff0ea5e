// Parquet's split-block filter, a thread to a key. Constants: KEY_BYTES, and IS_HASHED if the keys are hashes already.

constexpr u64 PRIME1 = 0x9e3779b185ebca87, PRIME2 = 0xc2b2ae3d27d4eb4f, PRIME3 = 0x165667b19e3779f9,
              PRIME4 = 0x85ebca77c2b2ae63, PRIME5 = 0x27d4eb2f165667c5;

__device__ constexpr u32 SALTS[8] = {0x47b6137b, 0x44974d91, 0x8824ad5b, 0xa2b7289d,
                                     0x705495c7, 0x2df1424b, 0x9efc4947, 0x5c6bfb31};

INLINE u64 rotate_left(u64 x, int by) { return x << by | x >> (64 - by); }

// XXH64, with seed 0, of key `i`.
INLINE u64 key_hash(const void *keys, size_t i) {
  u64 key = KEY_BYTES == 4 ? static_cast<const u32 *>(keys)[i] : static_cast<const u64 *>(keys)[i];
  if (IS_HASHED)
    return key;
  u64 hash = PRIME5 + KEY_BYTES;
  if (KEY_BYTES == 4)
    hash = rotate_left(hash ^ key * PRIME1, 23) * PRIME2 + PRIME3;
  else
    hash = rotate_left(hash ^ rotate_left(key * PRIME2, 31) * PRIME1, 27) * PRIME1 + PRIME4;
  hash = (hash ^ hash >> 33) * PRIME2;
  hash = (hash ^ hash >> 29) * PRIME3;
  return hash ^ hash >> 32;
}

INLINE size_t block_of(u64 hash, u32 blocks) { return __umulhi(hash >> 32, blocks); }
INLINE u32 mask_of(u64 hash, u32 salt) { return 1u << (u32(hash) * salt >> 27); }

// Four neighbouring lanes OR one block, which the memory system takes as one access.
extern "C" __global__ void insert(const void *keys, size_t len, u64 *filter, u32 blocks) {
  size_t i = thread_index();
  u32 part = threadIdx.x % 4, low_salt = SALTS[2 * part], high_salt = SALTS[2 * part + 1];
  u64 own = i < len ? key_hash(keys, i) : 0;
#pragma unroll
  for (u32 turn = 0; turn < 4; turn++) {
    u64 hash = __shfl_sync(ALL_LANES, own, threadIdx.x - part + turn);
    if (i - part + turn < len)
      atomicOr(filter + 4 * block_of(hash, blocks) + part, u64(mask_of(hash, high_salt)) << 32 | mask_of(hash, low_salt));
  }
}

// Writes a bit for each key.
extern "C" __global__ void query(const void *keys, size_t len, const uint4 *filter, u32 blocks, u32 *found) {
  size_t i = thread_index();
  u32 missing = i >= len;
  if (i < len) {
    u64 hash = key_hash(keys, i);
    uint4 low = __ldg(filter + 2 * block_of(hash, blocks)), high = __ldg(filter + 2 * block_of(hash, blocks) + 1);
    u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int word = 0; word < 8; word++)
      missing |= mask_of(hash, SALTS[word]) & ~words[word];
  }
  u32 bits = __ballot_sync(ALL_LANES, !missing);
  if (threadIdx.x % 32 == 0 && i < len)
    found[i / 32] = bits;
}
