// The native backend. Compiling a graph goes through these, in order:
//   passes/     rewrite the graph into forms that suit this engine;
//   fusion/     groups nodes into loop nests, plans memory, and describes a kernel for each nest;
//   bind.h      turns that schedule into the typed steps of steps/, and step_passes.h fuses those;
//   link.h      prepares their routines, from ops/, and codegen/ compiles their kernels;
//   program.h   holds the steps, and runs them.
#pragma once

#include "cpu/codegen/kernel_cache.h"
#include "cpu/support/host.h"
#include "runtime/backend.h"

namespace tarry::cpu {

// Only one thread at a time may call its methods. Its programs share nothing mutable with it, so
// any thread may run or destroy them meanwhile.
class Engine final : public runtime::Backend {
 public:
  Engine(Host host, runtime::DiskCache& disk) : host_(host), kernels_(host.jit, disk) {}

  std::shared_ptr<const runtime::Executable> compile(
      ir::Graph graph, const std::vector<bool>& donatable,
      std::span<const runtime::RuntimeScalar> sample) override;
  // The steps and the code that `compile` would generate, as text. Neither compiles anything.
  std::string steps(ir::Graph graph, const std::vector<bool>& donatable);
  std::string source(ir::Graph graph, const std::vector<bool>& donatable);
  void clear_caches() override { kernels_.clear(); }
  bool is_on_host() const override { return true; }

 private:
  Host host_;
  KernelCache kernels_;
};

}  // namespace tarry::cpu
