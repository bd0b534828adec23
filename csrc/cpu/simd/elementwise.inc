// Conversions, norms, activations and reductions on one row of floats. `isa.h` defines each.

template <class T>
void narrow_as(const float* from, T* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) store_first(to + i, load_first(from + i, count - i), count - i);
}

template <class T>
void add_scaled_as(float* sum, const T* term, float scale, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(sum + i, load(sum + i) + scale * load(term + i));
  if (i < count) store(sum + i, load(sum + i) + scale * load_first(term + i, count - i));
}

// Fills the row's padding with -inf.
CTX2LORA_INLINE float largest_in(float* row, int64_t count) {
  for (int64_t i = count; i < round_up(count, kLanes); ++i) row[i] = -INFINITY;
  Vec largest = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += kLanes) largest = max(load(row + i), largest);
  float peak = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) peak = largest[lane] > peak ? largest[lane] : peak;
  return peak;
}

float softmax(float* row, int64_t count) {
  const float peak = largest_in(row, count), shift = peak == -INFINITY ? 0 : peak;
  Vec total = {};
  // Added one by one, the many small terms of a vocabulary would be lost beside a large one.
  constexpr int64_t kBlock = 64 * kLanes;
  for (int64_t first = 0; first < count; first += kBlock) {
    Vec part = {};
    for (int64_t i = first; i < std::min(first + kBlock, count); i += kLanes) {
      const Vec power = exp_of_negative(load(row + i) - shift);
      store(row + i, power);
      part += power;
    }
    total += part;
  }
  const float divisor = sum(total) == 0 ? 1 : sum(total);
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, load(row + i) / divisor);
  return peak + __builtin_logf(divisor);
}

int64_t argmax(float* row, int64_t count) {
  const float peak = largest_in(row, count);
  Vec nans = {};
  Bits first = Bits{} + UINT32_MAX;
  for (int64_t i = round_up(count, kLanes) - kLanes; i >= 0; i -= kLanes) {
    const Vec value = load(row + i);
    nans = value == value ? nans : value, first = value == peak ? Bits{} + uint32_t(i) : first;
  }
  int64_t best = count;
  for (int lane = 0; lane < kLanes; ++lane) best = std::min(best, int64_t(first[lane]) + lane);
  return sum(nans) == 0 ? best : -1;
}

float sum_at_least(const float* row, int64_t count, float least) {
  Vec total = {};
  for (int64_t i = 0; i < count; i += kLanes)
    total += load(row + i) >= least ? load(row + i) : Vec{};
  return sum(total);
}

void sigmoid(float* row, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, 1 / (1 + exp(-load(row + i))));
}

void softcap(float* row, int64_t count, float cap) {
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, softcapped(load(row + i), cap));
}

void gated(Activation activation, float* gate, const float* up, int64_t count) {
  if (activation == Activation::kNone || activation == Activation::kSigmoid) {
    if (activation == Activation::kSigmoid) sigmoid(gate, count);
    for (int64_t i = 0; i < count; i += kLanes) store(gate + i, load(gate + i) * load(up + i));
    return;
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    // SiLU and the tanh form of GELU are both x times a sigmoid.
    const Vec x = load(gate + i);
    const Vec inner =
        activation == Activation::kSilu ? x : x * (1.59576912f + 0.0713548163f * x * x);
    store(gate + i, x / (1 + exp(-inner)) * load(up + i));
  }
}

void clamped_gate(ClampedGate rule, float* gate, const float* up, int64_t count) {
  const Vec limit = splat(rule.limit);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec x = load(gate + i), y = load(up + i);  // the comparisons leave a NaN as it is
    x = x > limit ? limit : x, y = y > limit ? limit : y < -limit ? -limit : y;
    store(gate + i, x / (1 + exp(-rule.slope * x)) * (y + 1));
  }
}

CTX2LORA_INLINE float dot_of_rows(const float* a, const float* b, int64_t count) {
  Vec products = {};
  for (int64_t i = 0; i < count; i += kLanes) products += load(a + i) * load(b + i);
  return sum(products);
}

// The row is padded with zeros.
void rms_norm(float* row, const float* weight, int64_t count, float epsilon) {
  const float scale = 1 / __builtin_sqrtf(dot_of_rows(row, row, count) / count + epsilon);
  for (int64_t i = 0; i < count; i += kLanes)
    store(row + i, load(row + i) * scale * load(weight + i));
}

void rms_norm_gradient(float* grad, const float* x, const float* weight, int64_t count,
                       float epsilon) {
  const float scale = 1 / __builtin_sqrtf(dot_of_rows(x, x, count) / count + epsilon);
  for (int64_t i = 0; i < count; i += kLanes) store(grad + i, load(grad + i) * load(weight + i));
  const float along = dot_of_rows(grad, x, count) / count * scale * scale;
  for (int64_t i = 0; i < count; i += kLanes)
    store(grad + i, scale * (load(grad + i) - along * load(x + i)));
}

void softmax_gradient(float* grad, const float* softmax, int64_t count) {
  const float mean = dot_of_rows(grad, softmax, count);
  for (int64_t i = 0; i < count; i += kLanes)
    store(grad + i, load(softmax + i) * (load(grad + i) - mean));
}

void rotate(float* __restrict row, const float* __restrict cos_sin, int64_t half) {
  for (int64_t i = 0, j = half; i < half; ++i, ++j) {
    const float first = row[i], second = row[j];
    row[i] = first * cos_sin[i] - second * cos_sin[j];
    row[j] = second * cos_sin[i] + first * cos_sin[j];
  }
}
