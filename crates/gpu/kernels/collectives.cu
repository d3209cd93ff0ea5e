// Collectives on every rank's buffers at once. Types: Element, Partial, Wrapping.
// Constants: IS_FLOAT, OP, RANKS, THREADS.
//
// A launch covers the indexes `start..end` of every block, 16 bytes to a thread. `start` is a multiple of 16 bytes.

template <class T> struct Buffers {
  T *of_rank[RANKS];
};

// The values of Operator::code.
enum { SUM = 1, PRODUCT, MIN, MAX, BIT_AND, BIT_OR, BIT_XOR, LOGICAL_AND, LOGICAL_OR, LOGICAL_XOR };

template <class T> INLINE bool has_sign_bit(T x) {
  Group<u8, sizeof(T)> bytes;
  memcpy(&bytes, &x, sizeof x);
  return bytes.at[sizeof x - 1] >> 7;
}

// As on the CPU, integers wrap, a NaN wins, and -0 is below +0.
template <class T> INLINE T apply(T a, T b) {
  if constexpr (OP == SUM)
    return Wrapping(a) + Wrapping(b);
  else if constexpr (OP == PRODUCT)
    return Wrapping(a) * Wrapping(b);
  else if constexpr (OP == MIN)
    return a < b || (IS_FLOAT && (a != a || (a == b && has_sign_bit(a)))) ? a : b;
  else if constexpr (OP == MAX)
    return a > b || (IS_FLOAT && (a != a || (a == b && !has_sign_bit(a)))) ? a : b;
  else if constexpr (OP <= BIT_XOR)
    return OP == BIT_AND ? a & b : OP == BIT_OR ? a | b : a ^ b;
  else
    return OP == LOGICAL_AND ? a && b : OP == LOGICAL_OR ? a || b : !a != !b;
}

template <int N> struct Partials {
  Partial at[N];
};

template <int N, class T> INLINE Partials<N> load(const T *from) {
  Group<T, N> elements = *reinterpret_cast<const Group<T, N> *>(from);
  Partials<N> partials;
#pragma unroll
  for (int i = 0; i < N; i++)
    if constexpr (sizeof(T) == sizeof(Partial))
      partials.at[i] = elements.at[i];
    else
      partials.at[i] = value_of(elements.at[i]);
  return partials;
}

template <class T, int N> INLINE Group<T, N> round_to(Partials<N> partials) {
  Group<T, N> elements;
#pragma unroll
  for (int i = 0; i < N; i++)
    if constexpr (sizeof(T) == sizeof(Partial))
      elements.at[i] = partials.at[i];
    else
      assign(elements.at[i], partials.at[i]);
  return elements;
}

template <int N> INLINE Partials<N> combine(Partials<N> left, Partials<N> right) {
#pragma unroll
  for (int i = 0; i < N; i++)
    left.at[i] = apply(left.at[i], right.at[i]);
  return left;
}

// The CPU's tree: perfect over the largest power of two of leaves, of which the first PAIRS are two ranks each.
template <int COUNT> constexpr int FLOOR_POWER_OF_TWO = 2 * FLOOR_POWER_OF_TWO<COUNT / 2>;
template <> constexpr int FLOOR_POWER_OF_TWO<1> = 1;
constexpr int LEAVES = FLOOR_POWER_OF_TWO<RANKS>, PAIRS = RANKS - LEAVES;

template <int N, int LEAF, int WIDTH> INLINE Partials<N> fold(const Buffers<const Element> &inputs, size_t index) {
  if constexpr (WIDTH > 1)
    return combine(fold<N, LEAF, WIDTH / 2>(inputs, index), fold<N, LEAF + WIDTH / 2, WIDTH / 2>(inputs, index));
  else if constexpr (LEAF < PAIRS)
    return combine(load<N>(inputs.of_rank[2 * LEAF] + index), load<N>(inputs.of_rank[2 * LEAF + 1] + index));
  else
    return load<N>(inputs.of_rank[LEAF + PAIRS] + index);
}

// Reduces N elements from `offset + index`, into `index` of `target` or, if that is null, of every output.
template <int N>
INLINE void reduce_group(const Buffers<const Element> &inputs, const Buffers<Element> &outputs, Element *target,
                         size_t offset, size_t index) {
  Group<Element, N> result = round_to<Element>(fold<N, 0, LEAVES>(inputs, offset + index));
  if (target) {
    *reinterpret_cast<Group<Element, N> *>(target + index) = result;
    return;
  }
#pragma unroll
  for (int rank = 0; rank < RANKS; rank++)
    *reinterpret_cast<Group<Element, N> *>(outputs.of_rank[rank] + index) = result;
}

// The values of `pattern`, as in kernels.rs.
enum { ALLREDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL };

// Lengths are in elements. In a reduce-scatter, blockIdx.y is the rank whose block it is. An output may be its input.
extern "C" __global__ __launch_bounds__(THREADS) void reduce(Buffers<const Element> inputs, Buffers<Element> outputs,
                                                             size_t start, size_t end, size_t block_len, u32 pattern,
                                                             u32) {
  constexpr int N = 16 / sizeof(Element);
  size_t first = start + thread_index() * N, offset = blockIdx.y * block_len;
  Element *target = nullptr;
#pragma unroll
  for (int rank = 0; rank < RANKS; rank++)
    if (pattern == REDUCE_SCATTER && rank == blockIdx.y)
      target = outputs.of_rank[rank];
  if (first + N <= end && offset % N == 0)
    return reduce_group<N>(inputs, outputs, target, offset, first);
#pragma unroll 1
  for (size_t index = first; index < first + N && index < end; index++)
    reduce_group<1>(inputs, outputs, target, offset, index);
}

// Copies up to 16 bytes in the widest words that their addresses allow.
template <class Word> INLINE bool copy_words(u8 *to, const u8 *from, size_t len) {
  if ((size_t(to) | size_t(from) | len) % sizeof(Word))
    return false;
#pragma unroll
  for (size_t i = 0; i < 16 / sizeof(Word); i++)
    if (i < len / sizeof(Word))
      reinterpret_cast<Word *>(to)[i] = reinterpret_cast<const Word *>(from)[i];
  return true;
}

// Lengths are in bytes. The source is rank `first_source + blockIdx.y`.
extern "C" __global__ __launch_bounds__(THREADS) void distribute(Buffers<const u8> inputs, Buffers<u8> outputs,
                                                                 size_t start, size_t end, size_t block_len,
                                                                 u32 pattern, u32 first_source) {
  size_t first = start + thread_index() * 16, len = end - first < 16 ? end - first : 16;
  u32 source = first_source + blockIdx.y;
  if (first >= end)
    return;
  for (u32 rank = 0; rank < RANKS; rank++) {
    const u8 *from = inputs.of_rank[source] + (pattern == ALLTOALL ? rank * block_len : 0) + first;
    u8 *to = outputs.of_rank[rank] + blockIdx.y * block_len + first;
    if (to != from && !copy_words<uint4>(to, from, len) && !copy_words<u32>(to, from, len) &&
        !copy_words<u16>(to, from, len))
      copy_words<u8>(to, from, len);
  }
}
