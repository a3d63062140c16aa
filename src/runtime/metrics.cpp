#include "runtime/metrics.h"

namespace tarry::runtime {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, Counter> counters;
  std::map<std::string, Metric> metrics;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

void Metric::add(double value) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::scoped_lock lock(mutex_);
  ++data_.count;
  data_.total += value;
  if (data_.samples.size() == kKeptSamples) data_.samples.pop_front();
  data_.samples.emplace_back(now.count(), value);
}

MetricData Metric::data() const {
  const std::scoped_lock lock(mutex_);
  return data_;
}

void Metric::clear() {
  const std::scoped_lock lock(mutex_);
  data_ = {};
}

Counter& counter(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  return registry().counters[name];
}

Metric& metric(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  return registry().metrics[name];
}

std::map<std::string, int64_t> counter_values() {
  const std::scoped_lock lock(registry().mutex);
  std::map<std::string, int64_t> values;
  for (const auto& [name, value] : registry().counters) {
    if (value != 0) values[name] = value;
  }
  return values;
}

std::map<std::string, MetricData> metric_values() {
  const std::scoped_lock lock(registry().mutex);
  std::map<std::string, MetricData> values;
  for (const auto& [name, metric] : registry().metrics) {
    if (MetricData data = metric.data(); data.count != 0) values[name] = std::move(data);
  }
  return values;
}

void clear_counters() {
  const std::scoped_lock lock(registry().mutex);
  for (auto& [name, value] : registry().counters) value = 0;
}

void clear_metrics() {
  const std::scoped_lock lock(registry().mutex);
  for (auto& [name, metric] : registry().metrics) metric.clear();
}

}  // namespace tarry::runtime
