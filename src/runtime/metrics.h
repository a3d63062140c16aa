// Named counters and sampled metrics. References to them stay valid for the life of the process.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace tarry::runtime {

using Counter = std::atomic<int64_t>;

struct MetricData {
  int64_t count = 0;
  double total = 0;
  std::deque<std::pair<double, double>> samples;  // the latest, as (Unix time, value)
};

class Metric {
 public:
  static constexpr size_t kKeptSamples = 1024;

  void add(double value);
  MetricData data() const;
  void clear();

 private:
  mutable std::mutex mutex_;
  MetricData data_;
};

Counter& counter(const std::string& name);
Metric& metric(const std::string& name);

// Both leave out what is empty.
std::map<std::string, int64_t> counter_values();
std::map<std::string, MetricData> metric_values();

void clear_counters();
void clear_metrics();

class Stopwatch {
 public:
  double nanoseconds() const {
    return std::chrono::duration<double, std::nano>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// While one lives, this thread is waiting for LLVM or for a plugin's compiler.
class CodegenTimer {
 public:
  CodegenTimer() = default;
  CodegenTimer(const CodegenTimer&) = delete;
  CodegenTimer& operator=(const CodegenTimer&) = delete;
  ~CodegenTimer() { total += stopwatch_.nanoseconds(); }

  static inline thread_local double total = 0;  // nanoseconds

 private:
  Stopwatch stopwatch_;
};

}  // namespace tarry::runtime
