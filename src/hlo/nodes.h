// Translates the nodes of one graph, which is a program or the body of a loop.
#pragma once

#include <unordered_map>

#include "hlo/primitives.h"

namespace tarry::hlo {

class NodeTranslator {
 public:
  NodeTranslator(const ir::Graph& graph, Writer& writer);

  // Translates every node that has no array yet, and gives the outputs.
  Arrays run();
  // Of an integer, or the bits of a double.
  Array constant(ir::DType dtype, int64_t bits) const;

  Arrays arrays;  // by value; the caller gives those of the Inputs and Scalars

 private:
  // Writes that have so far filled an Undefined along one dimension.
  struct Pieces {
    Arrays parts;
    int64_t dim = -1;
    int64_t length = 0;
  };

  Arrays translate(const ir::Node& node);
  Array shift(const ir::Node& node) const;
  Array unexpanded(ir::ValueId value) const;
  Array concatenation(const ir::Node& write);
  void keep_apart_if_recomputed(const ir::Node& product, Arrays& operands);
  Arrays loop(const ir::Node& node, const Arrays& operands) const;

  const ir::Graph& graph_;
  Writer& writer_;
  std::vector<ir::ValueId> last_user_;  // by value: the first result of the last node that takes it
  std::unordered_map<ir::ValueId, Pieces> pieces_;
  std::unordered_multimap<ir::ValueId, const ir::Node*> products_;  // by their first operand
};

Array constrained(const Array& x, const ir::Sharding* sharding);

}  // namespace tarry::hlo
