// Insert and query for the k-mer filter. Further constants: WARPS (in a thread block) and TILE_GROUPS.
//
// A warp takes a tile of the text, in two steps. First each lane finds the minimizers of 32 k-mers, and the warp lists
// the runs of k-mers that share one. Then each lane takes a run: it hashes each of the run's s-mers once and touches
// its block once. So a warp has 32 memory accesses in flight at a time, wherever the runs begin and end.

// The last lane only supplies the symbols that the last k-mers reach into.
static_assert(TILE_GROUPS == 31 && K <= 32);
// The m-mers in a k-mer, which is also the longest run that is listed; and the s-mers in such a run.
constexpr int W = K - M + 1, RUN_SMERS = W + K - S;

struct Run {
  u32 start, len, block;
};

// Sets bit i if any of bits `i..i + N` is set.
template <int N, class T> INLINE T spread_down(T bits) {
  if constexpr (N == 1)
    return bits;
  else {
    T half = spread_down<(N + 1) / 2>(bits);
    return half | half >> N / 2;
  }
}

// One warp's shared memory.
struct Tile {
  // Each k-mer's least order. A row has one spare element, so that lanes store to different banks.
  uint4 least[TILE_GROUPS][9];
  // The last two groups are never written: they reach only s-mers that lie beyond the end of their run.
  u32 codes[34 * BITS];
  // A run is `start * 32 + len - 1`.
  u16 runs[TILE_GROUPS * 32];

  // Reads the tile in which this lane has `group`. Gives the number of runs, and which of the lane's k-mers are valid.
  INLINE u32 load(const u8 *text, size_t len, size_t group, u32 &valid) {
    u32 lane = threadIdx.x % 32;
    Group own = load_group(text, len, group);
#pragma unroll
    for (int i = 0; i < BITS; i++)
      codes[lane * BITS + i] = own.codes[i];
    __syncwarp();
    u64 bad = u64(__shfl_down_sync(ALL_LANES, own.bad, 1)) << 32 | own.bad;
    valid = lane < TILE_GROUPS ? ~u32(spread_down<K>(bad)) : 0;
    u32 count = list_runs(valid, find_minimizers());
    __syncwarp();
    return count;
  }

  // Fills the lane's row of `least`, and gives a bit for each of its k-mers whose successor has another minimizer.
  INLINE u32 find_minimizers() {
    u32 lane = threadIdx.x % 32, own[33];
    Window<31 + K> window(codes + lane * BITS, 0);
    // Cut the m-mers into spans of W. A k-mer covers the end of one span and the start of the next.
#pragma unroll
    for (int span = 0; span < 32; span += W) {
      u32 suffix = ~0u, prefix = ~0u;
#pragma unroll
      for (int i = span + W - 1; i >= span; i--) {
        suffix = min(suffix, window.order(i));
        if (i < 32)
          own[i] = suffix;
      }
#pragma unroll
      for (int i = span + 1; i < span + W && i < 32; i++) {
        prefix = min(prefix, window.order(i + W - 1));
        own[i] = min(own[i], prefix);
      }
    }
    own[32] = __shfl_down_sync(ALL_LANES, own[0], 1);
    u32 changes = 0;
#pragma unroll
    for (int i = 0; i < 32; i++)
      if (own[i] != own[i + 1])
        changes |= 1u << i;
    if (lane < TILE_GROUPS) {
#pragma unroll
      for (int i = 0; i < 8; i++)
        least[lane][i] = {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]};
    }
    return changes;
  }

  // A run is listed by the lane that it starts in. One longer than W, as in a repeat, is listed in pieces.
  INLINE u32 list_runs(u32 valid, u32 changes) {
    u32 lane = threadIdx.x % 32;
    u32 ends = changes | ~valid | ~__funnelshift_r(valid, __shfl_down_sync(ALL_LANES, valid, 1), 1);
    // With an end in every lane, no run goes further than the next lane.
    ends = ends ? ends : 1u << 31;
    u64 ends_ahead = u64(__shfl_down_sync(ALL_LANES, ends, 1)) << 32 | ends;
    u32 ends_behind = __shfl_up_sync(ALL_LANES, ends, 1);
    u32 starts = valid & (ends << 1 | (lane ? ends_behind >> 31 : 1));

    u32 count = 0, at = 0, left = 0;
    while (u32 listing = __ballot_sync(ALL_LANES, (left | starts) != 0)) {
      if (!left && starts) {
        at = __ffs(starts) - 1;
        starts &= starts - 1;
        left = __ffsll(ends_ahead >> at);
      }
      u32 len = min(left, u32(W));
      if (len)
        runs[count + __popc(listing & ((1u << lane) - 1))] = (lane * 32 + at) * 32 + len - 1;
      count += __popc(listing);
      at += len;
      left -= len;
    }
    return count;
  }

  INLINE Run run(u32 index, u32 blocks) const {
    u32 start = runs[index] / 32;
    u32 order = reinterpret_cast<const u32 *>(least[start / 32])[start % 32];
    return {start, runs[index] % 32u + 1, block_index(order, blocks)};
  }
};

// The group of 32 k-mer positions that this thread takes.
INLINE size_t own_group() { return thread_index() / 32 * TILE_GROUPS + threadIdx.x % 32; }

// Adds the text's k-mers to the filter, and their number to `inserted`.
extern "C" __global__ __launch_bounds__(32 * WARPS) void insert(const u8 *text, size_t len, u64 *filter, u32 blocks,
                                                                u64 *inserted) {
  __shared__ Tile tiles[WARPS];
  // A row has one spare word, so that lanes store to different banks.
  __shared__ u64 exchanges[WARPS][32][5];
  Tile &tile = tiles[threadIdx.x / 32];
  auto exchange = exchanges[threadIdx.x / 32];
  u32 lane = threadIdx.x % 32, valid, count = tile.load(text, len, own_group(), valid);

  for (u32 first = 0; first < count; first += 32) {
    if (first + lane < count) {
      Run run = tile.run(first + lane, blocks);
      Window<W + K - 1> window(tile.codes, run.start);
      u64 masks[4] = {};
#pragma unroll
      for (int smer = 0; smer < RUN_SMERS; smer++) {
        u64 hash = window.smer_hash(smer), in_run = smer <= K - S || smer - (K - S) < int(run.len);
#pragma unroll
        for (int i = 0; i < H; i++)
          masks[i % 4] |= in_run << bit_position(hash, i);
      }
#pragma unroll
      for (int word = 0; word < 4; word++)
        exchange[lane][word] = masks[word];
      exchange[lane][4] = run.block;
    }
    __syncwarp();
    // Four neighbouring lanes OR one block, which the memory system takes as one access.
#pragma unroll
    for (u32 row = lane / 4, i = 0; i < 4; i++, row += 8)
      if (first + row < count)
        atomicOr(filter + 4 * exchange[row][4] + lane % 4, exchange[row][lane % 4]);
    __syncwarp();
  }
  u32 kmers = warp_sum(__popc(valid));
  if (lane == 0 && kmers)
    atomicAdd(inserted, u64(kmers));
}

// Writes two bitmaps of `groups` words over the k-mer positions: which k-mers are in the filter, and which are valid.
extern "C" __global__ __launch_bounds__(32 * WARPS) void query(const u8 *text, size_t len, const uint4 *filter,
                                                               u32 blocks, u32 *found_bits, u32 *valid_bits,
                                                               size_t groups) {
  __shared__ Tile tiles[WARPS];
  __shared__ u32 results[WARPS][32];
  Tile &tile = tiles[threadIdx.x / 32];
  u32 *found = results[threadIdx.x / 32], lane = threadIdx.x % 32, valid;
  found[lane] = 0;
  u32 count = tile.load(text, len, own_group(), valid);

  for (u32 index = lane; index < count; index += 32) {
    Run run = tile.run(index, blocks);
    uint4 low = __ldg(filter + 2 * size_t(run.block)), high = __ldg(filter + 2 * size_t(run.block) + 1);
    u64 words[4] = {u64(low.y) << 32 | low.x, u64(low.w) << 32 | low.z, u64(high.y) << 32 | high.x,
                    u64(high.w) << 32 | high.z};
    Window<W + K - 1> window(tile.codes, run.start);
    u64 present = 0;
#pragma unroll
    for (int smer = 0; smer < RUN_SMERS; smer++) {
      u64 hash = window.smer_hash(smer);
      u32 all = 1;
#pragma unroll
      for (int i = 0; i < H; i++)
        all &= u32(words[i % 4] >> bit_position(hash, i));
      present |= u64(all) << smer;
    }
    u64 hits = u64(~u32(spread_down<K - S + 1>(~present)) & ALL_LANES >> (32 - run.len)) << run.start % 32;
    if (u32(hits))
      atomicOr(found + run.start / 32, u32(hits));
    if (hits >> 32)
      atomicOr(found + run.start / 32 + 1, u32(hits >> 32));
  }
  __syncwarp();
  if (lane < TILE_GROUPS && own_group() < groups) {
    found_bits[own_group()] = found[lane];
    valid_bits[own_group()] = valid;
  }
}
