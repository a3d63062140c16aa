// Gathers the machine code of one build, without loading any.
#pragma once

#include "aot/linker.h"
#include "cpu/codegen/kernel_cache.h"

namespace tarry::aot {

class CodeBuilder final : public cpu::RoutineCache {
 public:
  // `jit` must generate code for `target`.
  CodeBuilder(const cpu::Target& target, cpu::Jit& jit, runtime::DiskCache& disk)
      : target_(target), objects_(jit, disk) {}

  cpu::Target target() override { return target_; }
  // Returns where it starts in the image.
  int64_t add(const cpu::Kernel& kernel);

  Linker linker;
  std::vector<compiled::CodeSymbol> routine_symbols;

 private:
  cpu::RoutineEmitter emitter_for(ir::DType dtype, bool) override { return {dtype, target_}; }
  cpu::Module link(const cpu::RoutineEmitter& emitter, uint64_t variant) override;

  cpu::Target target_;
  cpu::KernelCache objects_;
  std::map<std::vector<int64_t>, int64_t> kernels_;
};

}  // namespace tarry::aot
