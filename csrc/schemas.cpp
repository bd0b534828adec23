// Every op's schema. The Python module of each op documents the arguments.
#include <torch/csrc/stable/library.h>

#define LORA_ARGUMENTS \
  "Tensor factors, Tensor table, int site, Tensor ids, Tensor order, Tensor starts, int rank_hint"

STABLE_TORCH_LIBRARY(ctx2lora, m) {
  m.def("cpu_isa() -> str");
  m.def("linear(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]");
  m.def("lora_linear(Tensor x, Tensor[] weights, Tensor?[] biases, " LORA_ARGUMENTS
        ") -> Tensor[]");
  m.def("lora_add_(Tensor(a!)[] outs, Tensor x, " LORA_ARGUMENTS ") -> ()");
  m.def("rms_norm(Tensor x, Tensor weight, float offset, float epsilon) -> Tensor");
  m.def(
      "decode_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> "
      "Tensor");
}
