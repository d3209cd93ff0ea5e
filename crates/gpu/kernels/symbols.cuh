// Letters to packed symbols, and the k-mer filter's hashes as docs/filter-format.md defines them.
// Constants: BITS and WIDTH (of a symbol: code bits, text bytes), IS_DNA, BOTH_STRANDS, K, S, M, H, CODES, SALTS, and
// the hash constants of rankwire_bloom::reference.

constexpr u32 NO_CODE = 255;

// 32 symbols: their codes end to end, and a bit for each one that is not in the alphabet.
struct Group {
  u32 codes[BITS];
  u32 bad;
};

// Bytes `at..at + 16` of the text. Those past its end are zero, which is no letter.
INLINE uint4 load_text(const u8 *text, size_t len, size_t at) {
  if (at + 16 <= len)
    return __ldg(reinterpret_cast<const uint4 *>(text + at));
  u64 low = 0, high = 0;
#pragma unroll 1
  for (size_t i = at; i < len; i++)
    (i - at < 8 ? low : high) |= u64(text[i]) << 8 * (i % 8);
  return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

// Four bases at a time, with no table in memory.
INLINE Group pack_bases(const u32 *letters) {
  Group group = {};
  u32 wrong[8], any_wrong = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    // The product gathers bits 1 and 2 of each byte in its top byte.
    group.codes[i / 4] |= (letters[i] & 0x06060606) * 0x00820820 >> 24 << 8 * (i % 4);
    // The low three bits of A, C, G, T and U differ, so they tell which letter each byte has to be.
    u32 low = letters[i] & 0x07070707;
    u32 expected = __byte_perm(0x43ff41ff, 0x47ff5554, __byte_perm(low | low >> 4, 0, 0x4420));
    wrong[i] = (letters[i] & 0xdfdfdfdf) ^ expected;
    any_wrong |= wrong[i];
  }
  if (any_wrong) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      u32 nonzero = (((wrong[i] & 0x7f7f7f7f) + 0x7f7f7f7f) | wrong[i]) & 0x80808080;
      group.bad |= nonzero * 0x00204081 >> 28 << 4 * i;
    }
  }
  return group;
}

INLINE Group pack_by_table(const u32 *letters) {
  Group group = {};
#pragma unroll
  for (int i = 0; i < 32; i++) {
    u32 symbol = 0;
#pragma unroll
    for (int part = 0; part < WIDTH; part++) {
      int at = i * WIDTH + part;
      u32 code = CODES[letters[at / 4] >> 8 * (at % 4) & 255];
      group.bad |= u32(code == NO_CODE) << i;
      symbol |= code << 2 * part;
    }
    u64 placed = u64(symbol % (1 << BITS)) << i * BITS % 32;
    group.codes[i * BITS / 32] |= u32(placed);
    group.codes[(i * BITS + BITS - 1) / 32] |= u32(placed >> 32);
  }
  return group;
}

// Symbols `32 * index..32 * index + 32` of the text.
INLINE Group load_group(const u8 *text, size_t len, size_t index) {
  u32 letters[8 * WIDTH];
#pragma unroll
  for (int i = 0; i < 2 * WIDTH; i++) {
    uint4 part = load_text(text, len, (index * 2 * WIDTH + i) * 16);
    letters[4 * i] = part.x, letters[4 * i + 1] = part.y, letters[4 * i + 2] = part.z, letters[4 * i + 3] = part.w;
  }
  return IS_DNA ? pack_bases(letters) : pack_by_table(letters);
}

INLINE u32 reverse_complement(u32 bases) {
  u32 mirrored = __brev(bases);
  return ((mirrored >> 1 & 0x55555555) | (mirrored << 1 & 0xaaaaaaaa)) ^ 0xaaaaaaaa;
}

// The lowest and the highest 32 bits of an n-mer.
struct Ends {
  u32 first, last;
};

// COUNT consecutive symbols in registers, on both strands. Every position must be a constant after unrolling: then
// each word of an n-mer costs one funnel shift, and neighbouring n-mers share most of them.
template <int COUNT> struct Window {
  static constexpr int WORDS = (COUNT * BITS + 31) / 32;
  u32 forward[WORDS + 1], reverse[WORDS + 1];

  // Starts at symbol `start` of `codes`, and reads WORDS + 1 words.
  INLINE Window(const u32 *codes, u32 start) {
    codes += start * BITS / 32;
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
      forward[i] = __funnelshift_r(codes[i], codes[i + 1], start * BITS);
      reverse[WORDS - 1 - i] = reverse_complement(forward[i]);
    }
    forward[WORDS] = reverse[WORDS] = 0;
  }

  template <int N> static INLINE Ends ends(const u32 *words, int position) {
    auto word_at = [&](int bit) { return __funnelshift_r(words[bit / 32], words[bit / 32 + 1], bit); };
    u32 first = word_at(position * BITS);
    if constexpr (N * BITS < 32)
      return {first % (1u << N * BITS), first << (32 - N * BITS)};
    else
      return {first, word_at((position + N) * BITS - 32)};
  }

  template <int N> INLINE Ends forward_ends(int position) const { return ends<N>(forward, position); }
  template <int N> INLINE Ends reverse_ends(int position) const { return ends<N>(reverse, 16 * WORDS - position - N); }

  INLINE u32 order(int position) const {
    auto strand = [](Ends x) { return x.first * ORDER_FIRST + (M * BITS > 32 ? x.last * ORDER_LAST : 0) + ORDER_OFFSET; };
    return max(strand(forward_ends<M>(position)), BOTH_STRANDS ? strand(reverse_ends<M>(position)) : 0);
  }

  INLINE u64 smer_hash(int position) const {
    auto strand = [](Ends x) { return u64(x.first ^ SMER_FIRST) * (x.last ^ SMER_LAST); };
    u64 sum = strand(forward_ends<S>(position)) + (BOTH_STRANDS ? strand(reverse_ends<S>(position)) : 0);
    return sum ^ sum >> 40;
  }
};

INLINE u32 block_index(u32 least, u32 blocks) { return __umulhi(least * BLOCK_SPREAD, blocks); }

// Where hash `i` falls in word `i % 4`.
INLINE u32 bit_position(u64 hash, int i) { return H <= 8 ? u32(hash >> 64 / H * i) & 63 : u32(hash * SALTS[i] >> 58); }
