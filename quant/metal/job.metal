// What one threadgroup of a product does: some outputs of one matrix, for at most TOKENS rows of x.

#define THREADS 128u

template <typename T> struct Job {
  const device T* x;
  device T* y;
  uint x_stride;
  uint y_stride;
  uint tokens;
  uint first_output;
  float factor;  // of the matrix
};

// Four numbers to a load. A packed vector needs no alignment, which a slice of an array may lack.
template <uint COUNT, typename T> INLINE void read_numbers(const device T* source, thread T* numbers) {
  UNROLL for (uint first = 0; first < COUNT; first += 4) {
    const vec<T, 4> four(*(const device packed_vec<T, 4>*)(source + first));
    UNROLL for (uint i = 0; i < 4; i++) {
      numbers[first + i] = four[i];
    }
  }
}

// The row, and the first of the two columns, that a lane holds of a SIMD group's 8 x 8 matrix.
INLINE uint row_held(uint lane) { return (lane >> 1 & 3) | (lane >> 2 & 4); }
INLINE uint column_held(uint lane) { return (lane << 1 & 2) | (lane >> 1 & 4); }

INLINE void hold(thread simdgroup_float8x8& matrix, float first, float second) {
  matrix.thread_elements()[0] = first;
  matrix.thread_elements()[1] = second;
}

// How many rows have `experts[row] + row / TILE` under the limit, given sorted experts. Each lane probes one place.
template <uint TILE, typename Experts> INLINE uint rows_below(Experts experts, uint rows, uint limit, uint lane) {
  uint below = 0;
  for (uint unknown = rows; unknown > 0;) {
    const uint step = (unknown + LANES - 1) / LANES;
    const uint place = (lane + 1) * step - 1;
    const bool is_below = place < unknown && uint(experts[below + place]) + (below + place) / TILE < limit;
    const uint passed = step * simd_sum(is_below ? 1u : 0u);
    below += passed;
    unknown = min(step - 1, unknown - passed);
  }
  return below;
}

// For a neighbour that MLX has multiplied. Copying it here saves the launches of a concatenation.
template <uint OUTPUTS, typename T, typename Made>
INLINE void copy_outputs(Made made, uint outputs, uint heads, thread const Job<T>& job, uint index) {
  for (uint i = index; i < job.tokens * OUTPUTS; i += THREADS) {
    const uint token = i / OUTPUTS;
    const uint output = job.first_output + i % OUTPUTS;
    if (output < outputs) {
      job.y[token * job.y_stride + output] = made[token * heads * outputs + output];
    }
  }
}
