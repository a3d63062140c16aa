// How an ATen op becomes primitives.
//
// A lowering runs once for each signature. It covers the calls that it is sure of and declines the
// rest, valid or not, which then go to ATen's own kernel: so it needs no error messages.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "aten/record/signature.h"
#include "ir/expr.h"

namespace tarry::aten {

using ir::Dims;
using ir::DType;
using ir::Expr;
using ir::Prim;

struct Declined : std::exception {};

inline void require(bool condition) {
  if (!condition) throw Declined();
}

// Declines a dtype that the IR lacks.
DType known(at::ScalarType dtype);

// What to compute in where eager's CPU kernel uses doubles: those are slow on a GPU, and a TPU has
// none.
DType accurate_type(DType dtype);

// Those of `empty_like`.
Dims strides_like(const at::Tensor& x);

// One call being lowered. Arguments go by their place in the schema.
class Call {
 public:
  Call(const Arguments& arguments, Signature& signature)
      : arguments_(arguments), signature_(signature) {}

  const Arguments& arguments() const { return arguments_; }
  ir::Builder& builder() { return builder_; }

  // A fixed argument. A number is fixed only if the rule lists it as specialised.
  const c10::IValue& operator[](int i) const;
  // False for None and for an undefined tensor.
  bool has(int i) const;
  // Whether it is a number, or a rank-0 tensor on the host.
  bool is_scalar(int i) const;
  // A dimension of an array of rank `rank`, made positive.
  int64_t dim(int i, int rank) const;

  // For its dtype, sizes and strides only.
  const at::Tensor& meta(int i) const { return arguments_.values[i].toTensor(); }
  // Declines an empty tensor, and gives a null Expr for None.
  Expr tensor(int i);
  // The same, with extent 1 where it is expanded.
  Expr distinct(int i);
  // All the memory from a tensor's first element to its last. The lowering must then use nothing
  // else of it, and if it writes the tensor, it writes all of this.
  Expr memory(int i);
  // A complex tensor, as pairs in a last dimension.
  Expr pairs(int i);
  // Any operand, by its number among the tensors.
  Expr operand(int index);
  // With a null Expr for each element that is None or empty.
  std::vector<Expr> tensors(int i);
  // A run-time number. Values that `dtype` cannot hold are left to eager.
  Expr number(int i, DType dtype);
  // Leaves to eager the calls in which this scalar is zero as a `dtype`.
  void require_nonzero(int i, DType dtype);
  void require_not_negative(int i);

  Expr constant(DType dtype, double value) { return {builder_, builder_.constant(dtype, value)}; }

  // The strides of the argument that the next result goes to, if it has this shape.
  std::optional<Dims> destination_strides(const Dims& shape) const;
  // The next return value. For an in-place or `out` variant it is written to that argument.
  void result(const Expr& value);
  void result(const Expr& value, const Dims& strides);
  // `value` has its dimensions in `order`, which becomes the result's order in memory.
  void result_in_order(const Expr& value, const Dims& order);
  // In the given layout, which for pairs is that of complex numbers.
  void result(const Expr& value, const Meta& natural);
  void empty_result(DType dtype);
  void undefined_result() { signature_.returns.at(next_return_++).results = {-1}; }
  // Writes an argument that is not returned.
  void update(int i, const Expr& value) { updates_[item(i).index] = value.id(); }

  // Writes one element of a list.
  void update(int i, size_t element, const Expr& value) {
    updates_[(&item(i))[1 + element].index] = value.id();
  }

  void finish() &&;

 private:
  const Item& item(int i) const { return arguments_.items[arguments_.first_item[i]]; }
  Expr scalar(const Item& item);

  const Arguments& arguments_;
  Signature& signature_;
  ir::Builder builder_;
  size_t next_return_ = 0;
  std::map<int, ir::ValueId> updates_;  // by operand
  std::vector<ir::ValueId> results_;
};

struct Rule {
  std::function<void(Call&)> lower;
  std::vector<std::string> specialised;  // the numbers that are part of the signature, or "*"
  // If set, it says for which calls an `alpha` of 1 is part of the signature.
  bool (*drops_unit_alpha)(std::span<const c10::IValue> arguments) = nullptr;
  bool elementwise = false;
  bool probes = false;                      // whether lowering runs the op's kernel
  std::optional<c10::OperatorHandle> base;  // the op that it was added for
};

class Rules {
 public:
  using Family = void (*)(Rules&);

  explicit Rules(std::span<const Family> families);

  // Covers `name`, such as "add.Tensor", and its in-place and `out` variants.
  void add(const std::string& name, Rule rule);
  void add(const std::string& name, std::function<void(Call&)> lower) {
    add(name, Rule{std::move(lower)});
  }
  const Rule* find(const c10::OperatorName& name) const;

 private:
  std::unordered_multimap<std::string, c10::OperatorHandle> overloads_;
  std::unordered_map<c10::OperatorName, Rule> rules_;
};

// Fills the table, once. Each family adds the rules of some related ops.
void install_rules(std::span<const Rules::Family> families);
const Rule* find_rule(const c10::OperatorName& name);
// Null if the op has no rule or its rule declines.
std::shared_ptr<Signature> try_lowering(const Arguments& arguments);

}  // namespace tarry::aten
