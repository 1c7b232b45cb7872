// Rows of a table, in float32. One threadgroup takes one row.

#include "quant/metal/planes.metal"

threadgroup float table[16];

const uint index = thread_position_in_threadgroup.x;
const uint token = threadgroup_position_in_grid.y;
const uint width = uint(codes0_shape[1]) * 32 / (Type0::LOW_BITS + Type0::HIGH_BITS);
const Matrix<Type0> matrix = matrix_of<Type0>(codes0, units0, scales0, 0, uint(codes0_shape[0]), width);

fill_table<Type0>(table, index);
for (uint place = index; place < matrix.strands; place += threads_per_threadgroup.x) {
  Strand<Type0> strand;
  fetch(matrix, uint(ids[token]), place, strand);
  UNROLL for (uint piece = 0; piece < Type0::PIECES; piece++) {
    float weights[PIECE];
    decode(strand, piece, table, weights);
    device float* numbers = found + size_t(token) * size_t(width) + column_of<Type0>(place) + piece * Type0::RUN;
    UNROLL for (uint i = 0; i < PIECE; i++) {
      numbers[i] = weights[i] * factor;
    }
  }
}
