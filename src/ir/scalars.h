// The part of a graph that computes with doubles from runtime scalars and constants alone. The host
// can do that before a launch, so that a program of floats needs no doubles of its device.
#pragma once

#include <array>
#include <span>

#include "ir/graph.h"

namespace tarry::ir {

class HostScalars {
 public:
  HostScalars() = default;
  explicit HostScalars(const Graph& graph);

  // The value's place in what `evaluate` gives, or -1 if the host does not compute it.
  int place_of(ValueId value) const { return places_[value]; }
  bool depends_on_scalars(int place) const { return operations_[place].depends_on_scalars; }
  // Each is an integer, or the bits of a double. Without `runtime_scalars`, only those that need
  // none are right.
  std::vector<int64_t> evaluate(std::span<const int64_t> runtime_scalars) const;

 private:
  struct Operation {
    Prim prim;
    DType from;
    DType to;
    std::array<int, 3> operands{};  // places
    int64_t attribute = 0;
    bool depends_on_scalars = false;
  };

  std::vector<int> places_;  // by value
  std::vector<Operation> operations_;
};

}  // namespace tarry::ir
