// Keeps a pool's threads spinning through many short parallel regions, such as the ops of a step.
//
// OpenMP puts its threads to sleep between regions as soon as a second thread of the process has
// used it, as happens in a server. Waking them hundreds of times can take as long as a step's
// arithmetic. So the whole step is one region of the pool: the calling thread leads, and publishes
// each round of work for the other threads, the helpers, to join.
#pragma once

#include <exception>
#include <mutex>

#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

class Team {
 public:
  // Calls `body` in this thread, with `Threads` that run on the team. The pool must use the calling
  // thread as one of its workers, as PyTorch's does.
  static void run(const Threads& pool, const std::function<void(const Threads&)>& body) {
    if (pool.count == 1) return body(pool);
    Team team;
    const auto leader = std::this_thread::get_id();
    const Threads threads{pool.count, [&](int64_t, const Work& work) { team.lead(work); }};
    pool.run(pool.count, [&] {
      if (std::this_thread::get_id() != leader) return team.help();
      if (!team.is_over_) team.guarded([&] { body(threads); });
      team.is_over_ = true;
    });
    if (team.error_) std::rethrow_exception(team.error_);
  }

 private:
  using Work = std::function<void()>;

  // Runs one round. The leader waits only for the helpers that have joined it, so a helper that
  // wakes late delays nobody.
  void lead(const Work& work) {
    work_ = &work, ++round_;
    guarded(work);
    work_ = nullptr;
    spin_until([&] { return helping_ == 0; });
    if (error_) std::rethrow_exception(error_);
  }

  void help() {
    for (int64_t seen = 0; !is_over_;) {
      seen = round_, ++helping_;
      if (const Work* work = work_) guarded(*work);
      --helping_;
      spin_until([&] { return round_ != seen || is_over_; });
    }
  }

  void guarded(const Work& work) {
    try {
      work();
    } catch (...) {
      const std::lock_guard lock(failing_);
      error_ = std::current_exception();
    }
  }

  std::atomic<const Work*> work_{nullptr};
  std::atomic<int64_t> round_{0}, helping_{0};
  std::atomic<bool> is_over_{false};
  std::mutex failing_;
  std::exception_ptr error_;
};

}  // namespace ctx2lora::cpu
