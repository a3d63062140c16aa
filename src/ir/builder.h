// Builds graphs that are simplified and free of common subexpressions as each node is added.
#pragma once

#include <functional>
#include <unordered_set>
#include <vector>

#include "ir/graph.h"

namespace tarry::ir {

class Builder {
 public:
  const Graph& graph() const { return graph_; }
  // A copy, since adding a node moves the types.
  Type type(ValueId value) const { return graph_.type(value); }

  // Returns the first result, which may be an older value that equals it.
  ValueId add(Node node, std::span<const Type> results);
  ValueId add(Prim prim, ValueIds operands, Type result, Dims attrs = {});

  ValueId constant(DType dtype, double value);
  ValueId integer(DType dtype, int64_t value);
  ValueId view(ValueId x, const Strided& region, ValueId shift = kNoValue);
  ValueId write(ValueId x, ValueId update, const Strided& region, ValueId shift = kNoValue);
  ValueId reshape(ValueId x, const Dims& shape);

  // The latest token, which the next effect takes and replaces.
  ValueId token();
  void check(ValueId ok);

  // Adds the nodes of `other` and returns its outputs. `substitute` may give the value that
  // stands for a node, whose operands it gets already translated; otherwise it gives kNoValue.
  using Substitute = std::function<ValueId(const Node&, const ValueIds& operands)>;
  ValueIds import(const Graph& other, const Substitute& substitute);

  void reserve(size_t nodes) {
    graph_.nodes.reserve(nodes);
    graph_.values.reserve(nodes);
  }

  // Marks the nodes that are added from now on, imported ones included.
  void set_origin(int32_t origin) { origin_ = origin; }

  Graph finish(const ValueIds& outputs) &&;

 private:
  struct Entry {
    uint32_t hash = 0;
    int32_t node = -1;
  };

  Entry& entry_for(const Node& node, const Type& result);
  ValueId simplify(const Node& node, const Type& result);
  ValueId simplify_partial_write(const Node& node);
  ValueId simplify_view(const Node& node, const Type& result);
  ValueId simplify_pointwise(const Node& node, const Type& result);

  Graph graph_;
  std::vector<Entry> table_;  // open addressing, at most half full
  std::unordered_set<ValueId> checked_;
  int32_t origin_ = -1;
  int32_t last_product_ = -1;
};

}  // namespace tarry::ir
