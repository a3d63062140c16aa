// A program in SSA form: a flat list of nodes, each after the nodes that it uses.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/prim.h"
#include "ir/sharding.h"
#include "ir/strided.h"
#include "ir/type.h"

namespace tarry::ir {

using ValueId = int32_t;
inline constexpr ValueId kNoValue = -1;
using ValueIds = SmallVector<ValueId, 4>;

// What a HostCall calls, or a Loop repeats. See runtime/backend.h and loop.h.
class Callee {
 public:
  virtual ~Callee() = default;
  virtual const std::string& name() const = 0;
  virtual bool can_fail() const { return true; }
  // The bytes of its storage that an operand covers, if it starts `offset` elements in.
  virtual std::optional<Strided> bytes_of(int /*operand*/, int64_t /*offset*/) const { return {}; }
};

struct Node {
  Prim prim = Prim::Undefined;
  ValueIds operands;
  Dims attrs;
  std::shared_ptr<const Callee> callee;
  int32_t origin = -1;        // the recorded op that it came from
  ValueId result = kNoValue;  // results are numbered consecutively from here
  int32_t result_count = 1;

  Family family() const { return info(prim).family; }
  bool can_fail() const { return family() == Family::Effect && (!callee || callee->can_fail()); }
};

// Whether it is either pass of attention, with a mask as its last operand.
inline bool has_mask(const Node& node) {
  return (node.prim == Prim::Attention || node.prim == Prim::AttentionBackward) &&
         std::ssize(node.operands) == info(node.prim).max_operands;
}

struct Value {
  Type type;
  int32_t node = 0;
};

// An extent this small is unrolled rather than looped over.
inline constexpr int64_t kTinyExtent = 4;

// Whether a graph stands for a family, whose other members are to need no code of their own.
enum class Sizes : uint8_t {
  Fixed,
  Varying,
  VaryingAndTiny,  // some tiny extents are accidents of one call, so none is to be unrolled
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<Value> values;
  std::vector<ValueId> outputs;
  ValueId token = kNoValue;  // the last effect; a root, like the outputs

  Sizes sizes = Sizes::Fixed;
  Placement placement;

  const Type& type(ValueId value) const { return values[value].type; }
  const Node& producer(ValueId value) const { return nodes[values[value].node]; }
  std::vector<Type> result_types(const Node& node) const;

  // Adds `node` as it is, and returns its first result.
  ValueId append(Node node, std::span<const Type> results);

  // The positions that a View reads or a Write replaces, before any shift.
  Strided region(const Node& node) const;
  // The run-time part of that region's offset, or kNoValue.
  static ValueId shift(const Node& node);
  // Which runtime scalar a Scalar is. Gives -1 for kNoValue.
  int scalar_of(ValueId scalar) const {
    return scalar == kNoValue ? -1 : static_cast<int>(producer(scalar).attrs[0]);
  }
  // Whether `node` leaves its operand's bytes as they are.
  bool is_alias(const Node& node) const;
  // The value that holds the bytes of `value`, past any aliases.
  ValueId strip_aliases(ValueId value) const;
  // The value that holds them, past any views.
  ValueId strip_views(ValueId value) const;
  // Whether result `index` is an update that would be far quicker in place than on a copy.
  bool updates_small_part(const Node& node, int index = 0) const;
  // The operand of which result `index` is an updated version, or -1.
  static int tied_operand(const Node& node, int index);
};

}  // namespace tarry::ir
