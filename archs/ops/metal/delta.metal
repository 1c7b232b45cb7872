// The gated delta net of `specs.DeltaRule`, from the convolved projection to the gated norm, for any number of tokens.
// One threadgroup takes one value head, whose state stays in registers: a team of 8 lanes holds two of its rows.
//
// Only the state's update must go token by token. Before and after it, each SIMD group takes one token of a chunk.

constexpr uint D = uint(SIZE);
constexpr uint TEAM = 8;
constexpr uint ROWS = 2;
constexpr uint HELD = D / TEAM;
constexpr uint CHUNK = D < 64 ? D / 8 : 8;
// Neighbouring lanes hold neighbouring runs of a row, so that their loads merge and meet no bank twice.
constexpr uint RUN = HELD % 4 == 0 ? 4 : 1;
#define KEY(i) (((i) / RUN * TEAM + index % TEAM) * RUN + (i) % RUN)

threadgroup float queries[CHUNK * D];
threadgroup float keys[CHUNK * D];
threadgroup float values[CHUNK * D];
threadgroup float reads[CHUNK * D];
threadgroup float decays[CHUNK];
threadgroup float strengths[CHUNK];
threadgroup float overlaps[CHUNK];

const uint index = thread_position_in_threadgroup.x;
const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint head = threadgroup_position_in_grid.y;
const uint key_head = TILED ? head % uint(KEY_HEADS) : head / uint(VALUE_HEADS / KEY_HEADS);
const uint tokens = uint(x_shape[0]);
const uint x_width = uint(x_shape[1]);
const uint u_width = uint(2 * KEY_HEADS + VALUE_HEADS) * D;
const uint first_row = index / TEAM * ROWS;

float held[ROWS][HELD];
UNROLL for (uint i = 0; i < ROWS * HELD; i++) {
  held[i / HELD][i % HELD] = state[(head * D + first_row + i / HELD) * D + KEY(i % HELD)];
}

for (uint first = 0; first < tokens; first += CHUNK) {
  const uint count = min(CHUNK, tokens - first);
  const size_t token = size_t(first + simd_id);
  if (simd_id < count) {
    auto q = u + token * u_width + key_head * D;
    auto k = q + uint(KEY_HEADS) * D;
    auto v = u + token * u_width + (2 * uint(KEY_HEADS) + head) * D;
    float q_square = 0.0f, k_square = 0.0f, overlap = 0.0f;
    for (uint i = lane; i < D; i += LANES) {
      q_square += float(q[i]) * float(q[i]);
      k_square += float(k[i]) * float(k[i]);
      overlap += float(q[i]) * float(k[i]);
    }
    const float q_scale = metal::precise::rsqrt((simd_sum(q_square) + unit_eps) * float(D));
    const float k_scale = metal::precise::rsqrt(simd_sum(k_square) + unit_eps);
    overlap = simd_sum(overlap);
    for (uint i = lane; i < D; i += LANES) {
      queries[simd_id * D + i] = float(q[i]) * q_scale;
      keys[simd_id * D + i] = float(k[i]) * k_scale;
      values[simd_id * D + i] = float(v[i]);
    }
    if (lane == 0) {
      auto gates = x + (token + 1) * x_width - 2 * uint(VALUE_HEADS) + head;
      const float a = float(gates[VALUE_HEADS]) + float(step_bias[head]);
      const float softplus = max(a, 0.0f) + metal::precise::log(1.0f + metal::precise::exp(-metal::abs(a)));
      decays[simd_id] = metal::precise::exp(float(rates[head]) * softplus);
      strengths[simd_id] = 1.0f / (1.0f + metal::precise::exp(-float(gates[0])));
      overlaps[simd_id] = overlap * q_scale * k_scale;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint turn = 0; turn < count; turn++) {
    float k[HELD];
    float by_key[ROWS] = {}, by_query[ROWS] = {};
    UNROLL for (uint i = 0; i < HELD; i++) {
      k[i] = keys[turn * D + KEY(i)];
      const float q = queries[turn * D + KEY(i)];
      UNROLL for (uint row = 0; row < ROWS; row++) {
        by_key[row] = fma(held[row][i], k[i], by_key[row]);
        by_query[row] = fma(held[row][i], q, by_query[row]);
      }
    }
    const float decay = decays[turn];
    UNROLL for (uint row = 0; row < ROWS; row++) {
      UNROLL for (uint apart = 1; apart < TEAM; apart *= 2) {
        by_key[row] += simd_shuffle_xor(by_key[row], ushort(apart));
        by_query[row] += simd_shuffle_xor(by_query[row], ushort(apart));
      }
      const float change = strengths[turn] * (values[turn * D + first_row + row] - decay * by_key[row]);
      UNROLL for (uint i = 0; i < HELD; i++) {
        held[row][i] = fma(change, k[i], decay * held[row][i]);
      }
      // The new state times the query, found from the old one so that neither sum waits for the other.
      if (index % TEAM == 0) {
        reads[turn * D + first_row + row] = fma(change, overlaps[turn], decay * by_query[row]);
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (simd_id < count) {
    float square = 0.0f;
    for (uint i = lane; i < D; i += LANES) {
      square += reads[simd_id * D + i] * reads[simd_id * D + i];
    }
    const float inverse = metal::precise::rsqrt(simd_sum(square) / float(D) + eps);
    for (uint i = lane; i < D; i += LANES) {
      const float z = float(x[token * x_width + u_width + head * D + i]);
      const float normed = reads[simd_id * D + i] * inverse * float(weight[i]);
      y[(token * uint(VALUE_HEADS) + head) * D + i] = static_cast<T>(normed * z / (1.0f + metal::precise::exp(-z)));
    }
  }
}

UNROLL for (uint i = 0; i < ROWS * HELD; i++) {
  after[(head * D + first_row + i / HELD) * D + KEY(i % HELD)] = held[i / HELD][i % HELD];
}
