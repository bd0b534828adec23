// Runs CUDA kernels on a CPU. Each thread is a coroutine that runs until its next barrier, so a
// thread gets as far ahead of the others as the kernel allows, and a missing barrier shows.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  dim3(int64_t x = 1, int64_t y = 1, int64_t z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
using cudaStream_t = void*;
inline dim3 threadIdx, blockIdx, gridDim;

using __half = _Float16;
struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    const auto wide = __builtin_bit_cast(uint32_t, value);
    bits = value == value ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : 0x7fc0;
  }
  explicit operator float() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
  uint16_t bits;
};

namespace emulation {

enum class State { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

struct Context {
  void* registers[5];  // for __builtin_setjmp, which unlike swapcontext makes no system call
  const void* stack = nullptr;
  size_t stack_size = 0;
};

struct Thread {
  Context context;
  std::vector<char> stack = std::vector<char>(64 * 1024);
  State state = State::kDone;
  uint32_t offered = 0;
};

inline bool backwards = false;  // the order in which threads and blocks take their turns
inline int launches = 0;
inline Thread threads[256];
inline Context scheduler;
inline std::function<void()> kernel;

[[noreturn]] inline void fail(const char* message) {
  std::fprintf(stderr, "emulation: %s\n", message);
  std::exit(1);
}

[[noreturn]] __attribute__((noinline, no_sanitize("address"))) inline void jump(Context& to) {
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noinline, no_sanitize("address"))) inline void switch_to(Context& from,
                                                                        Context& to) {
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_size);
  if (__builtin_setjmp(from.registers) == 0) jump(to);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

inline void wait(State state) {
  threads[threadIdx.x].state = state;
  switch_to(threads[threadIdx.x].context, scheduler);
}

__attribute__((no_sanitize("address"))) inline void thread_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_size);
  for (;; kernel()) wait(State::kDone);
}

__attribute__((noinline, no_sanitize("address"))) inline void start(Thread& thread) {
  thread.context.stack = thread.stack.data(), thread.context.stack_size = thread.stack.size();
  ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
  makecontext(&entry, thread_main, 0);
  __sanitizer_start_switch_fiber(nullptr, thread.context.stack, thread.context.stack_size);
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&entry);
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

inline int64_t in_turn(int64_t index, int64_t count) {
  return backwards ? count - 1 - index : index;
}

// Until every lane is done or at a block barrier.
inline void run_warp(int first) {
  for (int waiting = 32; waiting > 0;) {
    waiting = 0;
    for (int lane = 0; lane < 32; ++lane) {
      Thread& thread = threads[threadIdx.x = first + in_turn(lane, 32)];
      if (thread.state != State::kDone) switch_to(scheduler, thread.context);
      waiting += thread.state == State::kAtWarpBarrier;
    }
    if (waiting % 32 != 0) fail("only some lanes of a warp reached a warp barrier");
  }
}

inline void run_block(int count) {
  for (int i = 0; i < count; ++i) {
    if (threads[i].context.stack == nullptr) start(threads[threadIdx.x = i]);
    threads[i].state = State::kReady;
  }
  for (int waiting = count; waiting > 0;) {
    for (int warp = 0; warp < count / 32; ++warp) run_warp(32 * in_turn(warp, count / 32));
    waiting = 0;
    for (int i = 0; i < count; ++i) waiting += threads[i].state == State::kAtBlockBarrier;
    if (waiting % count != 0) fail("only some threads of a block reached a block barrier");
  }
}

// Shows `read` the values that all lanes offered. A shuffle orders no memory on a GPU, but here it
// does, so a missing __syncwarp beside one is left for compute-sanitizer to find.
template <class T, class Read>
auto exchange(T value, const Read& read) {
  threads[threadIdx.x].offered = __builtin_bit_cast(uint32_t, value);
  wait(State::kAtWarpBarrier);
  const auto result = read(threads + threadIdx.x / 32 * 32, threadIdx.x % 32);
  wait(State::kAtWarpBarrier);
  return result;
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::State::kAtBlockBarrier); }
inline void __syncwarp() { emulation::wait(emulation::State::kAtWarpBarrier); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int gap) {
  return emulation::exchange(value, [&](const emulation::Thread* warp, int lane) {
    return __builtin_bit_cast(T, warp[lane ^ gap].offered);
  });
}

inline unsigned __match_any_sync(unsigned, int value) {
  return emulation::exchange(value, [](const emulation::Thread* warp, int lane) {
    unsigned peers = 0;
    for (int other = 0; other < 32; ++other)
      peers |= unsigned{warp[other].offered == warp[lane].offered} << other;
    return peers;
  });
}

namespace ctx2lora::cuda {

template <class Params>
void launch(void (*kernel)(Params), dim3 grid, int threads, cudaStream_t, Params params) {
  using emulation::in_turn;
  const int64_t blocks = int64_t{grid.x} * grid.y * grid.z;
  if (blocks == 0 || grid.y > 65535 || grid.z > 65535 || threads % 32 != 0 || threads > 256) {
    emulation::fail("invalid launch");
  }
  ++emulation::launches;
  emulation::kernel = [&] { kernel(params); };
  gridDim = grid;
  for (int64_t turn = 0; turn < blocks; ++turn) {
    const int64_t block = in_turn(turn, blocks);
    blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
    emulation::run_block(threads);
  }
}

}  // namespace ctx2lora::cuda
