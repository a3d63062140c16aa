// A plugin's devices.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <variant>

#include "pjrt/checksums.h"
#include "pjrt/group.h"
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
    std::vector<int> ids;  // of every process's devices, in the order of the processes
    std::string platform;
    std::string kind;
    int compute_capability = 0;  // like 90 for an H100
    std::string identity;  // all that an executable depends on, besides its source and options
  };

  explicit Client(std::string path) : plugin_(std::move(path)) {}

  // With a `platform`, the options describe devices of it that need not exist. Throws once started.
  void configure(Options options, std::string platform = {});
  // Starts it together with those of other processes, which all call this and have one device each.
  void join(std::shared_ptr<Store> store, int rank, int world_size,
            std::chrono::milliseconds timeout);
  bool has_started() const { return has_started_; }

  const Plugin& plugin() const { return plugin_; }
  const Devices& devices() const;
  abi::Handle device(int64_t index) const;

  int processes() const { return everyone_ ? everyone_->world_size : 1; }
  const std::shared_ptr<const Group>& everyone() const { return everyone_; }
  // Of a sharded program's devices: how many are this process's, and the number of its first.
  int own_devices(size_t partitions) const { return everyone_ ? 1 : static_cast<int>(partitions); }
  int first_own_device() const { return rank_; }
  // Of the inputs of the next sharded program.
  Checksums& checksums() const { return checksums_; }

  // Whether a device has memory of its own, which can run out.
  bool has_device_memory() const;
  // Throws unless blocks of these sizes fit on the device at once. It keeps none of them.
  void require_memory(int device, const ir::Dims& sizes) const;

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
  std::vector<int> ids_of_all_devices(abi::Handle client) const;
  std::optional<abi::Device_MemoryStats> plugins_memory(int device) const;

  Plugin plugin_;
  Options options_;
  std::string absent_platform_;
  std::shared_ptr<Store> store_;
  std::shared_ptr<const Group> everyone_;
  int rank_ = 0;
  mutable Checksums checksums_;

  mutable std::mutex mutex_;
  mutable bool is_initialised_ = false;
  mutable std::atomic<bool> has_started_ = false;
  mutable Devices devices_;
  mutable std::map<int64_t, Usage> usages_;
  mutable bool has_shards_ = false;
};

}  // namespace tarry::pjrt
