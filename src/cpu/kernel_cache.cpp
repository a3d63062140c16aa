#include "cpu/kernel_cache.h"

#include <unordered_map>

#include "cpu/emit.h"
#include "runtime/metrics.h"

namespace tarry::cpu {

Module compile_counted(Jit& jit, const std::string& llvm_ir,
                       const std::vector<std::string>& names) {
  const runtime::Stopwatch stopwatch;
  Module module = jit.compile(llvm_ir, names);
  runtime::counter("KernelCompile") += std::ssize(names);
  runtime::metric("KernelCompileTime").add(stopwatch.nanoseconds());
  return module;
}

std::shared_ptr<const MatmulKernels> KernelCache::matmul(ir::DType dtype, Jit& jit) {
  std::shared_ptr<const MatmulKernels>& kernels = matmuls_[dtype];
  if (!kernels) kernels = std::make_shared<MatmulKernels>(compile_matmul_kernels(dtype, jit));
  return kernels;
}

void KernelCache::clear() {
  codes_.clear();
  matmuls_.clear();
}

std::vector<Code> KernelCache::load(const std::vector<Kernel>& kernels, Jit& jit) {
  std::vector<Code> codes(kernels.size());
  std::unordered_map<std::vector<int64_t>, size_t, WordsHash> missing;
  std::vector<size_t> function_of(kernels.size());
  std::vector<std::string> names;
  Writer writer;
  for (size_t k = 0; k < kernels.size(); ++k) {
    std::vector<int64_t> key = kernels[k].key();
    if (const Code* known = codes_.find(key)) {
      codes[k] = *known;
      continue;
    }
    const auto [entry, added] = missing.try_emplace(std::move(key), names.size());
    function_of[k] = entry->second;
    if (!added) continue;
    names.push_back(concat("kernel", names.size()));
    emit_kernel(writer, kernels[k], names.back(), jit.target());
  }
  if (names.empty()) return codes;

  const Module module = compile_counted(jit, writer.module(), names);
  const auto code_of = [&](size_t index) {
    return Code{reinterpret_cast<KernelFunction>(module.functions[index]), module.code};
  };
  for (const auto& [key, index] : missing) codes_.insert(key, code_of(index));
  for (size_t k = 0; k < kernels.size(); ++k) {
    if (codes[k].function == nullptr) codes[k] = code_of(function_of[k]);
  }
  return codes;
}

}  // namespace tarry::cpu
