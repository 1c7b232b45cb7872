// The rotary embedding, after an RMSNorm of each head's leading numbers if there is a weight.
// One SIMD group takes one head of one token.

const uint lane = thread_index_in_simdgroup;
const uint head = threadgroup_position_in_grid.y;
const uint token = threadgroup_position_in_grid.z;
const uint size = uint(x_shape[2]);
const size_t angles = size_t(token) * size_t(size);
const size_t start = (size_t(token) * size_t(x_shape[1]) + size_t(head)) * size_t(size);
auto numbers = x + start;

if (head >= uint(heads)) {
  for (uint i = lane; i < size; i += LANES) {
    turned[start + i] = numbers[i];
  }
  return;
}

#ifdef HAS_WEIGHT
const uint width = uint(weight_shape[1]);
float square = 0.0f;
for (uint i = lane; i < width; i += LANES) {
  square += float(numbers[i]) * float(numbers[i]);
}
const float inverse = metal::precise::rsqrt(simd_sum(square) / float(width) + eps);
#define NUMBER(i) (float(numbers[i]) * ((i) < width ? inverse * float(weight[head * width + (i)]) : 1.0f))
#else
#define NUMBER(i) float(numbers[i])
#endif

for (uint i = lane; i < size; i += LANES) {
  const uint partner = partners[i];
  turned[start + i] = static_cast<T>(NUMBER(i) * cosines[angles + i] + NUMBER(partner) * sines[angles + i]);
}
