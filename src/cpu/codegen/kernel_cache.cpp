#include "cpu/codegen/kernel_cache.h"

#include <unordered_map>

#include "cpu/codegen/emit.h"
#include "runtime/headroom.h"
#include "runtime/metrics.h"
#include "runtime/pool.h"

namespace tarry::cpu {
namespace {

// LLVM ends the process if an allocation fails. This leaves a wide margin over one module's needs.
constexpr size_t kLlvmBytes = size_t{64} << 20;

void require_memory_for_llvm() {
  if (runtime::has_headroom(kLlvmBytes)) return;
  runtime::pool::trim();
  if (!runtime::has_headroom(kLlvmBytes))
    runtime::throw_out_of_memory("There is too little left to compile.");
}

}  // namespace

std::string KernelCache::object_of(const std::string& llvm_ir, int64_t functions) {
  const std::string key = concat(jit_.identity(), '\n', llvm_ir);
  if (std::optional<std::string> object = disk_.load(key)) return std::move(*object);
  require_memory_for_llvm();
  const runtime::CodegenTimer timer;
  const runtime::Stopwatch stopwatch;
  std::string object = jit_.compile(llvm_ir);
  runtime::counter("KernelCompile") += functions;
  runtime::metric("KernelCompileTime").add(stopwatch.nanoseconds());
  disk_.store(key, object);
  return object;
}

Module KernelCache::link(const RoutineEmitter& emitter, uint64_t) {
  require_memory_for_llvm();
  return jit_.load({object_of(emitter.module(), std::ssize(emitter.names()))}, emitter.names());
}

void KernelCache::clear() {
  codes_.clear();
  forget_routines();
}

std::vector<Code> KernelCache::load(const std::vector<Kernel>& kernels) {
  std::vector<Code> codes(kernels.size());
  std::unordered_map<std::vector<int64_t>, size_t, WordsHash> missing;
  std::vector<size_t> function_of(kernels.size());
  std::vector<std::string> names;
  std::vector<std::string> objects;
  for (size_t k = 0; k < kernels.size(); ++k) {
    std::vector<int64_t> key = kernels[k].key();
    if (const Code* known = codes_.find(key)) {
      codes[k] = *known;
      continue;
    }
    const auto [entry, added] = missing.try_emplace(std::move(key), names.size());
    function_of[k] = entry->second;
    if (!added) continue;
    names.push_back("kernel_" + hexadecimal(WordsHash()(entry->first)));
    Writer writer;
    emit_kernel(writer, kernels[k], names.back(), jit_.target());
    objects.push_back(object_of(writer.module(), 1));
  }
  if (names.empty()) return codes;

  require_memory_for_llvm();
  const Module module = jit_.load(objects, names);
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
