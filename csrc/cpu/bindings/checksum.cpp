// Checksums of samples of tensors. `core/checksum.py` has the reference. Window w is the 64 bytes
// from w * step on, and the sum wraps around in 64 bits:
//
//   checksum = sum over w of (w + 1) * dot(window[w], kMultipliers)
#include <array>
#include <cstring>

#include "cpu/bindings/arguments.h"
#include "cpu/runtime/prefetcher.h"

namespace ctx2lora::cpu {
namespace {

constexpr int64_t kWindow = 64;  // bytes

constexpr auto kMultipliers = [] {
  std::array<int16_t, kWindow> multipliers{};
  for (int64_t i = 0, power = 1; i < kWindow; ++i) multipliers[i] = power = power * 7919 % 32749;
  return multipliers;
}();

// Up to kChecksumWindows windows of one tensor.
struct Task {
  const uint8_t* bytes;
  int64_t size, step, first_window, tensor;
};

int32_t weighted_sum(const uint8_t* window) {
  int32_t sum = 0;
  for (int i = 0; i < kWindow; ++i) sum += int16_t(window[i]) * kMultipliers[i];
  return sum;
}

uint64_t partial_checksum(const Task& task) {
  const int64_t end =
      std::min(task.first_window + kChecksumWindows, ceil_div(task.size, task.step));
  uint64_t total = 0;
  for (int64_t window = task.first_window; window < end; ++window) {
    const uint8_t* from = task.bytes + window * task.step;
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(from) + kChecksumWindowsAhead * task.step;
    prefetch_line(ahead), prefetch_line(ahead + kWindow - 1);
    uint8_t padded[kWindow];
    if (const int64_t left = task.size - window * task.step; left < kWindow) {
      std::memset(padded, 0, kWindow);
      from = static_cast<const uint8_t*>(std::memcpy(padded, from, left));
    }
    total += uint64_t(window + 1) * weighted_sum(from);
  }
  return total;
}

Tensor checksums(Tensors tensors, std::vector<int64_t> steps) {
  STD_TORCH_CHECK(tensors.size() == steps.size(), "each tensor needs a step");
  std::vector<Task> tasks;
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    const Tensor& tensor = tensors[index];
    const int64_t size = tensor.numel() * tensor.element_size(), step = steps[index];
    STD_TORCH_CHECK(
        tensor.is_cpu() && tensor.is_contiguous() && step >= kWindow,
        "a checksum needs a contiguous tensor on the CPU, and a step of a window or more");
    for (int64_t first = 0; first < ceil_div(size, step); first += kChecksumWindows) {
      tasks.push_back({static_cast<const uint8_t*>(tensor.data_ptr()), size, step, first, index});
    }
  }
  std::vector<uint64_t> parts(tasks.size());
  torch_threads().for_each(tasks.size(), kChecksumWindows,
                           [&](int64_t task) { parts[task] = partial_checksum(tasks[task]); });
  const Tensor out = empty({std::ssize(tensors)}, ScalarType::Long);
  auto* totals = static_cast<uint64_t*>(out.data_ptr());
  std::fill_n(totals, tensors.size(), 0);
  for (size_t task = 0; task < tasks.size(); ++task) totals[tasks[task].tensor] += parts[task];
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) { m.impl("checksums", TORCH_BOX(&checksums)); }

}  // namespace ctx2lora::cpu
