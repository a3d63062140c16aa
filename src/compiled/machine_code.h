// A build's machine code, loaded. It was linked when the model was compiled, so all that is left is
// to give it the addresses of the C library's functions.
#pragma once

#include "compiled/manifest.h"
#include "cpu/codegen/routine_cache.h"
#include "cpu/support/kernel_abi.h"

namespace tarry::compiled {

// Of one of a RoutineEmitter's functions, among all of a build's.
inline std::string routine_symbol(std::string_view function, uint64_t variant) {
  return concat(function, '.', hexadecimal(variant));
}

class MachineCode final : public cpu::RoutineCache {
 public:
  MachineCode(const Build& build, std::span<const std::byte> image);

  cpu::Target target() override { return target_; }
  cpu::Code kernel_at(int64_t offset) const {
    return {reinterpret_cast<cpu::KernelFunction>(pages_.get() + offset), pages_};
  }

 private:
  cpu::RoutineEmitter emitter_for(ir::DType dtype, bool) override {
    return {dtype, target_, false};
  }
  cpu::Module link(const cpu::RoutineEmitter& emitter, uint64_t variant) override;

  cpu::Target target_;
  std::shared_ptr<std::byte> pages_;
  std::map<std::string, int64_t> routines_;
};

}  // namespace tarry::compiled
