// What is fixed about one operator, whatever it is called with.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

#include "runtime/metrics.h"

namespace tarry::aten {

struct Rule;

struct Parameter {
  enum Kind : uint8_t {
    Other,   // part of the signature, unless it is a tensor
    Number,  // a Scalar or a float that is a run-time input
    Generator,
  };
  Kind kind = Other;
  bool written = false;
  bool is_out = false;
  bool is_alpha = false;  // see Rule::drops_unit_alpha
  bool is_index = false;  // it may be on the host, and the op checks its values
};

struct Op {
  // Only for ATen's operators and ours, which are never unregistered.
  static const Op& of(const c10::OperatorHandle& handle);

  // Calls ATen's kernel on CPU tensors, with strides that it handles.
  void call_on_host(torch::jit::Stack& stack) const;

  c10::OperatorHandle handle;
  std::string name;  // like `aten::add`
  uint64_t id = 0;   // a hash of its full name
  std::vector<Parameter> parameters;
  std::vector<int> returned_argument;  // by return value: the argument that it is, or -1
  const Rule* rule = nullptr;          // its lowering

  // It cannot wait: it returns something other than tensors of predictable shape.
  bool immediate = false;
  bool checks_values = false;
  bool takes_draws = false;     // its first two numbers are a random key and a counter
  bool may_accumulate = false;  // it is what autograd adds to a gradient with
  bool copies = false;          // its result, or its first operand, gets the elements of its last
  bool elementwise = false;     // an operand may be the very tensor that it writes
  // Its CPU kernel misreads a stride of 0, or an unusual stride along an extent of 1.
  bool misreads_strides = false;
  bool updates_statistics =
      false;  // a batch norm, which writes them in training whatever its schema says

  runtime::Counter* traced = nullptr;
  runtime::Counter* unlowered = nullptr;
};

}  // namespace tarry::aten
