// A thread pool for jobs that last tens of microseconds, less than it takes to wake a thread.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.h"

namespace eaglejax {

using Task = std::function<void(int64_t index)>;

// Lets threads wait for a condition on atomics: first by polling, then asleep.
class Signal {
 public:
  template <typename Condition, typename Pause>
  void wait(Condition holds, std::chrono::microseconds patience, Pause pause) {
    auto deadline = std::chrono::steady_clock::now() + patience;
    while (!holds()) {
      if (std::chrono::steady_clock::now() > deadline) return sleep_until(holds);
      pause();
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }  // a sleeper may be between its last check and its wait
    wakeup_.notify_all();
  }

 private:
  template <typename Condition>
  void sleep_until(Condition holds) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wakeup_.wait(lock, holds);
    --sleepers_;
  }

  std::mutex mutex_;
  std::condition_variable wakeup_;
  std::atomic<int> sleepers_{0};
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : shares_(threads) {}

  // Runs task(0) to task(count - 1). Each thread starts on its own run of neighbouring tasks, so
  // that it reads memory in order, and then takes what the others have not reached. The caller
  // takes part, and so never waits for a worker that is asleep or has lost its core.
  void run(int64_t count, const Task& task) {
    std::unique_lock turn(caller_, std::try_to_lock);
    if (!turn || count == 1) {
      for (int64_t index = 0; index < count; ++index) task(index);
      return;
    }
    std::call_once(started_, [this] { start_workers(); });
    task_ = &task;
    unfinished_ = count;
    for (size_t i = 0, threads = shares_.size(); i < threads; ++i) {
      shares_[i].range = {uint32_t(count * i / threads), uint32_t(count * (i + 1) / threads)};
    }
    ++jobs_;
    job_posted_.notify();
    work(0);
    job_done_.wait([this] { return unfinished_ == 0; }, kCallerPatience, [] {});
  }

 private:
  // Workers poll for long enough to bridge the gap between two kernels of one model.
  static constexpr std::chrono::microseconds kWorkerPatience{1000}, kCallerPatience{100};

  struct alignas(8) Range {
    uint32_t next, end;
  };
  struct alignas(kCacheLine) Share {
    std::atomic<Range> range{Range{0, 0}};
  };

  void start_workers() {
    try {
      for (size_t i = 1; i < shares_.size(); ++i) std::thread([this, i] { serve(i); }).detach();
    } catch (const std::system_error&) {
      // The system is out of threads. Those that did start take the others' shares.
    }
  }

  [[noreturn]] void serve(size_t self) {
    for (uint64_t seen = 0;;) {
      // Yielding hands the core to any thread that has real work, XLA's own included.
      job_posted_.wait([&] { return jobs_ != seen; }, kWorkerPatience, std::this_thread::yield);
      seen = jobs_;
      work(self);
    }
  }

  // `task_` is read only with a task in hand, and the job cannot end before that task does.
  void work(size_t self) {
    int64_t finished = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      std::atomic<Range>& range = shares_[(self + i) % shares_.size()].range;
      for (Range left = range; left.next < left.end; left = range) {
        // Half of what is left at a time, since each claim stalls the core.
        uint32_t taken = ceil_div(left.end - left.next, 2);
        if (!range.compare_exchange_weak(left, {left.next + taken, left.end})) continue;
        for (uint32_t index = 0; index < taken; ++index) (*task_)(left.next + index);
        finished += taken;
      }
    }
    if (finished > 0 && (unfinished_ -= finished) == 0) job_done_.notify();
  }

  std::vector<Share> shares_;
  std::mutex caller_;
  std::once_flag started_;
  const Task* task_ = nullptr;
  std::atomic<int64_t> unfinished_{0};
  std::atomic<uint64_t> jobs_{0};
  Signal job_posted_, job_done_;
};

// Never destroyed: its workers may still be polling while the process exits.
inline ThreadPool* thread_pool = nullptr;

inline void create_thread_pool(int threads) {
  static int size;
  size = threads;
  auto create = [] { thread_pool = new ThreadPool(size); };
  create();
  pthread_atfork(nullptr, nullptr, create);  // a child inherits the locks, but not the workers
}

}  // namespace eaglejax
