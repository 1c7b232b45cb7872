// What a compiled kernel and the runtime know of each other.

struct Position {
  unsigned index, threads, group_y, group_z;
};
typedef void (*Entry)(void** buffers, Position position);

enum { SIMD_SUM, SIMD_MAX, SIMD_MIN };
enum { ORDERS_DEVICE = 1, ORDERS_THREADGROUP = 2 };

extern "C" {
void* emulator_threadgroup_memory(const char* name, __SIZE_TYPE__ bytes, __SIZE_TYPE__ item);
double emulator_simd(int operation, int line, double value);
void emulator_barrier(int orders, int line);
}
