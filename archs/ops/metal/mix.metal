// The weighted sum of a token's experts, each with its bias, and of a shared one that lies apart.
// One thread takes one output.

const uint column = threadgroup_position_in_grid.y * threads_per_threadgroup.x + thread_position_in_threadgroup.x;
const size_t token = size_t(threadgroup_position_in_grid.z);
if (column >= uint(WIDTH)) {
  return;
}
auto own_weights = weights + token * size_t(WEIGHTS);

float sum = 0.0f;
#ifdef HAS_APART
sum = float(apart[token * size_t(WIDTH) + column]) * (WEIGHTS > COUNT ? float(own_weights[WEIGHTS - 1]) : 1.0f);
#endif
UNROLL for (uint i = 0; i < uint(COUNT); i++) {
  const size_t row = token * size_t(COUNT) + i;
  float result = float(results[row * size_t(WIDTH) + column]);
#ifdef HAS_SHIFT
  result += float(shift[size_t(chosen[row]) * size_t(WIDTH) + column]);
#endif
  sum += result * float(own_weights[i]);
}
mixed[token * size_t(WIDTH) + column] = static_cast<T>(sum);
