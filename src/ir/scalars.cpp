#include "ir/scalars.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace tarry::ir {
namespace {

// Nothing for a primitive that is left to the device.
std::optional<double> compute(Prim prim, double a, double b, double c) {
  switch (prim) {
    case Prim::Neg: return -a;
    case Prim::Abs: return std::abs(a);
    case Prim::Sqrt: return std::sqrt(a);
    case Prim::Exp: return std::exp(a);
    case Prim::Log: return std::log(a);
    case Prim::Add: return a + b;
    case Prim::Sub: return a - b;
    case Prim::Mul: return a * b;
    case Prim::Div: return a / b;
    case Prim::Pow: return std::pow(a, b);
    case Prim::Max: return b > a || std::isnan(b) ? b : a;
    case Prim::Min: return b < a || std::isnan(b) ? b : a;
    case Prim::Eq: return a == b;
    case Prim::Ne: return a != b;
    case Prim::Lt: return a < b;
    case Prim::Le: return a <= b;
    case Prim::Select: return a != 0 ? b : c;
    case Prim::Fma: return std::fma(a, b, c);
    default: return {};
  }
}

bool is_of_doubles(Prim prim, DType from, DType to) {
  if (prim != Prim::Convert) return from == DType::F64 && compute(prim, 0, 0, 0);
  return from == DType::F64 ? is_float(to) || to == DType::Bool || to == DType::I64
                            : to == DType::F64 && !is_half(from);
}

// It saturates, as XLA's conversion does.
int64_t to_integer(double value) {
  if (std::abs(value) < 0x1p63) return static_cast<int64_t>(value);
  return std::isnan(value) ? 0 : value > 0 ? INT64_MAX : INT64_MIN;
}

}  // namespace

HostScalars::HostScalars(const Graph& graph) : places_(graph.values.size(), -1) {
  for (const Node& node : graph.nodes) {
    const bool is_source = node.prim == Prim::Scalar || node.prim == Prim::Constant;
    if (!is_source && node.family() != Family::Pointwise) continue;
    const DType to = graph.type(node.result).dtype;
    Operation operation{node.prim, is_source ? to : graph.type(node.operands.back()).dtype, to};
    if (is_source) {
      operation.attribute = node.attrs[0];
      operation.depends_on_scalars = node.prim == Prim::Scalar;
    } else if (graph.type(node.result).rank() > 0 ||
               !is_of_doubles(node.prim, operation.from, to) ||
               std::ranges::any_of(node.operands, [&](ValueId x) { return places_[x] < 0; })) {
      continue;
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      operation.operands.at(i) = places_[node.operands[i]];
      operation.depends_on_scalars |= operations_[operation.operands.at(i)].depends_on_scalars;
    }
    places_[node.result] = static_cast<int>(operations_.size());
    operations_.push_back(operation);
  }
}

std::vector<int64_t> HostScalars::evaluate(std::span<const int64_t> runtime_scalars) const {
  std::vector<int64_t> values(operations_.size());
  for (size_t n = 0; n < operations_.size(); ++n) {
    const Operation& operation = operations_[n];
    if (operation.depends_on_scalars && runtime_scalars.empty()) continue;
    if (operation.prim == Prim::Scalar || operation.prim == Prim::Constant) {
      values[n] = operation.prim == Prim::Scalar ? runtime_scalars[operation.attribute]
                                                 : operation.attribute;
      continue;
    }
    const auto operand = [&](size_t i) {
      const int place = operation.operands.at(i);
      return is_float(operations_[place].to) ? std::bit_cast<double>(values[place])
                                             : static_cast<double>(values[place]);
    };
    double value = compute(operation.prim, operand(0), operand(1), operand(2)).value_or(operand(0));
    if (!is_float(operation.to)) {
      values[n] = operation.to == DType::Bool ? int64_t{value != 0} : to_integer(value);
      continue;
    }
    if (operation.to != DType::F64) value = static_cast<float>(value);
    values[n] = std::bit_cast<int64_t>(value);
  }
  return values;
}

}  // namespace tarry::ir
