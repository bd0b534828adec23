// Work sharing on top of a thread pool that someone else owns.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace ctx2lora::cpu {

struct Threads {
  int64_t count;
  // Calls `work` on `workers` threads at once and waits for them.
  void (*run)(int64_t workers, const std::function<void()>& work);

  // Each thread gets a worker from `make_worker`, and feeds it the next free task until none is
  // left. That balances uneven tasks, and a result never depends on which thread computed it.
  template <class MakeWorker>
  void share(int64_t tasks, const MakeWorker& make_worker) const {
    std::atomic<int64_t> next{0};
    const auto work = [&] {
      auto worker = make_worker();
      for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
        worker(task);
      }
    };
    if (tasks > 1 && count > 1) return run(std::min(tasks, count), std::cref(work));
    work();
  }
};

}  // namespace ctx2lora::cpu
