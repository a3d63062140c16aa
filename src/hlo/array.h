// Array notation for XLA's operations. Operands of rank 0 broadcast; nothing else does.
#pragma once

#include <functional>
#include <map>
#include <string_view>

#include "hlo/module.h"

namespace tarry::hlo {

class Writer;

class Array {
 public:
  Array() = default;
  Array(Writer& writer, Ref ref);

  explicit operator bool() const { return writer_ != nullptr; }
  Writer& writer() const { return *writer_; }
  Ref ref() const { return ref_; }
  const Shape& shape() const { return shape_; }
  Element element() const { return shape_.element; }
  const Dims& dims() const { return shape_.dims; }
  int64_t size(int64_t dim) const { return dims()[dim < 0 ? dim + rank() : dim]; }
  int rank() const { return static_cast<int>(dims().size()); }
  int64_t numel() const { return ir::product(dims()); }

  // A rank-0 constant of this type.
  Array constant(double value) const;
  Array to(Element element) const;
  Array bitcast(const Shape& shape) const;
  Array reshape(const Dims& dims) const;
  // As in NumPy.
  Array expand(const Dims& dims) const;
  Array permute(const Dims& order) const;
  Array reverse(const Dims& dims) const;
  Array slice(const Dims& starts, const Dims& sizes) const;
  Array narrow(int64_t dim, int64_t start, int64_t length) const;
  // Likewise from a run-time `start`, and with such a part replaced.
  Array narrow(int64_t dim, const Array& start, int64_t length) const;
  Array paste(int64_t dim, const Array& start, const Array& update) const;
  // With zeros after it, up to `length`.
  Array lengthen(int64_t dim, int64_t length) const;
  // Whole on every device along `dims`. The partitioner may shard the other dimensions.
  Array unsharded(const Dims& dims) const;
  // Likewise along those of `dims` that it could cut into unequal shards.
  Array evenly_sharded(Dims dims) const;
  // An operation on this alone.
  Array apply(Op op, Shape result, std::vector<Dims> lists = {}, std::string word = {}) const;

 private:
  Writer* writer_ = nullptr;
  Ref ref_;
  Shape shape_;
};

using Arrays = std::vector<Array>;

class Writer {
 public:
  Writer(Module& module, Computation& computation) : module_(module), computation_(computation) {}

  const Instruction& producer(const Array& x) const {
    return computation_.instructions[x.ref().instruction];
  }
  const Module& module() const { return module_; }
  const Computation& computation() const { return computation_; }

  Arrays add(Instruction instruction, const Arrays& operands);
  Array add(Op op, Shape result, const Arrays& operands, std::vector<Dims> lists = {},
            std::string word = {}, int body = -1);
  Array parameter(Shape shape, const ir::Sharding* sharding = nullptr);
  Array integer(Element element, int64_t value);
  Array real(Element element, double value);
  Array iota(const Shape& shape, int64_t dim);

  // A computation on scalars, for an operation to apply. Those of one `name` and types are shared.
  int body(std::string_view name, const std::vector<Element>& parameters,
           const std::function<Arrays(const Arrays&)>& compute);
  // Replaces `state` by `next(i, state)`, for each s32 `i` below `count`. What `next` is given
  // belongs to another writer, and it may use no other array.
  Arrays loop(int64_t count, const Arrays& state,
              const std::function<Arrays(const Array&, const Arrays&)>& next);
  // Sets the results, and drops what they and the roots do not need.
  void finish(const Arrays& results);

  int origin = -1;

 private:
  Computation computation_of(const std::vector<Shape>& parameters,
                             const std::function<Arrays(const Arrays&)>& compute);

  Module& module_;
  Computation& computation_;
  int parameters_ = 0;
  std::map<std::pair<Element, int64_t>, Array> constants_;
  std::map<std::pair<std::string, std::vector<Element>>, int> bodies_;
};

Array elementwise(std::string_view name, Arrays operands);
Array concatenate(const Arrays& parts, int64_t dim);
Array compare(std::string_view direction, const Array& a, const Array& b);
Array where(const Array& condition, const Array& a, const Array& b);
inline Array where(const Array& c, const Array& a, double b) { return where(c, a, a.constant(b)); }
inline Array where(const Array& c, double a, const Array& b) { return where(c, b.constant(a), b); }
inline Array isnan(const Array& x) { return compare("NE", x, x); }
// The reduced dimensions stay, with extent 1.
Array reduce(std::string_view name, const Array& x, const Array& identity, const Dims& dims);
inline Array sum(const Array& x, const Dims& dims) { return reduce("add", x, x.constant(0), dims); }
// The computation that applies one elementwise operation to two scalars.
int combining(std::string_view name, const Array& like);

#define TARRY_UNARY(function, name) \
  inline Array function(const Array& x) { return elementwise(name, {x}); }
#define TARRY_BINARY(function, ...)                                                      \
  inline Array function(const Array& a, const Array& b) { return __VA_ARGS__; }          \
  inline Array function(const Array& a, double b) { return function(a, a.constant(b)); } \
  inline Array function(double a, const Array& b) { return function(b.constant(a), b); }

TARRY_UNARY(operator-, "negate")
TARRY_UNARY(abs, "abs")
TARRY_UNARY(exp, "exponential")
TARRY_UNARY(log, "log")
TARRY_UNARY(sqrt, "sqrt")
TARRY_BINARY(operator+, elementwise("add", {a, b}))
TARRY_BINARY(operator-, elementwise("subtract", {a, b}))
TARRY_BINARY(operator*, elementwise("multiply", {a, b}))
TARRY_BINARY(operator/, elementwise("divide", {a, b}))
TARRY_BINARY(operator&, elementwise("and", {a, b}))
TARRY_BINARY(operator|, elementwise("or", {a, b}))
TARRY_BINARY(operator^, elementwise("xor", {a, b}))
TARRY_BINARY(operator>>, elementwise("shift_right_logical", {a, b}))
TARRY_BINARY(operator<<, elementwise("shift_left", {a, b}))
TARRY_BINARY(operator<, compare("LT", a, b))
TARRY_BINARY(operator>, compare("GT", a, b))
TARRY_BINARY(eq, compare("EQ", a, b))

#undef TARRY_UNARY
#undef TARRY_BINARY

}  // namespace tarry::hlo
