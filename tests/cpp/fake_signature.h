#pragma once

#include <stdexcept>

#include "trace/tape/signature.h"

namespace tarry::trace {

using runtime::RuntimeScalar;

// x += n on one byte, refusing a negative n.
class AddByte final : public Signature {
 public:
  AddByte() { operands.push_back({{ir::DType::U8, "u8", 1, {}}, true, true}); }

  void call(std::span<std::byte* const> storages, const RuntimeScalar* runtime_scalars,
            std::span<runtime::BufferRef>) const override {
    if (runtime_scalars[1] < 0) throw std::invalid_argument("negative");
    *storages[0] =
        static_cast<std::byte>(static_cast<RuntimeScalar>(*storages[0]) + runtime_scalars[1]);
  }
  std::vector<std::string> settings(const RuntimeScalar*) const override { return {}; }
  [[noreturn]] void rethrow(const std::exception_ptr& error, const std::string&) const override {
    std::rethrow_exception(error);
  }
};

// A new byte with the operand's value.
class CopyByte final : public Signature {
 public:
  CopyByte() {
    op_id = 1;
    operands.push_back({results.emplace_back(TensorType{ir::DType::U8, "u8", 1, {}})});
  }

  void call(std::span<std::byte* const> storages, const RuntimeScalar*,
            std::span<runtime::BufferRef> out) const override {
    out[0] = runtime::copy_of(storages[0], 1);
  }
  std::vector<std::string> settings(const RuntimeScalar*) const override { return {}; }
  [[noreturn]] void rethrow(const std::exception_ptr& error, const std::string&) const override {
    std::rethrow_exception(error);
  }
};

}  // namespace tarry::trace
