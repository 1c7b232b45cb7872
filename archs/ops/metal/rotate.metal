// The rotary embedding, after the bias and an RMSNorm of a head's leading numbers, where there are such.
// The heads lie in up to three products, side by side. One SIMD group takes one head of one token.

const uint lane = thread_index_in_simdgroup;
const uint head = threadgroup_position_in_grid.y;
const uint token = threadgroup_position_in_grid.z;
const uint size = uint(SIZE);
const size_t angles = size_t(token) * size_t(size);
const size_t start = (size_t(token) * size_t(HEADS_0 + HEADS_1 + HEADS_2) + size_t(head)) * size_t(size);

#define FROM(part, count, first) float(part[size_t(token * uint(count) + head - uint(first)) * size_t(size) + i])
#if defined(HAS_PART_2)
#define LATER \
  (head < uint(HEADS_0 + HEADS_1) ? FROM(part_1, HEADS_1, HEADS_0) : FROM(part_2, HEADS_2, HEADS_0 + HEADS_1))
#elif defined(HAS_PART_1)
#define LATER FROM(part_1, HEADS_1, HEADS_0)
#else
#define LATER 0.0f
#endif

threadgroup float numbers[SIZE];
float square = 0.0f;
for (uint i = lane; i < size; i += LANES) {
  float number = head < uint(HEADS_0) ? FROM(part_0, HEADS_0, 0) : LATER;
#ifdef HAS_SHIFT
  number += float(shift[head * size + i]);
#endif
  numbers[i] = number;
#ifdef HAS_WEIGHT
  square += i < uint(weight_shape[1]) ? number * number : 0.0f;
#endif
}

#ifdef HAS_WEIGHT
const uint width = uint(weight_shape[1]);
const float inverse = metal::precise::rsqrt(simd_sum(square) / float(width) + eps);
for (uint i = lane; i < width && head < uint(weight_shape[0]); i += LANES) {
  numbers[i] *= inverse * float(weight[head * width + i]);
}
#endif
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint i = lane; i < size; i += LANES) {
  float number = numbers[i];
  if (head < uint(TURNING)) {
    number = number * cosines[angles + i] + numbers[partners[i]] * sines[angles + i];
#ifdef HAS_GAINS
    number *= gains[token * uint(TURNING) + head];
#endif
  }
  turned[start + i] = static_cast<T>(number);
}
