// Rows of x times matrices that lie side by side, of any types. The header gives `multiply`, with its OUTPUTS for a
// threadgroup and its shared memory, and PARTS, which lists the matrices.
//
// Along y the threadgroups go through the outputs of each matrix in turn, and along z through the rows of x.

threadgroup float table[16];
threadgroup SHARED_TYPE shared[SHARED_COUNT];

const uint index = thread_position_in_threadgroup.x;
const uint slot = threadgroup_position_in_grid.z;
const uint all_rows = sizes[0];
const uint heads = sizes[1];
const uint width = sizes[2];
const uint all_outputs = sizes[3];

#if !defined(HAS_EXPERTS)
// A token has a row for each head, and each head has its matrix. A plain product has one head.
const uint member = slot % heads;
const uint row = slot / heads * TOKENS * heads + member;
const uint tokens = min(uint(TOKENS), all_rows / heads - row / heads);
#elif TOKENS == 1
const uint member = uint(experts[slot]);
const uint row = slot;
const uint tokens = 1;
#else
// The tiles of expert e, whose rows begin at `start`, take the slots from e + start / TOKENS on. No two experts meet
// that way, and nothing has to count the tiles beforehand.
constexpr uint WHOLE = 0xFFFFFFFFu;
const uint lane = index % LANES;
const uint reached = rows_below<TOKENS>(experts, all_rows, slot + 1, lane);
if (reached == 0) {
  return;
}
const uint member = uint(experts[reached - 1]);
const uint start = rows_below<WHOLE>(experts, reached, member, lane);
const uint end = rows_below<WHOLE>(experts, all_rows, member + 1, lane);
const uint row = start + (slot - member - start / TOKENS) * TOKENS;
if (row >= end) {
  return;
}
const uint tokens = min(uint(TOKENS), end - row);
#endif

Job<T> job;
#ifdef HAS_ROWS
job.x = x + size_t(rows[row]) * size_t(width);
#else
job.x = x + size_t(row) * size_t(width);
#endif
job.y = y + size_t(row) * size_t(all_outputs);
job.x_stride = heads * width;
job.y_stride = heads * all_outputs;
job.tokens = tokens;
job.first_output = threadgroup_position_in_grid.y * OUTPUTS;

#define PART(i, work)                                                \
  {                                                                  \
    const uint outputs = sizes[4 + i];                               \
    if (job.first_output < outputs) {                                \
      work;                                                          \
      return;                                                        \
    }                                                                \
    job.first_output -= (outputs + OUTPUTS - 1) / OUTPUTS * OUTPUTS; \
    job.y += outputs;                                                \
  }
#define PLANES(i, P)                                                                                    \
  PART(i, const Matrix<P> matrix = matrix_of<P>(codes##i, units##i, scales##i, member, outputs, width); \
       job.factor = factors[i]; fill_table<P>(table, index); multiply(matrix, job, table, shared, index))
#define MADE(i) PART(i, copy_outputs<OUTPUTS>(made##i + size_t(row) * size_t(outputs), outputs, heads, job, index))
PARTS
