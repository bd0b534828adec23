// Everything that is compiled once for each instruction set.

// clang-format off
#include "vector.inc"
#include "gemm.inc"
#include "rowwise.inc"
// clang-format on

template <class T>
void widen_as(const T* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  for (; i < round_up(count, kMaxLanes); i += kLanes) {
    store(to + i, i < count ? load_first(from + i, count - i) : Vec{});
  }
}

template <class T>
void narrow_as(const float* from, T* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) store_first(to + i, load_first(from + i, count - i), count - i);
}

#define CTX2LORA_WITH_TYPE(dtype, ...)   \
  if (dtype == Dtype::kBFloat16) {       \
    using T = BFloat16;                  \
    __VA_ARGS__;                         \
  } else if (dtype == Dtype::kFloat16) { \
    using T = Float16;                   \
    __VA_ARGS__;                         \
  } else {                               \
    using T = float;                     \
    __VA_ARGS__;                         \
  }

void gemm_nk(const Gemm& gemm) { CTX2LORA_WITH_TYPE(gemm.weight.data.dtype, gemm_nk_as<T>(gemm)) }

void gemm_kn(const Gemm& gemm) { CTX2LORA_WITH_TYPE(gemm.weight.data.dtype, gemm_kn_as<T>(gemm)) }

void widen(Pointer from, float* to, int64_t count) {
  CTX2LORA_WITH_TYPE(from.dtype, widen_as(static_cast<const T*>(from.address), to, count))
}

void narrow(const float* from, Pointer to, int64_t count) {
  CTX2LORA_WITH_TYPE(to.dtype, narrow_as(from, static_cast<T*>(to.address), count))
}

// constexpr, so that no code of this instruction set runs when the library loads.
constexpr Isa make_isa(const char* name) {
  return {name, gemm_nk, gemm_kn, widen, narrow, softmax, sigmoid, swiglu, rms_norm};
}
