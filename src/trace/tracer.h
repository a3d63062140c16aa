// The lazy device: one tape shared by all threads, and the decisions of when and how to run it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "trace/program_cache.h"

namespace tarry::trace {

enum class JitMode : uint8_t { Auto, Always, Never };

// The language that the user's program is written in.
class Frontend {
 public:
  virtual ~Frontend() = default;
  virtual Site current_site() = 0;
  // Like `train.py:12`.
  virtual std::string describe(Site site) = 0;
  // Runs `wait` without the language's global lock, which the holder of ours may need.
  virtual void while_others_run(const std::function<void()>& wait) = 0;
};

class Tracer {
 public:
  // Past either bound, the next op first runs what is pending.
  static constexpr size_t kMostEntries = size_t{1} << 15;
  static constexpr int64_t kMostOrphanedBytes = int64_t{512} << 20;

  Tracer(Frontend& frontend, runtime::Backend& backend) : frontend_(frontend), backend_(backend) {}

  Frontend& frontend() const { return frontend_; }

  void record(const Call& call);
  // Computes all that is pending and alive.
  void flush();

  // The cell's value. If `to_write`, nobody else has the buffer, and no pending op needs it.
  runtime::BufferRef read(Cell& cell, bool to_write = false);
  // Gives the cell a value, and records nothing.
  void assign(Cell& cell, runtime::BufferRef buffer);
  // False for a cell that nothing has written or is going to.
  bool has_value(const Cell& cell);

  JitMode jit_mode() const { return jit_mode_; }
  void set_jit_mode(JitMode mode) { jit_mode_ = mode; }
  size_t cached_graphs();
  void clear_caches();
  // In a forked child, whose copies of the locks and threads cannot be trusted.
  void disown() { disowned_ = used_.load(); }

 private:
  class Lock;

  void flush_locked();
  const Variant* find_or_compile(const std::vector<bool>& wanted);
  bool try_run(const Variant& variant);
  void run_op_by_op(const std::vector<bool>& wanted);

  Frontend& frontend_;
  runtime::Backend& backend_;
  std::atomic<JitMode> jit_mode_ = JitMode::Auto;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
  std::atomic<bool> used_ = false;
  bool disowned_ = false;
  Tape tape_;
  ProgramCache cache_;
};

}  // namespace tarry::trace
