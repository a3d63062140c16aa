// Caches machine code in memory and on disk, so that LLVM compiles each distinct kernel once.
#pragma once

#include "cpu/codegen/routine_cache.h"
#include "cpu/fusion/kernel.h"
#include "cpu/support/host.h"
#include "ir/hash.h"
#include "runtime/disk_cache.h"
#include "runtime/lru.h"

namespace tarry::cpu {

class KernelCache final : public RoutineCache {
 public:
  // Kernels in memory. A program keeps its own code loaded after the cache has dropped it.
  static constexpr size_t kCapacity = 4096;

  KernelCache(Jit& jit, runtime::DiskCache& disk) : jit_(jit), disk_(disk) {}

  // Compiles those that are not cached.
  std::vector<Code> load(const std::vector<Kernel>& kernels);
  // The object file of a module, from the disk or from LLVM. `functions` is for the counters.
  std::string object_of(const std::string& llvm_ir, int64_t functions);

  Target target() override { return jit_.target(); }
  bool has(const Kernel& kernel) { return codes_.find(kernel.key()) != nullptr; }
  void clear();

 private:
  RoutineEmitter emitter_for(ir::DType dtype, bool) override { return {dtype, target()}; }
  Module link(const RoutineEmitter& emitter, uint64_t) override;

  Jit& jit_;
  runtime::DiskCache& disk_;
  runtime::Lru<std::vector<int64_t>, Code, WordsHash> codes_{kCapacity};
};

}  // namespace tarry::cpu
