// A product in float32 of activations in any type. One threadgroup takes one output of one token.

threadgroup float sums[LANES];

const uint width = uint(x_shape[1]);
const uint threads = threads_per_threadgroup.x;
const uint first = thread_position_in_threadgroup.x;
const uint output = threadgroup_position_in_grid.y;
const uint token = threadgroup_position_in_grid.z;
auto numbers = x + size_t(token) * size_t(width);
auto factors = weight + size_t(output) * size_t(width);

float sum = 0.0f;
for (uint i = first; i < width; i += threads) {
  sum += float(numbers[i]) * factors[i];
}
sum = sum_over_group(sum, sums, thread_index_in_simdgroup, simdgroup_index_in_threadgroup, threads / LANES);
if (first == 0) {
  product[token * uint(weight_shape[0]) + output] = sum;
}
