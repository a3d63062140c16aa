// Machine code by kernel, so that each distinct kernel meets LLVM once.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "cpu/kernel.h"
#include "cpu/matmul_kernels.h"
#include "ir/hash.h"
#include "runtime/lru.h"

namespace tarry::cpu {

struct Code {
  KernelFunction function = nullptr;
  std::shared_ptr<void> module;
};

// Compiles a module, and accounts for it in the metrics.
Module compile_counted(Jit& jit, const std::string& llvm_ir, const std::vector<std::string>& names);

class KernelCache {
 public:
  static constexpr size_t kCapacity = 4096;

  // Compiles those that are missing, as one module.
  std::vector<Code> load(const std::vector<Kernel>& kernels, Jit& jit);
  std::shared_ptr<const MatmulKernels> matmul(ir::DType dtype, Jit& jit);
  void clear();

 private:
  runtime::Lru<std::vector<int64_t>, Code, WordsHash> codes_{kCapacity};
  std::map<ir::DType, std::shared_ptr<const MatmulKernels>> matmuls_;
};

}  // namespace tarry::cpu
