// Machine code by kernel, in memory and on disk, so that each distinct kernel meets LLVM once.
#pragma once

#include <map>

#include "cpu/host.h"
#include "cpu/kernel.h"
#include "cpu/matmul_kernels.h"
#include "ir/hash.h"
#include "runtime/disk_cache.h"
#include "runtime/lru.h"

namespace tarry::cpu {

struct Code {
  KernelFunction function = nullptr;
  std::shared_ptr<void> module;
};

class KernelCache {
 public:
  static constexpr size_t kCapacity = 4096;

  KernelCache(Jit& jit, runtime::DiskCache& disk) : jit_(jit), disk_(disk) {}

  std::vector<Code> load(const std::vector<Kernel>& kernels);
  std::shared_ptr<const MatmulKernels> matmul(ir::DType dtype, bool indexed = false);
  bool has(const Kernel& kernel) { return codes_.find(kernel.key()) != nullptr; }
  void clear();

 private:
  // The object file of a module that defines this many functions.
  std::string object_of(const std::string& llvm_ir, int64_t functions);

  Jit& jit_;
  runtime::DiskCache& disk_;
  runtime::Lru<std::vector<int64_t>, Code, WordsHash> codes_{kCapacity};
  std::map<std::pair<ir::DType, bool>, std::shared_ptr<const MatmulKernels>> matmuls_;
};

}  // namespace tarry::cpu
