// Caches machine code in memory and on disk, so that LLVM compiles each distinct kernel once.
#pragma once

#include <cstring>
#include <map>
#include <tuple>
#include <typeindex>

#include "cpu/codegen/routine_emitter.h"
#include "cpu/fusion/kernel.h"
#include "cpu/support/host.h"
#include "ir/hash.h"
#include "runtime/disk_cache.h"
#include "runtime/lru.h"

namespace tarry::cpu {

struct Code {
  KernelFunction function = nullptr;
  std::shared_ptr<void> module;  // keeps the function loaded
};

class KernelCache {
 public:
  // Kernels in memory. A program keeps its own code loaded after the cache has dropped it.
  static constexpr size_t kCapacity = 4096;

  KernelCache(Jit& jit, runtime::DiskCache& disk) : jit_(jit), disk_(disk) {}

  // Compiles those that are not cached.
  std::vector<Code> load(const std::vector<Kernel>& kernels);
  // The generated functions of a RoutineKernels subclass, for one dtype. `options` go to its
  // constructor, and are at most a word of plain data.
  template <class Kernels, class... Options>
  std::shared_ptr<const Kernels> routines(ir::DType dtype, const Options&... options) {
    static_assert(sizeof...(options) <= 1 && ((sizeof(Options) <= sizeof(uint64_t)) && ...));
    static_assert((std::has_unique_object_representations_v<Options> && ...));
    uint64_t variant = 0;
    (std::memcpy(&variant, &options, sizeof(options)), ...);
    std::shared_ptr<const RoutineKernels>& known = routines_[{typeid(Kernels), dtype, variant}];
    if (!known) {
      const auto made = std::make_shared<Kernels>(options...);
      RoutineEmitter emitter(dtype, target());
      made->emit(emitter);
      link(emitter, *made);
      known = made;
    }
    return std::static_pointer_cast<const Kernels>(known);
  }
  Target target() { return jit_.target(); }
  bool has(const Kernel& kernel) { return codes_.find(kernel.key()) != nullptr; }
  void clear();

 private:
  // The object file of a module, from the disk or from LLVM. `functions` is for the counters.
  std::string object_of(const std::string& llvm_ir, int64_t functions);

  void link(const RoutineEmitter& emitter, RoutineKernels& kernels);

  Jit& jit_;
  runtime::DiskCache& disk_;
  runtime::Lru<std::vector<int64_t>, Code, WordsHash> codes_{kCapacity};
  std::map<std::tuple<std::type_index, ir::DType, uint64_t>, std::shared_ptr<const RoutineKernels>>
      routines_;
};

}  // namespace tarry::cpu
