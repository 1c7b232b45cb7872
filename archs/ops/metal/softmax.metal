// Scale, mask and softmax. One threadgroup takes one row.

constexpr uint READS = 4;
threadgroup float bests[LANES];
threadgroup float totals[LANES];

const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint threads = threads_per_threadgroup.x;
const uint first = thread_position_in_threadgroup.x;
const uint row = threadgroup_position_in_grid.y;
const int queries = scores_shape[scores_ndim - 2];
const int keys = scores_shape[scores_ndim - 1];
const int later_queries = queries - 1 - int(row % uint(queries));
const uint seen = uint(CAUSAL ? max(keys - later_queries, 0) : keys);

auto row_scores = scores + size_t(row) * size_t(keys);
device T* row_shares = shares + size_t(row) * size_t(keys);
#ifdef HAS_MASK
auto row_mask = mask + size_t(row % uint(mask_rows)) * size_t(keys);
#define SCORE(key) ((key) < seen && row_mask[key] ? float(row_scores[key]) : -INFINITY)
#else
#define SCORE(key) ((key) < seen ? float(row_scores[key]) : -INFINITY)
#endif

// The start is finite, so that a hidden key gives exp(-inf) and never exp(-inf + inf). It is not read from the row,
// which may be shorter than the group. Subtracting before scaling keeps scores near the type's limit finite.
float best = Limits<float>::finite_min;
float total = 0.0f;
for (uint start = first; start < seen; start += READS * threads) {
  float held[READS];
  const float earlier_best = best;
  UNROLL for (uint i = 0; i < READS; i++) {
    held[i] = SCORE(start + i * threads);
    best = max(best, held[i]);
  }
  total *= metal::precise::exp((earlier_best - best) * scale);
  UNROLL for (uint i = 0; i < READS; i++) {
    total += metal::precise::exp((held[i] - best) * scale);
  }
}

const float row_best = max_over_group(best, bests, lane, simd_id, threads / LANES);
total *= metal::precise::exp((best - row_best) * scale);
total = sum_over_group(total, totals, lane, simd_id, threads / LANES);
const float inverse = total == 0.0f ? 0.0f : 1.0f / total;

for (uint start = first; start < uint(keys); start += READS * threads) {
  UNROLL for (uint i = 0; i < READS; i++) {
    const uint key = start + i * threads;
    if (key < uint(keys)) {
      row_shares[key] = static_cast<T>(metal::precise::exp((SCORE(key) - row_best) * scale) * inverse);
    }
  }
}
