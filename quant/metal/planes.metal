// Decoding the types of `quant/planes.py`. P is a row of that table, as `launches.py` writes it out.
//
// A thread takes a strand: 16 bytes of a block's low plane. Each field of those bytes is a piece, 16 consecutive
// weights with one scale, and the pieces lie P::RUN weights apart. Their high bits share 16 bytes too, so the codes of
// a strand are two loads.

#define PIECE 16u

template <typename P> struct Matrix {
  const device uint4* codes;
  const device half* units;
  const device typename P::Scale* scales;
  uint outputs;
  uint strands;  // in a row
};

template <typename P> struct Strand {
  uint low[4];
  uint high[4];
  float scales[P::PIECES];
  float offsets[P::PIECES];
};

// Matrix `index` of a stack.
template <typename P>
INLINE Matrix<P> matrix_of(const device uint* codes, const device half* units, const device typename P::Scale* scales,
                           uint index, uint outputs, uint width) {
  const size_t blocks = size_t(index) * size_t(outputs) * size_t(width / P::BLOCK);
  return {(const device uint4*)codes + blocks * (P::BLOCK * (P::LOW_BITS + P::HIGH_BITS) / 128),
          units + blocks * (1 + P::HAS_MINIMUMS), scales + blocks * (P::BLOCK / P::GROUP), outputs,
          width / (P::PIECES * PIECE)};
}

// Where a strand's first piece starts in its row.
template <typename P> INLINE uint column_of(uint strand) {
  return strand / (P::RUN / PIECE) * (P::RUN * P::PIECES) + strand % (P::RUN / PIECE) * PIECE;
}

// Past the matrix's last row it gives that row again, and past a row's end zeros, so that callers need not branch.
template <typename P>
INLINE void fetch(thread const Matrix<P>& matrix, uint row, uint wanted, thread Strand<P>& fetched) {
  constexpr uint IN_BLOCK = P::BLOCK / (P::PIECES * PIECE);
  const uint strand = min(wanted, matrix.strands - 1);
  const uint block = (min(row, matrix.outputs - 1) * matrix.strands + strand) / IN_BLOCK;
  const uint column = column_of<P>(strand % IN_BLOCK);
  const device uint4* planes = matrix.codes + block * (P::BLOCK * (P::LOW_BITS + P::HIGH_BITS) / 128);

  const uint4 low = planes[strand % IN_BLOCK];
  UNROLL for (uint i = 0; i < 4; i++) {
    fetched.low[i] = low[i];
    fetched.high[i] = 0;
  }
  if (P::HIGH_BITS != 0) {
    const uint4 high = planes[IN_BLOCK + (column / P::HIGH_SPAN * P::HIGH_RUN + column % P::HIGH_RUN) / PIECE];
    const uint shift = column % P::HIGH_SPAN / P::HIGH_RUN * P::HIGH_BITS;
    UNROLL for (uint i = 0; i < 4; i++) {
      fetched.high[i] = high[i] >> shift;
    }
  }

  const device half* units = matrix.units + block * (1 + P::HAS_MINIMUMS);
  const device typename P::Scale* scales = matrix.scales + block * (P::BLOCK / P::GROUP) + column / P::GROUP;
  const float unit = wanted == strand ? float(units[0]) : 0.0f;
  const float minimums_unit = wanted == strand ? -float(units[P::HAS_MINIMUMS]) : 0.0f;
  UNROLL for (uint piece = 0; piece < P::PIECES; piece++) {
    const int scale = P::SCALE_BITS != 0 ? int(scales[piece * P::RUN / P::GROUP]) : 1;
    fetched.scales[piece] = unit * float(P::HAS_MINIMUMS ? scale & ((1 << P::SCALE_BITS / 2) - 1) : scale);
    fetched.offsets[piece] = P::HAS_MINIMUMS ? minimums_unit * float(scale >> P::SCALE_BITS / 2) : 0.0f;
  }
}

// Every thread of the group must call this. A table of 16 has a bank for each entry, so no lookups collide.
template <typename P> INLINE void fill_table(threadgroup float* table, uint index) {
  if (P::TABLE != 0) {
    if (index < P::TABLE) {
      table[index] = P::value(index);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// The values of a piece's codes, before its scale.
template <typename P>
INLINE void unpack(thread const Strand<P>& strand, uint piece, const threadgroup float* table, thread float* values) {
  constexpr uint EACH_BYTE = 0x01010101u;
  UNROLL for (uint i = 0; i < 4; i++) {
    uint codes = strand.low[i] >> (piece * P::LOW_BITS) & EACH_BYTE * ((1u << P::LOW_BITS) - 1);
    if (P::HIGH_BITS != 0) {
      const uint high = strand.high[i] >> (piece * (P::RUN / P::HIGH_RUN) * P::HIGH_BITS);
      codes |= (high & EACH_BYTE * ((1u << P::HIGH_BITS) - 1)) << P::LOW_BITS;
    }
    UNROLL for (uint odd = 0; odd < 2; odd++) {
      const uint pair = codes >> (8 * odd) & 0x00FF00FFu;
      // As the low bits of the half 1024, a code needs no conversion, which is slower than arithmetic.
      const half2 raised = as_type<half2>(pair | 0x64006400u);
      const half zero = half(1024.0f + float(P::ZERO));
      values[4 * i + odd] = P::TABLE != 0 ? table[pair & 0xFFFFu] : float(raised[0] - zero);
      values[4 * i + odd + 2] = P::TABLE != 0 ? table[pair >> 16] : float(raised[1] - zero);
    }
  }
}

template <typename P>
INLINE void decode(thread const Strand<P>& strand, uint piece, const threadgroup float* table, thread float* weights) {
  unpack(strand, piece, table, weights);
  UNROLL for (uint i = 0; i < PIECE; i++) {
    weights[i] = fma(weights[i], strand.scales[piece], strand.offsets[piece]);
  }
}
