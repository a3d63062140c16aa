#include "compiled/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <thread>
#include <utility>

#include "cpu/support/spin.h"

namespace tarry::compiled {
namespace {

// A child process has only the thread that forked, so workers from before a fork are gone.
std::atomic<int> forks = 0;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

thread_local bool is_in_parallel_call = false;

template <class T>
void wait_while(const std::atomic<T>& value, T old) {
  if (!cpu::spin_until([&] { return value != old; }, cpu::kYieldTime)) value.wait(old);
}

}  // namespace

class ThreadPool::Workers {
 public:
  // The constructor starts none, so that the destructor ends those that did start if one cannot.
  void start(int count) {
    errors_.resize(count);
    for (int i = 1; i < count; ++i) threads_.emplace_back([this, i] { serve(i); });
  }
  ~Workers() { post(nullptr); }

  bool exist() const { return forks_ == forks; }

  std::exception_ptr run(const std::function<void(int)>& work) {
    pending_ = static_cast<int>(threads_.size());
    post(&work);
    attempt(0);
    for (int left = pending_; left != 0; left = pending_) wait_while(pending_, left);
    std::exception_ptr error;
    for (std::exception_ptr& each : errors_) {
      if (each) error = std::exchange(each, {});
    }
    return error;
  }

 private:
  void post(const std::function<void(int)>* work) {
    work_ = work;
    ++calls_;
    calls_.notify_all();
  }

  void attempt(int thread) {
    is_in_parallel_call = true;
    try {
      (*work_)(thread);
    } catch (...) {
      errors_[thread] = std::current_exception();
    }
    is_in_parallel_call = false;
  }

  void serve(int thread) {
    for (unsigned served = 0;; ++served) {
      wait_while(calls_, served);
      if (work_ == nullptr) return;
      attempt(thread);
      if (--pending_ == 0) pending_.notify_one();
    }
  }

  const int forks_ = forks;
  const std::function<void(int)>* work_ = nullptr;  // null ends the threads
  std::atomic<unsigned> calls_ = 0;
  std::atomic<int> pending_ = 0;
  std::vector<std::exception_ptr> errors_;  // by thread
  std::vector<std::jthread> threads_;       // last, so that they are joined first
};

ThreadPool::ThreadPool(int count) : count_(count) {}

// Threads that a fork has left behind cannot be joined.
ThreadPool::~ThreadPool() {
  for (std::unique_ptr<Workers>& workers : idle_) {
    if (!workers->exist()) std::ignore = workers.release();
  }
}

std::unique_ptr<ThreadPool::Workers> ThreadPool::take() const {
  if (const std::scoped_lock lock(mutex_); !idle_.empty() && idle_.back()->exist()) {
    std::unique_ptr<Workers> workers = std::move(idle_.back());
    idle_.pop_back();
    return workers;
  }
  auto workers = std::make_unique<Workers>();
  workers->start(count_);
  return workers;
}

void ThreadPool::run(const std::function<void(int)>& work) const {
  if (count_ == 1 || is_in_parallel_call) {
    for (int i = 0; i < count_; ++i) work(i);
    return;
  }
  std::unique_ptr<Workers> workers = take();
  const std::exception_ptr error = workers->run(work);
  {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(workers));
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace tarry::compiled
