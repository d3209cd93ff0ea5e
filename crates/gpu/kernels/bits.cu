// Kernels on plain bits, which no filter parameter affects.

// ORs one filter's words into another's, atomically, since inserts may be running on other streams.
extern "C" __global__ void merge(u64 *into, const u64 *from, size_t len) {
  size_t i = thread_index();
  if (i < len && from[i])
    atomicOr(into + i, from[i]);
}

// Counts both of a query's bitmaps over positions `starts[r]..starts[r + 1]` of each record r, a warp to a record.
extern "C" __global__ void count_hits(const u32 *found, const u32 *valid, const u64 *starts, size_t records,
                                      u64 *counts) {
  size_t record = thread_index() / 32;
  if (record >= records)
    return;
  u64 start = starts[record], end = starts[record + 1], hits = 0, kmers = 0;
#pragma unroll 4
  for (u64 word = start / 32 + threadIdx.x % 32; word < (end + 31) / 32; word += 32) {
    u32 inside = (word == start / 32 ? ~0u << start % 32 : ~0u) & (word == end / 32 ? ~(~0u << end % 32) : ~0u);
    hits += __popc(found[word] & inside);
    kmers += __popc(valid[word] & inside);
  }
  hits = warp_sum(hits);
  kmers = warp_sum(kmers);
  if (threadIdx.x % 32 == 0) {
    counts[2 * record] = hits;
    counts[2 * record + 1] = kmers;
  }
}

// Adds the number of set bits in `words` to `total`, on a grid of any size.
extern "C" __global__ void count_ones(const u64 *words, size_t len, u64 *total) {
  u64 ones = 0;
  for (size_t i = thread_index(); i < len; i += size_t(gridDim.x) * blockDim.x)
    ones += __popc(u32(words[i])) + __popc(u32(words[i] >> 32));
  ones = warp_sum(ones);
  if (threadIdx.x % 32 == 0 && ones)
    atomicAdd(total, ones);
}

// Copies the blocks at `count` indexes of a filter to `blocks`, a thread to a word.
extern "C" __global__ void gather_blocks(const u64 *filter, const u32 *indexes, size_t count, u64 *blocks) {
  size_t i = thread_index();
  if (i < 4 * count)
    blocks[i] = filter[4 * size_t(indexes[i / 4]) + i % 4];
}
