// The backend that prints graphs as StableHLO, and has a PJRT plugin compile and run them.
#pragma once

#include "pjrt/transfers.h"

namespace tarry::pjrt {

class Backend final : public runtime::Backend {
 public:
  Backend(const Client& client, runtime::DiskCache& disk, std::string build)
      : transfers_(client, disk, std::move(build)) {}

  std::shared_ptr<const runtime::Executable> compile(
      ir::Graph graph, const std::vector<bool>& donatable,
      std::span<const runtime::RuntimeScalar> sample) override;
  void clear_caches() override {}
  int processes() const override { return transfers_.client.processes(); }
  const Transfers& transfers() const { return transfers_; }
  std::optional<runtime::DeviceMemory> memory(int device) const override {
    return transfers_.client.memory(device);
  }
  void reset_peak_memory(int device) override { transfers_.client.reset_peak_memory(device); }

 private:
  Transfers transfers_;
};

}  // namespace tarry::pjrt
