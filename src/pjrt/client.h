// A plugin's devices.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <variant>

#include "pjrt/plugin.h"
#include "runtime/backend.h"

namespace tarry::pjrt {

// It claims no device until it is first used, so a launcher may fork, and each of its processes
// take a card. It must outlive all that is made with it, and serves many threads at once.
class Client {
 public:
  using Option = std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>;
  using Options = std::map<std::string, Option>;

  struct Devices {
    abi::Handle client = nullptr;
    abi::Handle topology = nullptr;  // instead, if programs are only to be compiled
    std::vector<abi::Handle> handles;
    std::vector<int> ids;
    std::string platform;
    std::string kind;
    std::string identity;  // all that an executable depends on, besides its source and options
  };

  explicit Client(std::string path) : plugin_(std::move(path)) {}

  // With a `platform`, the options describe devices of it that need not exist. Throws once started.
  void configure(Options options, std::string platform = {});
  bool has_started() const { return has_started_; }

  const Plugin& plugin() const { return plugin_; }
  const Devices& devices() const;
  abi::Handle device(int64_t index) const;

  // For the statistics of a plugin that keeps none.
  void count_bytes(int64_t device, int64_t bytes, bool is_shard) const;
  std::optional<runtime::DeviceMemory> memory(int device) const;
  void reset_peak_memory(int device) const;

 private:
  struct Usage {
    int64_t bytes = 0;
    int64_t peak = 0;
    int64_t plugins_peak_at_reset = -1;
  };

  Devices connect() const;
  std::optional<abi::Device_MemoryStats> plugins_memory(int device) const;

  Plugin plugin_;
  Options options_;
  std::string absent_platform_;

  mutable std::mutex mutex_;
  mutable bool is_initialised_ = false;
  mutable std::atomic<bool> has_started_ = false;
  mutable Devices devices_;
  mutable std::map<int64_t, Usage> usages_;
  mutable bool has_shards_ = false;
};

}  // namespace tarry::pjrt
