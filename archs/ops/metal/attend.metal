// Attention for the tokens of several sequences, each on its own cache. One threadgroup takes one head of one token.
// Its SIMD groups take turns at the keys, each with a running softmax, and a lane holds a share of the head.

constexpr uint SIMDS = uint(THREADS) / LANES;
constexpr uint AT_ONCE = 4;  // keys, so that their reads overlap
constexpr uint KEY_SHARE = uint(SIZE) / LANES;
constexpr uint VALUE_SHARE = uint(VALUE_SIZE) / LANES;
threadgroup float bests[SIMDS];
threadgroup float totals[SIMDS];
threadgroup float partial[SIMDS * uint(VALUE_SIZE)];

const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint head = threadgroup_position_in_grid.y;
const uint token = threadgroup_position_in_grid.z;
// A token's cache, that cache's capacity, and the columns that the token sees.
const uint which = places[4 * token], capacity = places[4 * token + 1];
const uint begin = places[4 * token + 2], end = places[4 * token + 3];

auto cache = which < 4 ? (which < 2 ? (which == 0 ? cache_0 : cache_1) : (which == 2 ? cache_2 : cache_3))
                       : (which < 6 ? (which == 4 ? cache_4 : cache_5) : (which == 6 ? cache_6 : cache_7));
const size_t slot = size_t(capacity) * size_t(SIZE);
auto keys = cache + size_t(head / uint(SHARING)) * slot + lane * KEY_SHARE;
auto values = cache + size_t(head / uint(SHARING) + uint(FIRST_VALUE)) * slot + lane * VALUE_SHARE;

float query[KEY_SHARE];
UNROLL for (uint i = 0; i < KEY_SHARE; i++) {
  query[i] = float(x[size_t(token) * size_t(stride) + head * uint(SIZE) + lane * KEY_SHARE + i]) * scale;
}
float sums[VALUE_SHARE];
UNROLL for (uint i = 0; i < VALUE_SHARE; i++) {
  sums[i] = 0.0f;
}
// The start is finite, so that a group with no key subtracts no infinity from another.
float best = Limits<float>::finite_min;
float total = 0.0f;
#ifdef HAS_SINKS
if (simd_id == 0) {
  best = float(sinks[head]);
  total = 1.0f;
}
#endif

for (uint first = begin + simd_id * AT_ONCE; first < end; first += SIMDS * AT_ONCE) {
  float scores[AT_ONCE];
  const float earlier_best = best;
  UNROLL for (uint j = 0; j < AT_ONCE; j++) {
    auto key = keys + size_t(min(first + j, end - 1)) * size_t(SIZE);
    float product = 0.0f;
    UNROLL for (uint i = 0; i < KEY_SHARE; i++) {
      product += query[i] * float(key[i]);
    }
    product = simd_sum(product);
    scores[j] = first + j < end ? product : -INFINITY;
    best = max(best, scores[j]);
  }
  const float fading = metal::precise::exp(earlier_best - best);
  total *= fading;
  UNROLL for (uint i = 0; i < VALUE_SHARE; i++) {
    sums[i] *= fading;
  }
  UNROLL for (uint j = 0; j < AT_ONCE; j++) {
    auto value = values + size_t(min(first + j, end - 1)) * size_t(SIZE);
    const float share = metal::precise::exp(scores[j] - best);
    total += share;
    UNROLL for (uint i = 0; i < VALUE_SHARE; i++) {
      sums[i] += share * float(value[i]);
    }
  }
}

UNROLL for (uint i = 0; i < VALUE_SHARE; i++) {
  partial[simd_id * uint(VALUE_SIZE) + lane * VALUE_SHARE + i] = sums[i];
}
if (lane == 0) {
  bests[simd_id] = best;
  totals[simd_id] = total;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

UNROLL for (uint s = 0; s < SIMDS; s++) {
  best = max(best, bests[s]);
}
for (uint i = thread_position_in_threadgroup.x; i < uint(VALUE_SIZE); i += uint(THREADS)) {
  float sum = 0.0f, whole = 0.0f;
  UNROLL for (uint s = 0; s < SIMDS; s++) {
    const float fading = metal::precise::exp(bests[s] - best);
    sum += partial[s * uint(VALUE_SIZE) + i] * fading;
    whole += totals[s] * fading;
  }
  attended[size_t(token * uint(HEADS) + head) * size_t(VALUE_SIZE) + i] = static_cast<T>(sum / whole);
}
