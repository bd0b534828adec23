// Functions of one row of floats.

// Within two ulps. Results below the smallest normal float are zero.
CTX2LORA_INLINE Vec exp(Vec x) {
  constexpr float kLowest = -87.3f, kHighest = 88.37f;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, with ln 2 in two parts
  Vec series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  const Vec value = series * (Vec)(((Bits)shifted + 127) << 23);
  return x < kLowest ? Vec{} : x > kHighest ? splat(INFINITY) : value;
}

CTX2LORA_INLINE float sum(Vec v) { return sum_each(v, v, v, v)[0]; }

void softmax(float* row, int64_t count) {
  for (int64_t i = count; i < round_up(count, kLanes); ++i) row[i] = -INFINITY;
  Vec largest = splat(-INFINITY), total = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = load(row + i);
    largest = value > largest ? value : largest;
  }
  float peak = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) peak = largest[lane] > peak ? largest[lane] : peak;
  const float shift = peak == -INFINITY ? 0 : peak;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec power = exp(load(row + i) - shift);
    store(row + i, power);
    total += power;
  }
  const float divisor = sum(total) == 0 ? 1 : sum(total);
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, load(row + i) / divisor);
}

void sigmoid(float* row, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, 1 / (1 + exp(-load(row + i))));
}

void swiglu(float* gate, const float* up, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(gate + i, load(gate + i) / (1 + exp(-load(gate + i))) * load(up + i));
  }
}

// The row is padded with zeros.
void rms_norm(float* row, const float* weight, int64_t count, float epsilon) {
  Vec squares = {};
  for (int64_t i = 0; i < count; i += kLanes) squares += load(row + i) * load(row + i);
  const float scale = 1 / __builtin_sqrtf(sum(squares) / count + epsilon);
  for (int64_t i = 0; i < count; i += kLanes)
    store(row + i, load(row + i) * scale * load(weight + i));
}
