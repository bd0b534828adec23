// The loops that every instruction set has, and the functions of its `Isa` table, which choose
// among them by dtype and shape. The including file defines CTX2LORA_LANES.

// clang-format off
#include "cpu/simd/vector.inc"
#include "cpu/simd/vector_math.inc"
#include "cpu/simd/gemm_f32.inc"
#include "cpu/simd/gemm_f32_broadcast.inc"
#include "cpu/simd/dequant.inc"
#include "cpu/simd/quant_tiles.inc"
#include "cpu/simd/gemm_quant.inc"
#include "cpu/simd/gemm_int8.inc"
#include "cpu/simd/elementwise.inc"
#include "cpu/simd/attention_decode.inc"
#include "cpu/simd/attention_prefill.inc"
#include "cpu/simd/recurrent.inc"
// clang-format on

template <class T>
void gemm_nk_as(const Gemm& g) {
  const T* w = static_cast<const T*>(g.weight.data.address);
  if constexpr (broadcasts_weights(kLanes)) {
    if (g.m >= kMinPanelRows && g.full_n >= kBroadcastColumns) return broadcast_nk(g, w);
    if (g.m >= kTileRows) return stream_nk<kTileRows, kTileVectors>(g, w);
  } else {
    if (g.m >= kMinPanelRows) return gemm_by_panels<true, float>(g, w);
  }
  if (g.m <= 2) return stream_nk<2, 4, false>(g, w);
  stream_nk<4, kTileRows * kTileVectors / 4>(g, w);
}

template <class T>
void gemm_kn_as(const Gemm& g) {
  const T* w = static_cast<const T*>(g.weight.data.address);
  if (g.m >= kMinPanelRows) return gemm_by_panels<false, float>(g, w);
  if (g.k <= kStreamedRankStep) return small_k_kn(g, w);
  stream_kn<8>(g, w);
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

void small_k_nk(const Gemm& gemm) {
  CTX2LORA_WITH_TYPE(gemm.weight.data.dtype, small_k_nk_as<T>(gemm))
}

void quant_tiles_nk(const QuantGemm& g) {
  with_form(g.weight.form,
            [&](auto form) CTX2LORA_INLINED { quant_tiles_nk_as<float, form()>(g); });
}

void dequantize_tile(const QuantWeight& w, float* to) {
  with_form(w.form, [&](auto form) CTX2LORA_INLINED {
    const Dequantizer<form()> dequantizer(w);
    for (int row = 0; row < kQuantTileRows; row += kLanes) {
      write_columns<float>(w, dequantizer, row, 0, w.columns, to + row, kQuantTileRows);
    }
  });
}

void widen(Pointer from, float* to, int64_t count) {
  CTX2LORA_WITH_TYPE(from.dtype, widen_as<true>(static_cast<const T*>(from.address), to, count))
}

void narrow(const float* from, Pointer to, int64_t count) {
  CTX2LORA_WITH_TYPE(to.dtype, narrow_as(from, static_cast<T*>(to.address), count))
}

void add_scaled(float* sum, Pointer term, float scale, int64_t count) {
  CTX2LORA_WITH_TYPE(term.dtype,
                     add_scaled_as(sum, static_cast<const T*>(term.address), scale, count))
}

void decode_attention(const AttentionTile& tile) {
  CTX2LORA_WITH_TYPE(tile.cache.data.dtype, decode_attention_as<T>(tile))
}

void prefill_attention(const AttentionTile& tile) {
  CTX2LORA_WITH_TYPE(tile.cache.data.dtype, prefill_attention_as<float, T>(tile))
}

// constexpr, so that no code of this instruction set runs when the library loads.
constexpr Isa make_isa(const char* name) {
  return {name,
          gemm_nk,
          gemm_kn,
          small_k_nk,
          widen,
          narrow,
          softmax,
          argmax,
          sum_at_least,
          sigmoid,
          softcap,
          gated,
          clamped_gate,
          add_scaled,
          rms_norm,
          rms_norm_gradient,
          softmax_gradient,
          rotate,
          scale_to_length,
          convolve,
          load_delta_state,
          store_delta_state,
          delta_rule,
          decode_attention,
          prefill_attention,
          quant_tiles_nk,
          quant_panel_nk<float>,
          dequantize_tile,
          quantize_band,
          int8_nk};
}
