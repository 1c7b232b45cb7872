// A `Convolution` of one sequence. One thread takes one channel of one token, or of one row of the new history.

const uint channel = threadgroup_position_in_grid.y * threads_per_threadgroup.x + thread_position_in_threadgroup.x;
const int token = int(threadgroup_position_in_grid.z);
const int tokens = x_shape[0];
const size_t stride = size_t(x_shape[1]);
if (channel >= uint(CHANNELS)) {
  return;
}

// The input of a token, rounded as the history will hold it. Those before the first token are the history.
#define THIRD(row, third) float(x[size_t(row) * stride + size_t(third * CHANNELS) + channel])
#define INPUT(row)                                                                  \
  ((row) < 0 ? float(history[size_t((row) + REACH - 1) * size_t(CHANNELS) + channel]) \
             : float(static_cast<T>(GATED ? THIRD(row, 0) * THIRD(row, 2) : THIRD(row, 0))))

if (token >= tokens) {
  new_history[size_t(token - tokens) * size_t(CHANNELS) + channel] = static_cast<T>(INPUT(token + 1 - REACH));
  return;
}
float sum = 0.0f;
UNROLL for (int i = 0; i < REACH; i++) {
  sum += INPUT(token + i + 1 - REACH) * taps[channel * uint(REACH) + uint(i)];
}
sum = GATED ? sum * THIRD(token, 1) : sum / (1.0f + metal::precise::exp(-sum));
convolved[size_t(token) * size_t(CHANNELS) + channel] = static_cast<T>(sum);
