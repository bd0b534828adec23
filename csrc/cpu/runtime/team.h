// Keeps a pool's threads awake for many short rounds of work.
//
// OpenMP lets its threads sleep between rounds as soon as a second thread of the process has used
// it, as in a server. Waking them hundreds of times can then take as long as a step's arithmetic.
#pragma once

#include <exception>
#include <mutex>

#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

class Team {
 public:
  // Calls `body` in this thread, which the pool must count among its workers, as PyTorch's do.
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

  // It waits only for helpers that have joined the round, so a late one holds nobody up.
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
