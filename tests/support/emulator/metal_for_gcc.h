// As much of Metal's library as the kernels use, for running them. Address spaces are left to the syntax pass.
#pragma GCC system_header

#include "runtime.h"

#define device
#define constant
#define threadgroup
#define thread
#define THREADGROUP_ARRAY(type, name, count) \
  type(&name)[count] = *(type(*)[count])emulator_threadgroup_memory(#name, sizeof(type[count]), sizeof(type))
#define INFINITY __builtin_inff()

typedef unsigned uint;
typedef unsigned uint32_t;
typedef int int32_t;
typedef __SIZE_TYPE__ size_t;
typedef _Float16 float16_t;

struct uint3 {
  uint x, y, z;
};

struct bfloat16_t {
  unsigned short bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float value) {
    union { float value; uint bits; } wide = {value};
    bits = value != value ? 0x7FC0 : (wide.bits + 0x7FFF + (wide.bits >> 16 & 1)) >> 16;
  }
  operator float() const {
    union { uint bits; float value; } wide = {uint(bits) << 16};
    return wide.value;
  }
};

template <typename T> struct Limits;
template <> struct Limits<float> { static constexpr constant float finite_min = -__FLT_MAX__; };

namespace metal {
enum class mem_flags { mem_none = 0, mem_device = ORDERS_DEVICE, mem_threadgroup = ORDERS_THREADGROUP };
inline void threadgroup_barrier(mem_flags flags, int line = __builtin_LINE()) { emulator_barrier(int(flags), line); }
inline float simd_sum(float x, int line = __builtin_LINE()) { return emulator_simd(SIMD_SUM, line, x); }
template <typename T> T simd_max(T x, int line = __builtin_LINE()) { return emulator_simd(SIMD_MAX, line, x); }
template <typename T> T simd_min(T x, int line = __builtin_LINE()) { return emulator_simd(SIMD_MIN, line, x); }

// As in Metal, these pass over a NaN.
template <typename T> T max(T a, T b) { return a < b || a != a ? b : a; }
template <typename T> T min(T a, T b) { return b < a || a != a ? b : a; }
inline float abs(float x) { return __builtin_fabsf(x); }
inline bool isnan(float x) { return x != x; }

namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
}  // namespace precise
}  // namespace metal
using namespace metal;
