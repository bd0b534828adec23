// Chooses the instruction set at run time.
#include "cpu/simd/isa/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace ctx2lora::cpu {
namespace {

// A process has to ask Linux before it uses AMX. The request fails if the processor has none.
[[maybe_unused]] bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<Isa> supported_best_first() {
  std::vector<Isa> supported;
#ifdef __x86_64__
  // Every processor with AVX2 has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bf16") && may_use_amx()) supported.push_back(kAmx);
    // Only on AMD's processors have bf16 dot products been measured to beat fp32 FMAs.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
      supported.push_back(kAvx512Bf16);
    }
    if (__builtin_cpu_supports("avx512bw")) supported.push_back(kAvx512);
    if (__builtin_cpu_supports("avx512vnni")) {
      for (Isa& isa : supported) isa.int8_nk = kVnniInt8Nk;
    }
    supported.push_back(kAvx2);
  }
#endif
  supported.push_back(kPortable);
  return supported;
}

Isa choose_isa() {
  const auto supported = supported_best_first();
  const char* requested = std::getenv("CTX2LORA_CPU_ISA");
  if (requested == nullptr || *requested == '\0') return supported.front();
  std::string names;
  for (const Isa& isa : supported) {
    if (std::string(requested) == isa.name) return isa;
    names += std::string(names.empty() ? "" : ", ") + isa.name;
  }
  throw std::runtime_error("CTX2LORA_CPU_ISA is '" + std::string(requested) +
                           "', but this processor runs only: " + names);
}

}  // namespace

const Isa& active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace ctx2lora::cpu
