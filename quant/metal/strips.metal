// `multiply` for 8 or 16 tokens. Weights are decoded straight into the lanes that hold them in an 8 x 8 matrix, so the
// loop has no barrier. The SIMD groups take turns along the rows, and add their sums at the end.
//
// The order of a sum's terms is free. So the four lanes that share a row each take a strand of it, and in step j of a
// piece give its weights j and j + 8; the rows of the other matrix hold the numbers of x that belong with those.

#define OUTPUTS 16u
#define SHARED_TYPE float
#define SHARED_COUNT (THREADS / LANES * TOKENS * OUTPUTS)

template <typename P, typename T>
INLINE void multiply(thread const Matrix<P>& matrix, thread const Job<T>& job, const threadgroup float* table,
                     threadgroup float* parts, uint index) {
  constexpr uint DOWN = OUTPUTS / 8;
  constexpr uint ACROSS = TOKENS / 8;
  const uint simd_id = index / LANES;
  const uint row = row_held(index % LANES);
  const uint column = column_held(index % LANES);

  simdgroup_float8x8 sums[DOWN][ACROSS];
  UNROLL for (uint i = 0; i < DOWN * ACROSS; i++) {
    hold(sums[i / ACROSS][i % ACROSS], 0.0f, 0.0f);
  }
  for (uint first = 4 * simd_id; first < matrix.strands; first += 4 * (THREADS / LANES)) {
    Strand<P> strands[DOWN];
    UNROLL for (uint down = 0; down < DOWN; down++) {
      fetch(matrix, job.first_output + 8 * down + row, first + column / 2, strands[down]);
    }
    const device T* x = job.x + column_of<P>(min(first + row / 2, matrix.strands - 1)) + row % 2 * 8;
    UNROLL for (uint piece = 0; piece < P::PIECES; piece++) {
      float weights[DOWN][PIECE];
      UNROLL for (uint down = 0; down < DOWN; down++) {
        decode(strands[down], piece, table, weights[down]);
      }
      UNROLL for (uint across = 0; across < ACROSS; across++) {
        T one[8], next[8];
        read_numbers<8>(x + min(8 * across + column, job.tokens - 1) * job.x_stride + piece * P::RUN, one);
        read_numbers<8>(x + min(8 * across + column + 1, job.tokens - 1) * job.x_stride + piece * P::RUN, next);
        UNROLL for (uint step = 0; step < 8; step++) {
          simdgroup_float8x8 numbers;
          hold(numbers, float(one[step]), float(next[step]));
          UNROLL for (uint down = 0; down < DOWN; down++) {
            simdgroup_float8x8 factors;
            hold(factors, weights[down][step], weights[down][step + 8]);
            simdgroup_multiply_accumulate(sums[down][across], factors, numbers, sums[down][across]);
          }
        }
      }
    }
  }

  UNROLL for (uint i = 0; i < DOWN * ACROSS * 2; i++) {
    const uint down = i / 2 / ACROSS, across = i / 2 % ACROSS;
    const uint token = 8 * across + column + i % 2;
    parts[(simd_id * TOKENS + token) * OUTPUTS + 8 * down + row] = sums[down][across].thread_elements()[i % 2];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = index; i < job.tokens * OUTPUTS; i += THREADS) {
    float sum = 0.0f;
    UNROLL for (uint part = 0; part < THREADS / LANES; part++) {
      sum += parts[part * TOKENS * OUTPUTS + i];
    }
    const uint output = job.first_output + i % OUTPUTS;
    if (output < matrix.outputs) {
      job.y[i / OUTPUTS * job.y_stride + output] = static_cast<T>(sum * job.factor);
    }
  }
}
