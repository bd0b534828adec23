// Every op's schema. The Python module of each op documents the arguments.
#include <torch/csrc/stable/library.h>

#define LORA_ARGUMENTS \
  "Tensor factors, Tensor table, int site, Tensor ids, Tensor order, Tensor starts, int rank_hint"
#define SLOT_ARGUMENTS                                                                           \
  "Tensor groups, Tensor? order, Tensor? starts, Tensor? ranks, Tensor? scales, int num_slots, " \
  "int experts"
#define WEIGHT                                                                                 \
  "Tensor values, Tensor? scales, Tensor? weight_offsets, Tensor? units, Tensor? code_table, " \
  "Tensor? column_order, "                                                                     \
  "int form, int rows, int inputs, int group, bool int8_activations"
#define EXPERT_ARGUMENTS WEIGHT ", Tensor? bias, Tensor topk_ids, Tensor order, Tensor offsets"
#define OPTIONAL_LORA_ARGUMENTS                                                       \
  "Tensor? factors, Tensor? table, int? site, Tensor? row_slots, Tensor? row_order, " \
  "Tensor? row_starts, int? rank_hint"
#define ROUTE                                                                           \
  "(Tensor logits, Tensor? bias, int k, int scoring, int groups, int top_groups, bool " \
  "group_by_top2, bool renormalize, float scale) -> (Tensor, Tensor)"
#define ROW_ATTENTION \
  "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float scale"
#define SORT "(Tensor ids, int num_experts) -> (Tensor, Tensor, Tensor)"

STABLE_TORCH_LIBRARY(ctx2lora, m) {
  m.def("cpu_isa() -> str");
  m.def("linear(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]");
  m.def("packed_linear(Tensor x, " WEIGHT ", Tensor? bias) -> Tensor");
  m.def("packed_rows(Tensor ids, " WEIGHT ", ScalarType dtype) -> Tensor");
  m.def("lora_linear(Tensor x, Tensor[] weights, Tensor?[] biases, " LORA_ARGUMENTS
        ") -> Tensor[]");
  m.def("lora_add_(Tensor(a!)[] outs, Tensor x, " LORA_ARGUMENTS ") -> ()");
  m.def(
      "lora_factor_gradients(Tensor grad, Tensor x, Tensor offsets, SymInt size, int "
      "experts, " LORA_ARGUMENTS ") -> Tensor");
  m.def("lora_shrink_(Tensor(a!) shrunk, Tensor x, Tensor[] a, " SLOT_ARGUMENTS ") -> ()");
  m.def("lora_expand_(Tensor(a!) out, Tensor shrunk, Tensor[] b, int offset, " SLOT_ARGUMENTS
        ") -> ()");
  m.def(
      "stacked_lora_(Tensor(a!) out, Tensor x, Tensor[] a, Tensor[] b, int offset, " SLOT_ARGUMENTS
      ") -> ()");
  m.def("route" ROUTE);
  m.def("sort_by_expert" SORT);
  m.def("experts_up(Tensor x, " EXPERT_ARGUMENTS ", bool swiglu, " OPTIONAL_LORA_ARGUMENTS
        ") -> Tensor");
  m.def("experts_down(Tensor hidden, " EXPERT_ARGUMENTS
        ", Tensor topk_weights, " OPTIONAL_LORA_ARGUMENTS ") -> Tensor");
  m.def("experts_weight_gradient(Tensor grad, Tensor x, Tensor topk_ids, int experts) -> Tensor");
  m.def(
      "sum_choices(Tensor projected, Tensor topk_ids, Tensor topk_weights, int experts) -> Tensor");
  m.def("rms_norm(Tensor x, Tensor weight, float offset, float epsilon) -> Tensor");
  m.def(
      "rms_norm_gradient(Tensor grad, Tensor x, Tensor weight, float offset, float epsilon) -> "
      "Tensor");
  m.def("cross_entropy(Tensor logits, Tensor targets) -> Tensor");
  m.def("cross_entropy_gradient(Tensor grad, Tensor logits, Tensor targets) -> Tensor");
  m.def("row_attention(" ROW_ATTENTION ") -> Tensor");
  m.def("row_attention_gradients(Tensor grad, " ROW_ATTENTION ") -> (Tensor, Tensor, Tensor)");
  m.def("swiglu(Tensor gate, Tensor up) -> Tensor");
  m.def(
      "decode_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> "
      "Tensor");
  m.def(
      "paged_attention(Tensor query, Tensor cache, Tensor seq_lens, Tensor block_table, "
      "Tensor? cu_seqlens, float scale, float softcap, int window, Tensor? sinks) -> Tensor");
  m.def(
      "decoder_step_(Tensor(a!) logits, Tensor(b!)[] caches, Tensor[] tensors, Tensor fields, "
      "str words, Tensor token_ids, Tensor positions, Tensor cache_indices, Tensor cu_seqlens, "
      "Tensor seq_lens, Tensor block_tables, Tensor logit_indices, Tensor? sequence_info, "
      "Tensor? factors, Tensor? table, Tensor? slots, bool is_invariant) -> ()");
  m.def("sample(Tensor logits, Tensor settings, Tensor uniform) -> Tensor");
  m.def("checksums(Tensor[] tensors, int[] steps) -> Tensor");

  // On a GPU, the ops above choose between Triton and these, which the CUDA library implements.
  m.def("cuda_problem() -> str");
  m.def("cuda_lora_add_(Tensor(a!)[] outs, Tensor x, " LORA_ARGUMENTS ", bool fused) -> ()");
  m.def("cuda_route" ROUTE);
  m.def("cuda_sort_by_expert" SORT);
}
