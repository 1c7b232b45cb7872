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
typedef unsigned char uchar, uint8_t;
typedef signed char int8_t;
typedef unsigned short ushort, uint16_t;
typedef __SIZE_TYPE__ size_t;
typedef _Float16 half, float16_t;

struct uint3 {
  uint x, y, z;
};

// Of vectors, only loading, storing and indexing: an Apple GPU's arithmetic is scalar.
template <typename T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector {
  T elements[COUNT];
  T& operator[](long i) { return elements[i]; }
  const T& operator[](long i) const { return elements[i]; }
};
typedef Vector<uint, 4> uint4;
typedef Vector<float, 4> float4;
typedef Vector<half, 2> half2;

template <typename T, int COUNT> struct packed_vec {
  T elements[COUNT];
};
template <typename T, int COUNT> struct vec : Vector<T, COUNT> {
  explicit vec(const packed_vec<T, COUNT>& packed) {
    for (int i = 0; i < COUNT; i++) this->elements[i] = packed.elements[i];
  }
};

template <typename To, typename From> To as_type(From from) { return __builtin_bit_cast(To, from); }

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
template <typename T> T simd_sum(T x, int line = __builtin_LINE()) { return emulator_simd(SIMD_SUM, line, x); }
template <typename T> T simd_max(T x, int line = __builtin_LINE()) { return emulator_simd(SIMD_MAX, line, x); }
template <typename T> T simd_min(T x, int line = __builtin_LINE()) { return emulator_simd(SIMD_MIN, line, x); }
template <typename T> T simd_shuffle(T x, ushort lane, int line = __builtin_LINE()) {
  return emulator_shuffle(line, x, lane);
}
template <typename T> T simd_shuffle_xor(T x, ushort mask, int line = __builtin_LINE()) {
  return emulator_shuffle(line, x, emulator_lane() ^ mask);
}

struct simdgroup_float8x8 {
  Vector<float, 2> own;
  Vector<float, 2>& thread_elements() { return own; }
};
inline void simdgroup_multiply_accumulate(simdgroup_float8x8& result, simdgroup_float8x8 left, simdgroup_float8x8 right,
                                          simdgroup_float8x8 addend, int line = __builtin_LINE()) {
  emulator_multiply(line, result.own.elements, left.own.elements, right.own.elements, addend.own.elements);
}

// As in Metal, these pass over a NaN.
template <typename T> T max(T a, T b) { return a < b || a != a ? b : a; }
template <typename T> T min(T a, T b) { return b < a || a != a ? b : a; }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline bool isnan(float x) { return x != x; }

namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
}  // namespace precise
}  // namespace metal
using namespace metal;
