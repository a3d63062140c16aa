// The native backend: fuse, plan memory, generate kernels, and bind them into a program.
#pragma once

#include "cpu/codegen/kernel_cache.h"
#include "cpu/support/host.h"
#include "runtime/backend.h"

namespace tarry::cpu {

class Engine final : public runtime::Backend {
 public:
  Engine(Host host, runtime::DiskCache& disk) : host_(host), kernels_(host.jit, disk) {}

  std::shared_ptr<const runtime::Executable> compile(
      ir::Graph graph, const std::vector<bool>& donatable,
      std::span<const runtime::Word> sample) override;
  // The code that `compile` would generate, as text. Compiles nothing.
  std::string source(ir::Graph graph, const std::vector<bool>& donatable);
  void clear_caches() override { kernels_.clear(); }

 private:
  Host host_;
  KernelCache kernels_;
};

}  // namespace tarry::cpu
