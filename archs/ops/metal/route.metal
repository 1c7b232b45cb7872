// From router logits to the chosen experts and their weights, by the rules of `specs.Routing`.
// One SIMD group takes one token; expert e is slot e / LANES of lane e % LANES.

constexpr uint SLOTS = (uint(EXPERTS) + LANES - 1) / LANES;
constexpr uint LAST = uint(EXPERTS) - 1;

const uint lane = thread_index_in_simdgroup;
const uint token = threadgroup_position_in_grid.y;
auto row = logits + size_t(token) * size_t(EXPERTS + GATES_SHARED);
#ifdef HAS_LOGIT_BIAS
#define LOGIT(expert) (row[expert] + logit_bias[expert])
#else
#define LOGIT(expert) row[expert]
#endif

float own[SLOTS];
bool unchosen[SLOTS];
float largest = -INFINITY;
UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
  const uint expert = lane + slot * LANES;
  unchosen[slot] = expert <= LAST;
  own[slot] = expert <= LAST ? LOGIT(expert) : -INFINITY;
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

  const float logit = LOGIT(pick);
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
  device uint* own_chosen = chosen + size_t(token) * size_t(CHOSEN);
  device T* own_weights = weights + size_t(token) * size_t(WEIGHTS);
  const float divisor = NORMALISE ? total + 1e-20f : 1.0f;
  for (uint turn = 0; turn < uint(COUNT); turn++) {
    float weight = parts[turn] / divisor * scale;
#ifdef HAS_EXPERT_SCALES
    weight *= expert_scales[picks[turn]];
#endif
    own_chosen[turn] = picks[turn];
    own_weights[turn] = static_cast<T>(weight);
  }
#ifdef HAS_SHARED_EXPERT
  own_chosen[COUNT] = uint(shared_expert);
#endif
  if (WEIGHTS > COUNT) {
    own_weights[COUNT] = static_cast<T>(GATES_SHARED ? 1.0f / (1.0f + metal::precise::exp(-row[EXPERTS])) : 1.0f);
  }
}
