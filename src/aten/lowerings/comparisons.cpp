// Comparisons, logic and selection.
#include <cmath>

#include "aten/lowerings/elementwise.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

using X = const Operands&;

Expr truth(X x, int i) { return x.as(i, DType::Bool); }

Expr clamp(X x) {
  const Expr above = x.call().has(1) ? maximum(x[0], x[1]) : x[0];
  return x.call().has(2) ? minimum(above, x[2]) : above;
}

Expr masked_fill(X x) {
  require(x.call().arguments().values[2].isScalar() || x.call().meta(2).dim() == 0);
  const Expr value = x.call().is_scalar(2) ? x.call().number(2, x.dtype()) : x.as(2, x.dtype());
  return where(truth(x, 1), value, x.as(0, x.dtype()));
}

}  // namespace

void add_comparisons(Rules& rules) {
  const auto compare = [&](const std::string& name, const Formula& formula) {
    for (const char* overload : {".Tensor", ".Scalar"}) {
      rules.add(name + overload, elementwise(formula, ComputeIn::Promoted));
    }
  };
  compare("eq", [](X x) { return eq(x[0], x[1]); });
  compare("ne", [](X x) { return ne(x[0], x[1]); });
  compare("lt", [](X x) { return x[0] < x[1]; });
  compare("le", [](X x) { return x[0] <= x[1]; });
  compare("gt", [](X x) { return x[0] > x[1]; });
  compare("ge", [](X x) { return x[0] >= x[1]; });

  rules.add("isnan", elementwise([](X x) { return isnan(x[0]); }, ComputeIn::First));
  for (const auto& [name, infinity] :
       {std::pair{"isposinf", kInfinity}, {"isneginf", -kInfinity}}) {
    const auto formula = [infinity = infinity](X x) {
      return is_float(x.dtype()) ? eq(x[0], infinity) : x.call().constant(DType::Bool, 0);
    };
    rules.add(name, elementwise(formula, ComputeIn::First));
  }

  for (Prim prim : {Prim::And, Prim::Or, Prim::Xor}) {
    const std::string name(info(prim).name);
    rules.add("logical_" + name,
              elementwise([prim](X x) { return apply(prim, {truth(x, 0), truth(x, 1)}); }));
    rules.add("bitwise_" + name + ".Tensor",
              elementwise([prim](X x) { return apply(prim, {x[0], x[1]}); }));
  }
  rules.add("logical_not", elementwise([](X x) { return ~truth(x, 0); }));
  rules.add("bitwise_not", elementwise([](X x) { return ~x[0]; }));

  for (const char* name : {"maximum", "clamp_min", "clamp_min.Tensor"}) {
    rules.add(name, elementwise([](X x) { return maximum(x[0], x[1]); }));
  }
  for (const char* name : {"minimum", "clamp_max", "clamp_max.Tensor"}) {
    rules.add(name, elementwise([](X x) { return minimum(x[0], x[1]); }));
  }
  for (const Prim prim : {Prim::Max, Prim::Min}) {
    rules.add(concat('f', info(prim).name), elementwise([prim](X x) {
                return where(isnan(x[0]), x[1],
                             where(isnan(x[1]), x[0], apply(prim, {x[0], x[1]})));
              }));
  }
  rules.add("clamp", elementwise(clamp));
  rules.add("clamp.Tensor", elementwise(clamp));
  rules.add("where.self", elementwise([](X x) {
              return where(truth(x, 0), x.as(1, x.dtype()), x.as(2, x.dtype()));
            }));
  rules.add("masked_fill_.Scalar", elementwise(masked_fill));
  rules.add("masked_fill_.Tensor", elementwise(masked_fill));
}

}  // namespace tarry::aten
