// Generated code for the C++ tests, at each level of instructions that this processor runs.
#pragma once

#include <gtest/gtest.h>

#include "cpu/codegen/kernel_cache.h"

namespace tarry::cpu {

class TestJit final : public Jit {
 public:
  // On x86, also one with 64-byte vectors if the processor lacks them, which LLVM then splits. Only
  // its kernels of floats can be compiled.
  static const std::vector<std::unique_ptr<TestJit>>& all();

  TestJit(const NamedTarget& named, Target target, bool is_emulated = false)
      : level(named.name), is_emulated(is_emulated), named_(named), target_(target) {}

  Target target() override { return target_; }
  std::string identity() override { return level; }
  std::string compile(const std::string& llvm_ir) override;
  Module load(const std::vector<std::string>& objects,
              const std::vector<std::string>& names) override;

  const std::string level;
  const bool is_emulated;
  runtime::DiskCache no_disk;
  KernelCache cache{*this, no_disk};

 private:
  const NamedTarget& named_;
  Target target_;
};

}  // namespace tarry::cpu
