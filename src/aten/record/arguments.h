// Takes a call's arguments apart into what is fixed, the tensors and the runtime scalars, and puts
// them together again for a host call.
#pragma once

#include <ATen/core/stack.h>

#include <span>
#include <vector>

#include "aten/record/op.h"
#include "runtime/backend.h"

namespace tarry::aten {

// One argument, or one element of a list of tensors.
struct Item {
  enum Kind : uint8_t {
    Fixed,
    Tensor,        // operand `index`
    HostScalar,    // a rank-0 CPU tensor in the call's scalars from `index` on
    Number,        // a Scalar or float in the call's scalar `index`
    Generator,     // a key and a counter
    Absent,        // an element that is None
    TensorList,    // the next `index` items
    OptionalList,  // likewise, of optional tensors
  };
  Kind kind = Fixed;
  int index = 0;
  at::ScalarType dtype = at::ScalarType::Undefined;  // of a HostScalar or Number
  bool wrapped = false;                              // the HostScalar was a Python number
};

class Arguments {
 public:
  // The call is on the current device. Uploads index tensors that are on the host, in place, and
  // reserves random draws.
  Arguments(const Op& op, std::span<c10::IValue> values);

  const Op& op;
  std::span<c10::IValue> values;
  c10::SmallVector<Item, 16> items;
  c10::SmallVector<int, 16> first_item;  // by argument
  c10::SmallVector<const at::Tensor*, 8> operands;
  c10::SmallVector<bool, 8> written;  // by operand
  c10::SmallVector<runtime::RuntimeScalar, 8> scalars;
  std::vector<int64_t> key;        // equal for calls of the same signature
  int draw_scalar = -1;            // see trace::Signature
  bool has_fixed_scalars = false;  // likewise
  bool recordable = true;  // false if some argument or the result's shape cannot be captured

 private:
  void add_argument(const Parameter& parameter, c10::IValue& value, bool is_written);
  void add_tensor(const Parameter& parameter, c10::IValue& value, bool is_written);
  void add_list(const Parameter& parameter, c10::IValue& value, bool is_written);
  void add_scalar(Item::Kind kind, const at::Scalar& value, at::ScalarType dtype, bool wrapped);
  void add_fixed(const c10::IValue& value);
  void add_item(Item item);

  bool integers_are_floats_ = false;
};

// The part of a call that its signature keeps.
class ArgumentTemplate {
 public:
  explicit ArgumentTemplate(const Arguments& arguments);

  // The arguments of the same call on the host.
  torch::jit::Stack fill(const std::vector<at::Tensor>& operands,
                         const runtime::RuntimeScalar* scalars) const;
  // See trace::Signature::settings.
  std::vector<std::string> describe(const Op& op, const runtime::RuntimeScalar* scalars) const;

 private:
  std::vector<Item> items_;
  std::vector<c10::IValue> fixed_;
};

}  // namespace tarry::aten
