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

  // For tasks that keep no state. Each costs about `cost` simple operations, and they are handed
  // out in lots that are worth waking a thread for.
  template <class Task>
  void for_each(int64_t tasks, int64_t cost, const Task& task) const {
    const int64_t lot = std::max<int64_t>(1, 8192 / std::max<int64_t>(cost, 1));
    share((tasks + lot - 1) / lot, [&] {
      return [&](int64_t index) {
        for (int64_t i = index * lot; i < std::min(tasks, (index + 1) * lot); ++i) task(i);
      };
    });
  }
};

}  // namespace ctx2lora::cpu
