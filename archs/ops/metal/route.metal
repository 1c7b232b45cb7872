// From router logits to the chosen experts and their weights, by the rules of `specs.Routing`.
// One SIMD group takes one token; expert e is slot e / LANES of lane e % LANES.

constexpr uint SLOTS = (uint(EXPERTS) + LANES - 1) / LANES;
constexpr uint LAST = uint(EXPERTS) - 1;

const uint lane = thread_index_in_simdgroup;
const uint token = threadgroup_position_in_grid.y;
auto row = logits + size_t(token) * size_t(EXPERTS);

float own[SLOTS];
bool unchosen[SLOTS];
float largest = -INFINITY;
UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
  const uint expert = lane + slot * LANES;
  unchosen[slot] = expert <= LAST;
  own[slot] = expert <= LAST ? row[expert] : -INFINITY;
  largest = max(largest, own[slot]);
}
largest = simd_max(largest);
float powers = 0.0f;
UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
  powers += metal::precise::exp(own[slot] - largest);
}
powers = simd_sum(powers);
#define SHARE(logit) \
  (SIGMOID ? 1.0f / (1.0f + metal::precise::exp(-(logit))) : metal::precise::exp((logit) - largest) / powers)

float merits[SLOTS];
UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
#ifdef HAS_CORRECTION
  const float merit = SHARE(own[slot]) + float(correction[min(lane + slot * LANES, LAST)]);
#else
  const float merit = own[slot];
#endif
  // A NaN is chosen first, so that it reaches the weights and is noticed.
  merits[slot] = metal::isnan(merit) ? INFINITY : merit;
}

uint picks[COUNT];
float parts[COUNT];
float total = 0.0f;
for (uint turn = 0; turn < uint(COUNT); turn++) {
  float best = -INFINITY;
  UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
    best = unchosen[slot] ? max(best, merits[slot]) : best;
  }
  best = simd_max(best);
  uint pick = LAST;
  UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
    pick = unchosen[slot] && merits[slot] == best ? min(pick, lane + slot * LANES) : pick;
  }
  pick = simd_min(pick);

  const float logit = row[pick];
  float band = 0.0f;
  UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
    const bool outside = (logit - own[slot]) / max(metal::abs(own[slot]), logit) > 2.0f * jitter;
    band += unchosen[slot] && !outside ? metal::precise::exp(own[slot] - logit) : 0.0f;
    unchosen[slot] = unchosen[slot] && lane + slot * LANES != pick;
  }
  picks[turn] = pick;
  parts[turn] = SPARSEMIXER ? 1.0f / simd_sum(band) : SHARE(logit);
  total += parts[turn];
}

if (lane == 0) {
#ifdef HAS_SHARED_EXPERT
  const size_t start = size_t(token) * size_t(COUNT + 1);
  chosen[start + uint(COUNT)] = uint(shared_expert);
  weights[start + uint(COUNT)] = static_cast<T>(1.0f);
#else
  const size_t start = size_t(token) * size_t(COUNT);
#endif
  const float divisor = NORMALISE ? total + 1e-20f : 1.0f;
  for (uint turn = 0; turn < uint(COUNT); turn++) {
    chosen[start + turn] = picks[turn];
    weights[start + turn] = static_cast<T>(parts[turn] / divisor * scale);
  }
}
