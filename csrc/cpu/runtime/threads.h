// Work sharing on top of a thread pool that someone else owns.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "cpu/runtime/tuning.h"

namespace ctx2lora::cpu {

template <class Condition>
void spin_until(const Condition& is_met) {
  for (int64_t spins = 0; !is_met(); ++spins) {
    if (spins > kSpins) std::this_thread::yield();
  }
}

struct Threads {
  int64_t count;
  // Calls `work` on `workers` threads at once and waits for them.
  std::function<void(int64_t workers, const std::function<void()>& work)> run;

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
  void for_each(int64_t tasks, int64_t cost, const Task& task,
                int64_t grain_cost = kGrainCost) const {
    const int64_t grain = std::max<int64_t>(1, grain_cost / std::max<int64_t>(cost, 1));
    share((tasks + grain - 1) / grain, [&] {
      return [&](int64_t index) {
        for (int64_t i = index * grain; i < std::min(tasks, (index + 1) * grain); ++i) task(i);
      };
    });
  }
};

// Tasks that all threads depend on, and that whoever gets there first does.
class SharedTasks {
 public:
  explicit SharedTasks(int64_t count) : is_taken_(count), left_(count) {}

  // Does those that are still free, from `first` on and around, and waits for the others. It waits
  // only for a task that is running, so a pool that runs its workers in turn cannot block it.
  template <class Task>
  void finish(int64_t first, const Task& task) {
    const int64_t count = is_taken_.size();
    for (int64_t i = 0; i < count && left_.load(std::memory_order_relaxed) > 0; ++i) {
      const int64_t index = (first + i) % count;
      if (is_taken_[index].exchange(true, std::memory_order_relaxed)) continue;
      const Done done{left_};
      task(index);
    }
    spin_until([&] { return left_.load(std::memory_order_acquire) == 0; });
  }

 private:
  struct Done {  // even if the task throws
    std::atomic<int64_t>& left;
    ~Done() { left.fetch_sub(1, std::memory_order_release); }
  };

  std::vector<std::atomic<bool>> is_taken_;
  std::atomic<int64_t> left_;
};

}  // namespace ctx2lora::cpu
