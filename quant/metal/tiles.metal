// `multiply` for prompts: 32 or 64 tokens by 64 outputs, of which each SIMD group takes a quarter.
//
// Two threads decode a row, a strand each. Piece by piece, they put 32 of its weights in threadgroup memory beside the
// numbers of x that belong with them. As in MLX's kernels, those have the activations' type, and sums are float.

#define OUTPUTS 64u
#define DEPTH (2 * PIECE)
// Rows are padded, so that the eight which a matrix reads lie in different banks.
#define X_PITCH (DEPTH + 8)
#define WEIGHTS_PITCH (OUTPUTS + 8)
#define SHARED_TYPE T
#define SHARED_COUNT (TOKENS * X_PITCH + DEPTH * WEIGHTS_PITCH)

template <typename P, typename T>
INLINE void multiply(thread const Matrix<P>& matrix, thread const Job<T>& job, const threadgroup float* table,
                     threadgroup T* shared, uint index) {
  constexpr uint DOWN = TOKENS / 16;
  constexpr uint ACROSS = OUTPUTS / 16;
  constexpr uint COPIED = TOKENS * DEPTH / THREADS;
  threadgroup T* numbers = shared;                     // [token][depth]
  threadgroup T* factors = shared + TOKENS * X_PITCH;  // [depth][output]

  const uint decoded_row = index % OUTPUTS, decoded_strand = index / OUTPUTS;
  const uint copied_token = index * COPIED / DEPTH, copied_depth = index * COPIED % DEPTH;
  const device T* x = job.x + min(copied_token, job.tokens - 1) * job.x_stride + copied_depth % PIECE;
  const uint row = row_held(index % LANES);
  const uint column = column_held(index % LANES);
  const uint first_token = index / LANES / 2 * (8 * DOWN);
  const uint first_output = index / LANES % 2 * (8 * ACROSS);

  simdgroup_float8x8 sums[DOWN][ACROSS];
  UNROLL for (uint i = 0; i < DOWN * ACROSS; i++) {
    hold(sums[i / ACROSS][i % ACROSS], 0.0f, 0.0f);
  }
  for (uint first = 0; first < matrix.strands; first += 2) {
    Strand<P> strand;
    fetch(matrix, job.first_output + decoded_row, first + decoded_strand, strand);
    const device T* source = x + column_of<P>(min(first + copied_depth / PIECE, matrix.strands - 1));
    UNROLL for (uint piece = 0; piece < P::PIECES; piece++) {
      float weights[PIECE];
      decode(strand, piece, table, weights);
      T fetched[COPIED];  // before the barrier, so that the wait for memory overlaps the wait for the others
      read_numbers<COPIED>(source + piece * P::RUN, fetched);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      threadgroup T* decoded = factors + decoded_strand * PIECE * WEIGHTS_PITCH + decoded_row;
      UNROLL for (uint i = 0; i < PIECE; i++) {
        decoded[i * WEIGHTS_PITCH] = static_cast<T>(weights[i]);
      }
      threadgroup T* copied = numbers + copied_token * X_PITCH + copied_depth;
      UNROLL for (uint i = 0; i < COPIED; i++) {
        copied[i] = fetched[i];
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);

      // An expert's last tile is often half empty.
      for (uint depth = 0; depth < DEPTH && first_token < job.tokens; depth += 8) {
        const threadgroup T* left = numbers + (first_token + row) * X_PITCH + depth + column;
        const threadgroup T* right = factors + (depth + row) * WEIGHTS_PITCH + first_output + column;
        simdgroup_float8x8 rights[ACROSS];
        UNROLL for (uint across = 0; across < ACROSS; across++) {
          hold(rights[across], float(right[8 * across]), float(right[8 * across + 1]));
        }
        UNROLL for (uint down = 0; down < DOWN; down++) {
          simdgroup_float8x8 held;
          hold(held, float(left[8 * down * X_PITCH]), float(left[8 * down * X_PITCH + 1]));
          UNROLL for (uint across = 0; across < ACROSS; across++) {
            simdgroup_multiply_accumulate(sums[down][across], held, rights[across], sums[down][across]);
          }
        }
      }
    }
  }

  UNROLL for (uint i = 0; i < DOWN * ACROSS * 2; i++) {
    const uint down = i / 2 / ACROSS, across = i / 2 % ACROSS;
    const uint token = first_token + 8 * down + row;
    const uint output = job.first_output + first_output + 8 * across + column + i % 2;
    if (token < job.tokens && output < matrix.outputs) {
      job.y[token * job.y_stride + output] = static_cast<T>(sums[down][across].thread_elements()[i % 2] * job.factor);
    }
  }
}
