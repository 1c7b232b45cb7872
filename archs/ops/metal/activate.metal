// An activation, after the bias if there is one; with `experts`, each row has its expert's. One thread takes one output.

const uint inputs = uint(x_shape[x_ndim - 1]);
const uint width = GATED ? inputs / 2 : inputs;
const uint column = threadgroup_position_in_grid.y * threads_per_threadgroup.x + thread_position_in_threadgroup.x;
const size_t row = size_t(threadgroup_position_in_grid.z);
if (column >= width) {
  return;
}

#if defined(HAS_EXPERTS)
#define INPUT(i) (float(x[row * size_t(inputs) + (i)]) + float(shift[size_t(experts[row]) * size_t(inputs) + (i)]))
#elif defined(HAS_SHIFT)
#define INPUT(i) (float(x[row * size_t(inputs) + (i)]) + float(shift[i]))
#else
#define INPUT(i) float(x[row * size_t(inputs) + (i)])
#endif

// Each is gate * sigmoid(slope) * up. The comparisons let a NaN through, which min and max would not.
float gate = INPUT(PAIRED ? 2 * column : column);
float up = GATED ? INPUT(PAIRED ? 2 * column + 1 : width + column) : 1.0f;
float slope = gate;
#ifdef HAS_LIMIT
const float most = limit;
gate = gate > most ? most : gate;
slope = 1.702f * gate;
up = (up > most ? most : up < -most ? -most : up) + 1.0f;
#endif
if (TANH) {
  // (1 + tanh(z)) / 2 is sigmoid(2z), which cannot give NaN for a large z.
  slope = 1.5957691216f * (gate + 0.044715f * gate * gate * gate);
}
activated[row * size_t(width) + column] = static_cast<T>(gate / (1.0f + metal::precise::exp(-slope)) * up);
