// RMSNorm, or LayerNorm if there is a shift, after adding a `Branch` to the stream if there is one.
// One threadgroup takes one row, and holds it in registers.

constexpr uint HELD = uint(WIDTH + THREADS - 1) / uint(THREADS);
threadgroup float squares[LANES];

const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint first = thread_position_in_threadgroup.x;
const size_t row = size_t(threadgroup_position_in_grid.y) * size_t(WIDTH);

float held[HELD];
#ifdef HAS_BRANCH
UNROLL for (uint i = 0; i < HELD; i++) {
  const uint column = first + i * uint(THREADS);
  held[i] = column < uint(WIDTH) ? float(branch[row + column]) : 0.0f;
#ifdef HAS_BRANCH_BIAS
  held[i] += column < uint(WIDTH) ? float(branch_bias[column]) : 0.0f;
#endif
}
#endif

#ifdef HAS_BRANCH_WEIGHT
threadgroup float branch_squares[LANES];
float branch_square = 0.0f;
UNROLL for (uint i = 0; i < HELD; i++) {
  branch_square += held[i] * held[i];
}
branch_square = sum_over_group(branch_square, branch_squares, lane, simd_id, uint(THREADS) / LANES);
const float branch_inverse = metal::precise::rsqrt(branch_square / float(WIDTH) + branch_eps);
#endif

UNROLL for (uint i = 0; i < HELD; i++) {
  const uint column = first + i * uint(THREADS);
  float value = 0.0f;
  if (column < uint(WIDTH)) {
    value = float(x[row + column]);
#ifdef HAS_BRANCH
#ifdef HAS_BRANCH_WEIGHT
    held[i] *= branch_inverse * float(branch_weight[column]);
#endif
#ifdef HAS_BRANCH_SCALE
    held[i] *= branch_scale;
#endif
    value += held[i];
#ifdef HAS_GAIN
    value *= float(gain[0]);
#endif
    summed[row + column] = value;
#endif
  }
  held[i] = value;
}

#ifdef HAS_SHIFT
// The mean goes first: the mean of squares less the squared mean would cancel in a stream with a large offset.
threadgroup float sums[LANES];
float sum = 0.0f;
UNROLL for (uint i = 0; i < HELD; i++) {
  sum += held[i];
}
const float mean = sum_over_group(sum, sums, lane, simd_id, uint(THREADS) / LANES) / float(WIDTH);
UNROLL for (uint i = 0; i < HELD; i++) {
  held[i] = first + i * uint(THREADS) < uint(WIDTH) ? held[i] - mean : 0.0f;
}
#endif

float square = 0.0f;
UNROLL for (uint i = 0; i < HELD; i++) {
  square += held[i] * held[i];
}
square = sum_over_group(square, squares, lane, simd_id, uint(THREADS) / LANES);
const float inverse = metal::precise::rsqrt(square / float(WIDTH) + eps);

UNROLL for (uint i = 0; i < HELD; i++) {
  const uint column = first + i * uint(THREADS);
  if (column < uint(WIDTH)) {
    float value = held[i] * inverse * float(weight[column]);
#ifdef HAS_SHIFT
    value += float(shift[column]);
#endif
    normed[row + column] = static_cast<T>(value);
  }
}
