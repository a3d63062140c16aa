// An op together with all that is fixed about one way of calling it. Signatures are interned, so
// shapes are inferred and the op is lowered once for each.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/backend.h"

namespace tarry::trace {

struct TensorType {
  std::optional<ir::DType> dtype;  // empty if the IR has no such type: then it is only bytes
  std::string_view dtype_name;
  int element_bytes = 0;
  ir::Strided layout;             // its offset is a runtime scalar, and 0 here
  std::optional<ir::DType> part;  // for a complex dtype, the type of its real part

  int64_t span_bytes() const { return layout.span() * element_bytes; }
  // Whether it covers every byte of a storage of this size, each once.
  bool fills(int64_t storage_bytes) const {
    return span_bytes() == storage_bytes && layout.is_dense();
  }

  // The same memory, with each element as a row of bytes in a new last dimension.
  ir::Strided in_bytes(int64_t offset = 0) const {
    ir::Strided bytes{layout.shape, layout.strides, offset * element_bytes};
    for (int64_t& stride : bytes.strides) stride *= element_bytes;
    bytes.shape.push_back(element_bytes);
    bytes.strides.push_back(1);
    return bytes;
  }

  // The same memory, with each complex number as a pair of reals in a new last dimension.
  TensorType as_reals() const {
    if (!part) return *this;
    TensorType reals{part, dtype_name, element_bytes / 2, layout};
    for (int64_t& stride : reals.layout.strides) stride *= 2;
    reals.layout.shape.push_back(2);
    reals.layout.strides.push_back(1);
    return reals;
  }
};

struct Operand {
  TensorType type;
  bool read = true;
  bool written = false;
  // Whether the fragment takes all the memory from its first element to its last, as one dimension.
  bool is_flat = false;

  TensorType in_fragment() const {
    TensorType seen = type.as_reals();
    if (is_flat) seen.layout = {{seen.layout.span()}, {1}};
    return seen;
  }

  // Whether the op replaces all of a storage of this size without looking at it.
  bool overwrites(int64_t storage_bytes) const {
    return written && !read && type.fills(storage_bytes);
  }
};

class Signature : public runtime::HostOp {
 public:
  const std::string& name() const override { return op_name; }
  bool can_fail() const override { return effectful || !is_quicker_on_host; }
  std::optional<ir::Strided> bytes_of(int operand, int64_t offset) const override {
    if (external) return {};
    return operands[operand].type.in_bytes(offset);
  }

  // Throws `error`, which `call` threw, with `note` added to its message.
  [[noreturn]] virtual void rethrow(const std::exception_ptr& error,
                                    const std::string& note) const = 0;

  // Its arguments other than tensors, like `dim=1`. Without `scalars`, a run-time number is shown
  // by its type.
  virtual std::vector<std::string> settings(const runtime::RuntimeScalar* scalars) const = 0;

  // Those of a custom op, in the order of its schema. Other ops give nothing.
  virtual std::optional<std::vector<runtime::NamedArgument>> named_arguments() const { return {}; }

  // The results, and then the written operands.
  std::vector<const TensorType*> outputs() const {
    std::vector<const TensorType*> types;
    for (const TensorType& result : results) types.push_back(&result);
    for (const Operand& operand : operands) {
      if (operand.written) types.push_back(&operand.type);
    }
    return types;
  }

  std::string op_name;
  uint64_t id = next_id_++;  // unique in this process
  uint64_t fingerprint = 0;  // a hash that is the same in every process
  uint64_t op_id = 0;        // shared by the signatures of one op
  std::vector<Operand> operands;
  std::vector<TensorType> results;  // dense, each in a new storage
  int scalar_count = 0;
  // Every call has the same scalars. They are then constants, so that equal calls can merge.
  bool has_fixed_scalars = false;
  bool effectful = false;  // it runs even if nothing uses what it computes

  // It is a custom op or a collective, which the rerun of a failed program must not repeat.
  bool external = false;
  // For a random op, the scalar that has the generator's key. The next has its counter.
  int draw_scalar = -1;
  // The lowering, if there is one. Input i is operand i and Scalar i is the call's scalar i. The
  // outputs are the new values of the written operands, and then the results.
  std::optional<ir::Graph> fragment;
  bool is_quicker_on_host = false;  // then a backend that runs there calls it instead

 private:
  static inline std::atomic<uint64_t> next_id_ = 0;
};

using SignatureRef = std::shared_ptr<const Signature>;

}  // namespace tarry::trace
