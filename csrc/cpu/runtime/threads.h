// Parallel loops on a thread pool that the caller supplies: PyTorch's, or the tests'.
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

  // Runs tasks [0, tasks). Each thread makes a worker with `make_worker`, and calls it with the
  // next unclaimed task until none is left, which balances uneven tasks. A task's result must not
  // depend on the thread that runs it.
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

  // The same for tasks that need no worker. Each costs about `cost` simple operations, and a thread
  // claims as many at a time as add up to `grain_cost`.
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

// Tasks whose results several threads need, within one parallel region. Each is run by the first
// thread that claims it.
class SharedTasks {
 public:
  explicit SharedTasks(int64_t count) : states_(count) {}

  bool is_done(int64_t index) const {
    return states_[index].load(std::memory_order_acquire) == kDone;
  }

  // Calls `task(index)` unless another thread has.
  template <class Task>
  void run_if_unclaimed(int64_t index, const Task& task) {
    State state = states_[index].load(std::memory_order_relaxed);
    if (state != kUnclaimed || !states_[index].compare_exchange_strong(state, kRunning)) return;
    const Done done{states_[index]};
    task(index);
  }

  // Returns once this task is done. While another thread runs it, this one runs later tasks. It
  // waits only for a task that is already running, so it cannot deadlock in a pool that runs its
  // workers one after the other.
  template <class Task>
  void finish(int64_t index, const Task& task) {
    for (int64_t i = index; i < std::ssize(states_) && !is_done(index); ++i) {
      run_if_unclaimed(i, task);
    }
    spin_until([&] { return is_done(index); });
  }

 private:
  enum State { kUnclaimed, kRunning, kDone };

  struct Done {  // marks a task as done even if it throws
    std::atomic<State>& state;
    ~Done() { state.store(kDone, std::memory_order_release); }
  };

  std::vector<std::atomic<State>> states_;
};

}  // namespace ctx2lora::cpu
