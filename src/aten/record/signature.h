// The signature of an ATen call: how to return from it, and how to run it on the host.
#pragma once

#include <memory>
#include <vector>

#include "aten/device/storage.h"
#include "aten/record/index_checks.h"

namespace tarry::aten {

// A scalar that the lowering is right for only within bounds. Past them the op runs at once, and
// eager decides what happens.
struct Guard {
  int scalar;
  bool is_float;
  double lowest;
  double highest;
  bool excludes_zero = false;
  bool admits_non_finite = false;

  bool holds(const runtime::RuntimeScalar* scalars) const;
};

class Signature final : public trace::Signature {
 public:
  // One return value that is not an argument.
  struct Return {
    bool is_list = false;
    std::vector<int> results;  // -1 for an undefined tensor
  };
  struct Resize {
    int operand;
    Meta meta;
  };

  explicit Signature(const Arguments& arguments);

  void call(std::span<std::byte* const> storages, const runtime::RuntimeScalar* runtime_scalars,
            std::span<runtime::BufferRef> results) const override;
  [[noreturn]] void rethrow(const std::exception_ptr& error,
                            const std::string& note) const override;

  std::vector<std::string> settings(const runtime::RuntimeScalar* scalars) const override {
    return arguments.describe(op, scalars);
  }

  int add_result(const Meta& meta);

  const Op& op;
  ArgumentTemplate arguments;
  std::vector<Meta> operand_metas;
  std::vector<Meta> result_metas;
  std::vector<Return> returns;  // by return value
  std::vector<Guard> guards;
  std::vector<IndexRange> index_ranges;
  // If there are any, nothing else is known: resize these `out` arguments and ask again.
  std::vector<Resize> resizes;
  bool immediate = false;  // its results could not be predicted
};

// The interned signature of a call. Null if that cannot be found without its real operands, and
// then `refusal` is what the kernel threw.
std::shared_ptr<const Signature> signature_of(const Arguments& arguments,
                                              std::exception_ptr& refusal);
// Remembers that such a call is valid all the same, so that nobody looks again.
void mark_immediate(const Arguments& arguments);

}  // namespace tarry::aten
