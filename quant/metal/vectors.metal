// `multiply` for up to four tokens. Half a SIMD group goes along two rows of weights, a strand to a lane.

#define OUTPUTS 16u
#define SHARED_TYPE float
#define SHARED_COUNT 1

template <typename P, typename T>
INLINE void multiply(thread const Matrix<P>& matrix, thread const Job<T>& job, const threadgroup float* table,
                     threadgroup float*, uint index) {
  constexpr uint TEAM = LANES / 2;
  constexpr uint ROWS = OUTPUTS * TEAM / THREADS;
  const uint first_row = job.first_output + index / TEAM * ROWS;

  float sums[TOKENS][ROWS] = {};
  for (uint strand = index % TEAM; strand < matrix.strands; strand += TEAM) {
    const device T* x = job.x + column_of<P>(strand);
    Strand<P> strands[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) {
      fetch(matrix, first_row + row, strand, strands[row]);
    }
    UNROLL for (uint piece = 0; piece < P::PIECES; piece++) {
      float values[ROWS][PIECE];
      UNROLL for (uint row = 0; row < ROWS; row++) {
        unpack(strands[row], piece, table, values[row]);
      }
      UNROLL for (uint token = 0; token < TOKENS; token++) {
        T numbers[PIECE];
        read_numbers<PIECE>(x + min(token, job.tokens - 1) * job.x_stride + piece * P::RUN, numbers);
        float total = 0.0f;
        float dots[ROWS] = {};
        UNROLL for (uint i = 0; i < PIECE; i++) {
          const float number = float(numbers[i]);
          total += number;
          UNROLL for (uint row = 0; row < ROWS; row++) {
            dots[row] = fma(values[row][i], number, dots[row]);
          }
        }
        UNROLL for (uint row = 0; row < ROWS; row++) {
          sums[token][row] = fma(dots[row], strands[row].scales[piece], sums[token][row]);
          if (P::HAS_MINIMUMS) {
            sums[token][row] = fma(total, strands[row].offsets[piece], sums[token][row]);
          }
        }
      }
    }
  }

  UNROLL for (uint token = 0; token < TOKENS; token++) {
    UNROLL for (uint row = 0; row < ROWS; row++) {
      float sum = sums[token][row];
      UNROLL for (uint apart = 1; apart < TEAM; apart *= 2) {
        sum += simd_shuffle_xor(sum, ushort(apart));
      }
      if (index % TEAM == 0 && token < job.tokens && first_row + row < matrix.outputs) {
        job.y[token * job.y_stride + first_row + row] = static_cast<T>(sum * job.factor);
      }
    }
  }
}
