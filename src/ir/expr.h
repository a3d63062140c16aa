// Array notation for building graphs. Operands broadcast as in NumPy; dtypes never promote.
#pragma once

#include <initializer_list>
#include <vector>

#include "ir/builder.h"

namespace tarry::ir {

class Expr {
 public:
  Expr() = default;
  Expr(Builder& builder, ValueId id) : builder_(&builder), id_(id), type_(builder.type(id)) {}

  explicit operator bool() const { return builder_ != nullptr; }
  Builder& builder() const { return *builder_; }
  ValueId id() const { return id_; }
  const Type& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Dims& shape() const { return type_.shape; }
  int64_t size(int64_t dim) const { return type_.shape[dim < 0 ? dim + rank() : dim]; }
  int rank() const { return type_.rank(); }
  int64_t numel() const { return type_.numel(); }

  // A rank-0 constant of this dtype.
  Expr constant(double value) const;

  Expr to(DType dtype) const;
  Expr widen() const { return to(math_type(dtype())); }
  Expr reshape(const Dims& shape) const;
  Expr expand(const Dims& shape) const;
  // With extent 1 in the dimensions along which it is known only to repeat.
  Expr unexpanded() const;
  Expr permute(const Dims& order) const;
  Expr narrow(int64_t dim, int64_t start, int64_t length) const;
  // This one-dimensional value, laid along `dim` of an array of rank `rank`.
  Expr along(int64_t dim, int rank) const;

 private:
  Builder* builder_ = nullptr;
  ValueId id_ = kNoValue;
  Type type_;
};

// Throws std::invalid_argument if the shapes do not broadcast.
Dims broadcast_shapes(const Dims& a, const Dims& b);

Expr apply(Prim prim, std::initializer_list<Expr> operands);
// For primitives that are neither pointwise nor reductions. Null operands are left out.
std::vector<Expr> apply(Prim prim, const std::vector<Expr>& operands, std::vector<Type> results,
                        Dims attrs = {});

#define TARRY_UNARY(name, prim) \
  inline Expr name(const Expr& x) { return apply(Prim::prim, {x}); }
#define TARRY_BINARY(name, prim, ...)                                                         \
  inline Expr name(const Expr& a, const Expr& b) { return apply(Prim::prim, {__VA_ARGS__}); } \
  inline Expr name(const Expr& a, double b) { return name(a, a.constant(b)); }                \
  inline Expr name(double a, const Expr& b) { return name(b.constant(a), b); }

TARRY_UNARY(operator-, Neg)
TARRY_UNARY(operator~, Not)
TARRY_UNARY(abs, Abs)
TARRY_UNARY(floor, Floor)
TARRY_UNARY(trunc, Trunc)
TARRY_UNARY(sqrt, Sqrt)
TARRY_UNARY(exp, Exp)
TARRY_UNARY(expm1, Expm1)
TARRY_UNARY(log, Log)
TARRY_UNARY(log1p, Log1p)
TARRY_UNARY(tanh, Tanh)
TARRY_UNARY(erf, Erf)
TARRY_BINARY(operator+, Add, a, b)
TARRY_BINARY(operator-, Sub, a, b)
TARRY_BINARY(operator*, Mul, a, b)
TARRY_BINARY(operator/, Div, a, b)
TARRY_BINARY(operator%, Rem, a, b)
TARRY_BINARY(operator&, And, a, b)
TARRY_BINARY(operator|, Or, a, b)
TARRY_BINARY(operator^, Xor, a, b)
TARRY_BINARY(operator<, Lt, a, b)
TARRY_BINARY(operator<=, Le, a, b)
TARRY_BINARY(operator>, Lt, b, a)
TARRY_BINARY(operator>=, Le, b, a)
TARRY_BINARY(eq, Eq, a, b)
TARRY_BINARY(ne, Ne, a, b)
TARRY_BINARY(maximum, Max, a, b)
TARRY_BINARY(minimum, Min, a, b)
TARRY_BINARY(pow, Pow, a, b)

#undef TARRY_UNARY
#undef TARRY_BINARY

inline Expr isnan(const Expr& x) { return ne(x, x); }
inline Expr where(const Expr& c, const Expr& a, const Expr& b) {
  return apply(Prim::Select, {c, a, b});
}
inline Expr where(const Expr& c, const Expr& a, double b) { return where(c, a, a.constant(b)); }
inline Expr where(const Expr& c, double a, const Expr& b) { return where(c, b.constant(a), b); }
inline Expr sigmoid(const Expr& x) { return 1 / (1 + exp(-x)); }
// a * b + c, with one rounding for floats.
Expr fma(const Expr& a, const Expr& b, const Expr& c);

// The reduced dimensions stay, with extent 1.
Expr reduce(Prim prim, const Expr& x, Dims dims);
inline Expr sum(const Expr& x, const Dims& dims) { return reduce(Prim::ReduceSum, x, dims); }
Expr mean(const Expr& x, const Dims& dims);

// Of matrices, or of batches of them. `bias` may be null, and broadcasts.
Expr matmul(const Expr& a, const Expr& b, const Expr& bias = {});

// 0, 1, ... count - 1.
Expr iota(Builder& builder, int64_t count);
// `index` has the rank of `x`; the two broadcast except along `dim`.
Expr gather(const Expr& x, int64_t dim, const Expr& index);
// `index` broadcasts to `update`, which has the shape of `x` except along `dim`.
Expr scatter(const Expr& x, int64_t dim, const Expr& index, const Expr& update, Combine combine);
// `x` with `update` written along `dim` from `start`.
Expr paste(const Expr& x, int64_t dim, int64_t start, const Expr& update);
// Fails the program unless every element is true.
void check_all(const Expr& ok);

}  // namespace tarry::ir
