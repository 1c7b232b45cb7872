// Comes before every kernel. A kernel's file is its body, whose signature MLX writes from a
// `Launch`. HAS_NAME is defined if the optional input `name` is given.
//
// MLX puts an input of under 8 elements in the constant address space, so pointers into inputs are always `auto`.

#define LANES 32u
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")

// Every thread of the group must call these, each time with a fresh `partial` of LANES floats.

inline float sum_over_group(float value, threadgroup float* partial, uint lane, uint simd_id, uint simd_count) {
  value = simd_sum(value);
  if (lane == 0) {
    partial[simd_id] = value;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return simd_sum(lane < simd_count ? partial[lane] : 0.0f);
}

inline float max_over_group(float value, threadgroup float* partial, uint lane, uint simd_id, uint simd_count) {
  value = simd_max(value);
  if (lane == 0) {
    partial[simd_id] = value;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return simd_max(lane < simd_count ? partial[lane] : -INFINITY);
}
