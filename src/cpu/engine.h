// The native backend: fuse, plan memory, generate kernels, and bind them into a program.
#pragma once

#include "cpu/host.h"
#include "cpu/kernel_cache.h"
#include "runtime/backend.h"

namespace tarry::cpu {

class Engine final : public runtime::Backend {
 public:
  explicit Engine(Host host) : host_(host) {}

  std::shared_ptr<const runtime::Executable> compile(ir::Graph graph,
                                                     const std::vector<bool>& donatable) override;
  std::string source(ir::Graph graph, const std::vector<bool>& donatable) override;
  void clear_caches() override { kernels_.clear(); }

 private:
  Host host_;
  KernelCache kernels_;
};

}  // namespace tarry::cpu
