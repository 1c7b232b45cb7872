// Runs a kernel's threads as fibers, one threadgroup at a time, and watches every access to memory.
// Kernels are compiled with the thread, bounds, alignment and shift sanitisers; the hooks that those call are defined here.

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "runtime.h"

namespace {

constexpr unsigned MAX_THREADS = 1024, MAX_BUFFERS = 31, LANES = 32;
constexpr size_t STACK_BYTES = 1 << 16, THREADGROUP_BYTES = 32 << 10;
// Between buffers, so that a stray index finds none of them. Untouched pages cost nothing.
constexpr size_t GAP = 1 << 24, ARENA_BYTES = size_t(1) << 31;

enum Space { INPUT, OUTPUT, THREADGROUP };
enum State { RUNNING, AT_SIMD, AT_BARRIER, DONE };
constexpr int NOBODY = -1, SEVERAL = -2;

struct Access {
  int group = NOBODY, thread = NOBODY, barriers = 0;
};
struct History {
  Access write, read;
};
struct Buffer {
  std::string name;
  Space space;
  char* start;
  size_t bytes, item;
  std::vector<History> items;
};
struct Fiber {
  jmp_buf resume;
  char* stack = nullptr;
  State state;
  int line, request;
  double value;
  unsigned from_lane;
  float left[2], right[2], sum[2];
};

char* arena;
size_t arena_used;
std::vector<Buffer> buffers;
Fiber fibers[MAX_THREADS];
jmp_buf scheduler, launcher;
Entry entry;
std::vector<void*> arguments;
Position position;
int group, thread, barriers[3];  // for each Space, the barriers so far that order it
char fault[400];

template <typename... Details>
[[noreturn]] void fail(const char* format, Details... details) {
  const int length = snprintf(fault, sizeof fault, format, details...);
  snprintf(fault + length, sizeof fault - length, " (thread %d of group %d)", thread, group);
  _longjmp(launcher, 1);
}

Buffer& add_buffer(const char* name, Space space, size_t bytes, size_t item) {
  char* start = arena + arena_used + GAP;
  arena_used += GAP + (bytes + GAP - 1) / GAP * GAP;
  if (arena_used > ARENA_BYTES) fail("the buffers are too large to emulate");
  buffers.push_back({name, space, start, bytes, item, std::vector<History>(space == INPUT ? 0 : bytes / item)});
  return buffers.back();
}

bool races(const Access& earlier, Space space) {
  if (earlier.group == NOBODY) return false;
  return earlier.group != group || (earlier.thread != thread && earlier.barriers == barriers[space]);
}

void record(Buffer& buffer, long index, bool writes) {
  History& history = buffer.items[index];
  const char* name = buffer.name.c_str();
  const Access now = {group, thread, barriers[buffer.space]};
  if (races(history.write, buffer.space) || (writes && races(history.read, buffer.space)))
    fail("race on %s[%ld]", name, index);
  if (writes) {
    history = {now, {}};
  } else if (history.write.group == NOBODY) {
    fail("uninitialised read of %s[%ld]", name, index);
  } else {
    const bool joins_others = races(history.read, buffer.space);
    history.read = now;
    if (joins_others) history.read.thread = SEVERAL;
  }
}

void touch(void* pointer, size_t bytes, bool writes) {
  char* address = static_cast<char*>(pointer);
  if (size_t(address - fibers[thread].stack) < STACK_BYTES) return;
  for (Buffer& buffer : buffers) {
    const long offset = address - buffer.start, item = buffer.item;
    if (offset < -long(GAP / 2) || offset >= long(buffer.bytes + GAP / 2)) continue;
    if (offset < 0 || offset + bytes > buffer.bytes) fail("out of bounds: %s[%ld]", buffer.name.c_str(), offset / item);
    if (buffer.space != INPUT) {
      for (long index = offset / item; index * item < long(offset + bytes); index++) record(buffer, index, writes);
    } else if (writes) {
      fail("write to the input %s", buffer.name.c_str());
    }
    return;
  }
  fail("out of bounds: far from every buffer");
}

void pause_as(State state) {
  fibers[thread].state = state;
  if (!_setjmp(fibers[thread].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    pause_as(DONE);
    Position own = position;
    own.index = thread;
    void* table[MAX_BUFFERS];  // on this stack, where the kernel may read it
    std::copy(arguments.begin(), arguments.end(), table);
    entry(table, own);
  }
}

// ucontext only starts a fiber: its switches make a system call each, and _longjmp's do not.
void start_fiber() {
  Fiber& fiber = fibers[thread];
  if (fiber.stack && fiber.state == DONE) return;
  if (!fiber.stack) fiber.stack = new char[STACK_BYTES];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume_fiber() {
  fibers[thread].state = RUNNING;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

// Fails unless these threads all stopped in the same way at the same line.
void require_together(unsigned first, unsigned end) {
  const Fiber& leader = fibers[first];
  for (thread = first; thread < int(end); thread++) {
    const Fiber& fiber = fibers[thread];
    if (fiber.state != leader.state || (fiber.state != DONE && fiber.line != leader.line))
      fail("divergent %s", fiber.state == AT_SIMD || leader.state == AT_SIMD ? "SIMD call" : "barrier");
  }
}

void reduce(unsigned first, unsigned end) {
  double values[LANES];
  unsigned count = end - first;
  for (unsigned lane = 0; lane < count; lane++) values[lane] = fibers[first + lane].value;
  for (; count > 1; count = (count + 1) / 2) {
    for (unsigned lane = 0; lane < count / 2; lane++) {
      const double a = values[lane], b = values[count - 1 - lane];
      const int request = fibers[first].request;
      values[lane] = request == SIMD_SUM ? float(a + b) : request == SIMD_MAX ? fmax(a, b) : fmin(a, b);
    }
  }
  for (unsigned lane = first; lane < end; lane++) fibers[lane].value = values[0];
}

void shuffle(unsigned first, unsigned end) {
  double values[LANES];
  for (unsigned lane = first; lane < end; lane++) values[lane - first] = fibers[lane].value;
  for (thread = first; thread < int(end); thread++) {
    Fiber& fiber = fibers[thread];
    if (fiber.from_lane >= end - first) fail("shuffle from lane %u", fiber.from_lane);
    fiber.value = values[fiber.from_lane];
  }
}

// The lane that holds an element of a SIMD group's matrix, as MLX's own kernels assume. Its bits interleave both.
unsigned holder(unsigned row, unsigned column) {
  return (column >> 1 & 1) | (row & 3) << 1 | (column >> 2) << 3 | (row >> 2) << 4;
}

void multiply(unsigned first, unsigned end) {
  if (end - first != LANES) fail("a matrix product in part of a SIMD group");
  Fiber* lanes = fibers + first;
  for (unsigned row = 0; row < 8; row++)
    for (unsigned column = 0; column < 8; column++)
      for (unsigned k = 0; k < 8; k++)
        lanes[holder(row, column)].sum[column % 2] +=
            lanes[holder(row, k)].left[k % 2] * lanes[holder(k, column)].right[column % 2];
}

void run_simd_group(unsigned first, unsigned end) {
  for (;;) {
    for (thread = first; thread < int(end); thread++) resume_fiber();
    require_together(first, end);
    if (fibers[first].state != AT_SIMD) return;
    const int request = fibers[first].request;
    (request == SIMD_MULTIPLY ? multiply : request == SIMD_SHUFFLE ? shuffle : reduce)(first, end);
  }
}

void run_group(unsigned threads) {
  for (Buffer& buffer : buffers)
    if (buffer.space == THREADGROUP) std::fill(buffer.items.begin(), buffer.items.end(), History{});
  for (;;) {
    for (unsigned first = 0; first < threads; first += LANES) run_simd_group(first, std::min(threads, first + LANES));
    require_together(0, threads);
    if (fibers[0].state == DONE) return;
    barriers[OUTPUT] += bool(fibers[0].request & ORDERS_DEVICE);
    barriers[THREADGROUP] += bool(fibers[0].request & ORDERS_THREADGROUP);
  }
}

double wait_for_others(State state, int request, int line, double value) {
  Fiber& fiber = fibers[thread];
  fiber.request = request, fiber.line = line, fiber.value = value;
  pause_as(state);
  return fiber.value;
}

}  // namespace

struct HostBuffer {
  const char* name;
  char* data;
  size_t bytes, item;
  bool is_output;
};

extern "C" {

// Threadgroups are `threads` x 1 x 1, and the grid is 1 x `height` x `depth` of them. Returns the fault, if any.
const char* emulator_launch(Entry kernel, HostBuffer* host, int count, int threads, int height, int depth) {
  if (!arena) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    arena = static_cast<char*>(mmap(nullptr, ARENA_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
  }
  entry = kernel, arena_used = 0, group = 0;
  buffers.clear(), arguments.clear();
  if (_setjmp(launcher)) return fault;
  if (threads > int(MAX_THREADS)) fail("%d threads in a group", threads);
  if (count > int(MAX_BUFFERS)) fail("%d buffers", count);
  for (int i = 0; i < count; i++) {
    char* start = add_buffer(host[i].name, host[i].is_output ? OUTPUT : INPUT, host[i].bytes, host[i].item).start;
    arguments.push_back(memcpy(start, host[i].data, host[i].bytes));
  }
  for (thread = 0; thread < threads; thread++) start_fiber();
  for (group = 0; group < height * depth; group++) {
    position = {0, unsigned(threads), unsigned(group % height), unsigned(group / height)};
    run_group(threads);
  }
  for (int i = 0; i < count; i++) {
    for (size_t index = 0; index < buffers[i].items.size(); index++)
      if (buffers[i].items[index].write.group == NOBODY) fail("unwritten output %s[%zu]", host[i].name, index);
    if (host[i].is_output) memcpy(host[i].data, buffers[i].start, host[i].bytes);
  }
  return nullptr;
}

void* emulator_threadgroup_memory(const char* name, size_t bytes, size_t item) {
  size_t total = bytes;
  for (Buffer& buffer : buffers) {
    if (buffer.space != THREADGROUP) continue;
    if (buffer.name == name) return buffer.start;
    total += buffer.bytes;
  }
  if (total > THREADGROUP_BYTES) fail("too much threadgroup memory");
  return add_buffer(name, THREADGROUP, bytes, item).start;
}

double emulator_simd(int operation, int line, double value) { return wait_for_others(AT_SIMD, operation, line, value); }
void emulator_barrier(int orders, int line) { wait_for_others(AT_BARRIER, orders, line, 0); }

unsigned emulator_lane() { return thread % LANES; }

double emulator_shuffle(int line, double value, unsigned from_lane) {
  fibers[thread].from_lane = from_lane;
  return emulator_simd(SIMD_SHUFFLE, line, value);
}

void emulator_multiply(int line, float* result, const float* left, const float* right, const float* addend) {
  Fiber& fiber = fibers[thread];
  std::copy_n(left, 2, fiber.left), std::copy_n(right, 2, fiber.right), std::copy_n(addend, 2, fiber.sum);
  emulator_simd(SIMD_MULTIPLY, line, 0);
  std::copy_n(fiber.sum, 2, result);
}

#define HOOKS(bytes)                                                     \
  void __tsan_read##bytes(void* address) { touch(address, bytes, false); } \
  void __tsan_write##bytes(void* address) { touch(address, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) { touch(address, bytes, false); }
void __tsan_write_range(void* address, size_t bytes) { touch(address, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds(void*, long index) { fail("out of bounds: element %ld of an array", index); }
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("misaligned %s", "access"); }
void __ubsan_handle_shift_out_of_bounds(void*, long, long places) { fail("shift by %ld", places); }
}
