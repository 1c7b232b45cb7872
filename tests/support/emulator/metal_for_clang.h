// The same library for the syntax pass. C++ for OpenCL has Metal's address spaces, and refuses much that Metal does.
#pragma clang system_header
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define constant __constant
#define threadgroup __local
#define thread __private
#define THREADGROUP_ARRAY(type, name, count) __local type* name = threadgroup_memory<type, count>()
#pragma clang poison vertex fragment  // keywords of Metal alone
#define INFINITY __builtin_inff()

typedef unsigned uint;
typedef unsigned uint32_t;
typedef int int32_t;
typedef unsigned char uchar, uint8_t;
typedef signed char int8_t;
typedef unsigned short ushort, uint16_t;
typedef __SIZE_TYPE__ size_t;
typedef half float16_t;
typedef uint uint3 __attribute__((ext_vector_type(3)));
typedef uint uint4 __attribute__((ext_vector_type(4)));
typedef float float4 __attribute__((ext_vector_type(4)));
typedef half half2 __attribute__((ext_vector_type(2)));
template <typename T, int COUNT> struct packed_vec {
  T elements[COUNT];
};
template <typename T, int COUNT> struct vec {
  explicit vec(const device packed_vec<T, COUNT>&) thread;
  T operator[](uint) const thread;
};
template <typename To, typename From> To as_type(From) { static_assert(sizeof(To) == sizeof(From), ""); }
// Like bfloat, an enum becomes a float by itself, but is made from one only by a cast.
enum bfloat16_t : unsigned short {};

template <typename T, int COUNT> __local T* threadgroup_memory();

template <typename T> struct Limits;
template <> struct Limits<float> { static constexpr constant float finite_min = -__FLT_MAX__; };

namespace metal {
enum class mem_flags { mem_none, mem_device, mem_threadgroup };
void threadgroup_barrier(mem_flags);
#define FOR_TYPE(T) \
  T simd_sum(T); T simd_max(T); T simd_min(T); T simd_shuffle(T, ushort); T simd_shuffle_xor(T, ushort); \
  T max(T, T); T min(T, T);
FOR_TYPE(float) FOR_TYPE(half) FOR_TYPE(int) FOR_TYPE(uint)
float abs(float);
float fma(float, float, float);
bool isnan(float);

struct simdgroup_float8x8 {
  typedef float __attribute__((ext_vector_type(2))) Elements;
  thread Elements& thread_elements() thread;
};
void simdgroup_multiply_accumulate(thread simdgroup_float8x8&, thread const simdgroup_float8x8&,
                                   thread const simdgroup_float8x8&, thread const simdgroup_float8x8&);

namespace precise {
float exp(float);
float log(float);
float tanh(float);
float sqrt(float);
float rsqrt(float);
}  // namespace precise
}  // namespace metal
using namespace metal;
