// What a compiled kernel and the runtime know of each other.

struct Position {
  unsigned index, threads, group_y, group_z;
};
typedef void (*Entry)(void** buffers, Position position);

enum { SIMD_SUM, SIMD_MAX, SIMD_MIN, SIMD_SHUFFLE, SIMD_MULTIPLY };
enum { ORDERS_DEVICE = 1, ORDERS_THREADGROUP = 2 };

extern "C" {
void* emulator_threadgroup_memory(const char* name, __SIZE_TYPE__ bytes, __SIZE_TYPE__ item);
double emulator_simd(int operation, int line, double value);
unsigned emulator_lane();
double emulator_shuffle(int line, double value, unsigned from_lane);
// Each points to this lane's two elements of an 8 x 8 matrix.
void emulator_multiply(int line, float* result, const float* left, const float* right, const float* addend);
void emulator_barrier(int orders, int line);
}
