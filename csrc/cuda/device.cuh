// What the CUDA kernels share: the launch, warp reductions and vectorised loads. The tests emulate
// CUDA's names on a CPU, so the kernels also compile without nvcc.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>
#include <string>

namespace ctx2lora::cuda {

template <class Params>
void launch(void (*kernel)(Params), dim3 grid, int threads, cudaStream_t stream, Params params) {
  void* arguments[] = {&params};
  const cudaError_t error =
      cudaLaunchKernel(reinterpret_cast<void*>(kernel), grid, dim3(threads), arguments, 0, stream);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("a CUDA launch failed: ") + cudaGetErrorString(error));
  }
}

}  // namespace ctx2lora::cuda
#endif

namespace ctx2lora::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__host__ __device__ constexpr int64_t ceil_div(int64_t value, int64_t step) {
  return (value + step - 1) / step;
}

// Every lane gets the same bits, because addition commutes.
__device__ inline float warp_sum(float value) {
  for (int gap = kWarp / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(kAllLanes, value, gap);
  return value;
}

__device__ inline float warp_max(float value) {
  for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, gap));
  }
  return value;
}

// kCount adjacent elements that one instruction loads or stores.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Packet {
  T values[kCount];

  __device__ static Packet load(const T* from) {
    if constexpr (sizeof(Packet) == sizeof(uint4)) {
      // Copied as a struct, half-precision members would be loaded one by one.
      const uint4 bits = *reinterpret_cast<const uint4*>(from);
      Packet packet;
      memcpy(static_cast<void*>(&packet), &bits, sizeof(bits));
      return packet;
    } else {
      return *reinterpret_cast<const Packet*>(from);
    }
  }

  __device__ void store(T* to) const {
    if constexpr (sizeof(Packet) == sizeof(uint4)) {
      uint4 bits;
      memcpy(&bits, this, sizeof(bits));
      *reinterpret_cast<uint4*>(to) = bits;
    } else {
      *reinterpret_cast<Packet*>(to) = *this;
    }
  }

  __device__ float operator[](int i) const { return static_cast<float>(values[i]); }
};

}  // namespace ctx2lora::cuda
