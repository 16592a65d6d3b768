// A device's streams, and what makes the host wait for them.
#pragma once
#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

using Clock = std::chrono::steady_clock;

// Operators on such a thread are the device's own, or the double's.
inline thread_local bool is_inside_double = false;

struct InsideDouble {
  bool outer = std::exchange(is_inside_double, true);
  ~InsideDouble() { is_inside_double = outer; }
};

struct WithoutGil {
  std::optional<pybind11::gil_scoped_release> release;
  WithoutGil() {
    if (PyGILState_Check()) release.emplace();
  }
};

// Runs its tasks in order, behind the host. It is never destroyed, since a task may never end.
class Stream {
 public:
  explicit Stream(size_t depth) : depth_(depth) {
    std::thread([this] { run(); }).detach();
  }

  // Blocks while the queue is full. Returns the task's number.
  uint64_t launch(std::function<void()> task) {
    WithoutGil without_gil;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return num_launched_ - num_done_ < depth_; });
    tasks_.push_back(std::move(task));
    changed_.notify_all();
    return ++num_launched_;
  }

  uint64_t last() const { return num_launched_; }
  bool has_done(uint64_t number) const { return num_done_ >= number; }
  bool is_idle() const { return has_done(last()); }

  void wait_for(uint64_t number) {
    if (has_done(number)) return;
    WithoutGil without_gil;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return has_done(number); });
  }

  void synchronize() { wait_for(last()); }

 private:
  void run() {
    is_inside_double = true;
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
      ++num_done_;
      changed_.notify_all();
    }
  }

  const size_t depth_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<uint64_t> num_launched_ = 0, num_done_ = 0;
};
