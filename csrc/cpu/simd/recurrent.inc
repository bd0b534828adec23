// The inner loops of ops/recurrent.h. `isa.h` defines each.

void convolve(const ConvWindow& w, float* out) {
  for (int64_t n = 0; n < w.width; n += kLanes) {
    Vec sum = load(w.bias + n);
    for (int64_t tap = 0; tap < w.taps; ++tap) {
      sum += load(w.inputs[tap] + n) * load(w.weights + tap * w.stride + n);
    }
    store(out + n, w.with_silu ? sum / (1 + exp(-sum)) : sum);
  }
}

void scale_to_length(float* row, int64_t count, float length) {
  Vec squares = {};
  for (int64_t i = 0; i < count; i += kLanes) squares += load(row + i) * load(row + i);
  const float scale = length / __builtin_sqrtf(sum(squares) + 1e-6f);
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, load(row + i) * scale);
}

// ---- The gated delta rule
//
// The columns of a head's state do not affect each other. So the working copy is cut into strips of
// columns, each of which is contiguous and stays in the L1 cache for many tokens:
//
//   | strip 0: row 0, row 1, ... | strip 1: row 0, row 1, ... | ...
//
// A strip is kDeltaVectors vectors wide. Columns that do not fill one make strips of one vector.

constexpr int kDeltaVectors = delta_vectors(kLanes), kStripWidth = kDeltaVectors * kLanes;

// Calls `visit(strip, first column, its vectors as a compile-time constant)` for each strip.
template <class Visit>
CTX2LORA_INLINE void for_each_strip(const DeltaState& s, const Visit& visit) {
  int64_t n = 0;
  for (; n + kStripWidth <= s.columns; n += kStripWidth) {
    visit(s.working + n * s.rows, n, std::integral_constant<int, kDeltaVectors>{});
  }
  for (; n < s.columns; n += kLanes) {
    visit(s.working + n * s.rows, n, std::integral_constant<int, 1>{});
  }
}

// These two go row by row, so that memory sees one stream.
void load_delta_state(const DeltaState& s, const float* from) {
  if (!from) return void(std::fill_n(s.working, s.rows * round_up(s.columns, kLanes), 0.0f));
  for (int64_t row = 0; row < s.rows; ++row, from += s.columns) {
    for_each_strip(s, [&](float* strip, int64_t n, auto vectors) CTX2LORA_INLINED {
      CTX2LORA_UNROLL for (int j = 0; j < vectors(); ++j) {
        const int64_t column = n + j * kLanes;
        prefetch(from + column, kRowBytesAhead);
        store(strip + (row * vectors() + j) * kLanes,
              load_up_to(from + column, s.columns - column));
      }
    });
  }
}

void store_delta_state(const DeltaState& s, float* to) {
  for (int64_t row = 0; row < s.rows; ++row, to += s.columns) {
    for_each_strip(s, [&](float* strip, int64_t n, auto vectors) CTX2LORA_INLINED {
      CTX2LORA_UNROLL for (int j = 0; j < vectors(); ++j) {
        const Vec value = load(strip + (row * vectors() + j) * kLanes);
        const int64_t column = n + j * kLanes;
        if (column + kLanes <= s.columns) {
          store(to + column, value);
        } else {
          store_first(to + column, value, s.columns - column);
        }
      }
    });
  }
}

// A token takes one pass over the strip, which updates it, reads it with the query, and already
// reads it with the next token's key. The first key has a pass of its own, with the same sums.
template <int kVectors>
void delta_rule_on_strip(float* strip, int64_t rows, int64_t column, const DeltaTokens& t) {
  Vec recalled[kVectors] = {};
  for (int64_t row = 0; row < rows; ++row) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      recalled[j] += t.keys[row] * load(strip + (row * kVectors + j) * kLanes);
    }
  }
  for (int64_t token = 0; token < t.count; ++token) {
    const float *query = t.queries + token * t.key_stride, *key = t.keys + token * t.key_stride;
    const float* next_key = token + 1 < t.count ? key + t.key_stride : key;
    float* values = t.values + token * t.value_stride + column;
    const Vec decay = splat(t.decays[token]);
    Vec correction[kVectors], out[kVectors] = {};
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      correction[j] = (load(values + j * kLanes) - decay * recalled[j]) * t.betas[token];
      recalled[j] = Vec{};
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Vec k = broadcast(key + row), q = broadcast(query + row);
      const Vec next = broadcast(next_key + row);
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
        float* at = strip + (row * kVectors + j) * kLanes;
        Vec state = decay * load(at) + k * correction[j];
        keep_in_register(state);
        store(at, state);
        out[j] += q * state, recalled[j] += next * state;
      }
    }
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) store(values + j * kLanes, out[j]);
  }
}

void delta_rule(const DeltaState& s, const DeltaTokens& tokens) {
  for_each_strip(s, [&](float* strip, int64_t n, auto vectors) CTX2LORA_INLINED {
    delta_rule_on_strip<vectors()>(strip, s.rows, n, tokens);
  });
}
