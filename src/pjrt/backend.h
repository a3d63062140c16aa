// The backend that prints graphs as StableHLO, and has a PJRT plugin compile and run them.
#pragma once

#include "pjrt/client.h"
#include "runtime/backend.h"
#include "runtime/disk_cache.h"

namespace tarry::pjrt {

class Backend final : public runtime::Backend {
 public:
  // `build` tells this build of the plugin, with its settings and its processor, from others.
  Backend(const Client& client, runtime::DiskCache& disk, const std::string& build)
      : client_(client), disk_(disk), identity_(client.identity() + build) {}

  std::shared_ptr<const runtime::Executable> compile(
      ir::Graph graph, const std::vector<bool>& donatable,
      std::span<const runtime::Word> sample) override;
  void clear_caches() override {}

 private:
  std::unique_ptr<LoadedExecutable> load_or_compile(const std::string& stablehlo);

  const Client& client_;
  runtime::DiskCache& disk_;
  std::string identity_;
};

}  // namespace tarry::pjrt
