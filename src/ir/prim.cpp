#include "ir/prim.h"

#include <algorithm>
#include <array>
#include <climits>

namespace tarry::ir {
namespace {

using enum Family;
using enum Domain;

constexpr auto kPrims = std::to_array<PrimInfo>({
    {"input", Source, 0, 0},
    {"scalar", Source, 0, 0},
    {"constant", Source, 0, 0},
    {"undefined", Source, 0, 0},
    {"token", Source, 0, 0},
    {"view", Movement, 1, 2},
    {"write", Movement, 2, 3},
    {"bitcast", Movement, 1, 1},
    {"iota", Indexed, 0, 0},
    {"uniform", Indexed, 2, 2, Any, 50},
    {"gather", Indexed, 2, 2, Any, 6},
    {"convert", Pointwise, 1, 1},
    {"neg", Pointwise, 1, 1, Number},
    {"abs", Pointwise, 1, 1, Number},
    {"not", Pointwise, 1, 1, Bits},
    {"floor", Pointwise, 1, 1, Float},
    {"ceil", Pointwise, 1, 1, Float},
    {"trunc", Pointwise, 1, 1, Float},
    {"round", Pointwise, 1, 1, Float},
    {"sqrt", Pointwise, 1, 1, Float, 10},
    {"exp", Pointwise, 1, 1, Float, 20},
    {"log", Pointwise, 1, 1, Float, 20},
    {"tanh", Pointwise, 1, 1, Float, 20},
    {"erf", Pointwise, 1, 1, Float, 20},
    {"sin", Pointwise, 1, 1, Float, 20},
    {"cos", Pointwise, 1, 1, Float, 20},
    {"expm1", Pointwise, 1, 1, Float, 50},
    {"log1p", Pointwise, 1, 1, Float, 50},
    {"log2", Pointwise, 1, 1, Float, 50},
    {"log10", Pointwise, 1, 1, Float, 50},
    {"tan", Pointwise, 1, 1, Float, 50},
    {"asin", Pointwise, 1, 1, Float, 50},
    {"acos", Pointwise, 1, 1, Float, 50},
    {"atan", Pointwise, 1, 1, Float, 50},
    {"sinh", Pointwise, 1, 1, Float, 50},
    {"cosh", Pointwise, 1, 1, Float, 50},
    {"add", Pointwise, 2, 2, Number},
    {"sub", Pointwise, 2, 2, Number},
    {"mul", Pointwise, 2, 2, Number},
    {"div", Pointwise, 2, 2, Number, 6},
    {"rem", Pointwise, 2, 2, Number, 50},
    {"pow", Pointwise, 2, 2, Float, 80},
    {"atan2", Pointwise, 2, 2, Float, 80},
    {"max", Pointwise, 2, 2, Math},
    {"min", Pointwise, 2, 2, Math},
    {"and", Pointwise, 2, 2, Bits},
    {"or", Pointwise, 2, 2, Bits},
    {"xor", Pointwise, 2, 2, Bits},
    {"eq", Pointwise, 2, 2, Math},
    {"ne", Pointwise, 2, 2, Math},
    {"lt", Pointwise, 2, 2, Math},
    {"le", Pointwise, 2, 2, Math},
    {"select", Pointwise, 3, 3},
    {"fma", Pointwise, 3, 3, Float},
    {"reduce_sum", Reduction, 1, 1, Number},
    {"reduce_prod", Reduction, 1, 1, Number},
    {"reduce_max", Reduction, 1, 1, Math},
    {"reduce_min", Reduction, 1, 1, Math},
    {"matmul", Library, 2, 3},
    {"quantized_matmul", Library, 2, 8},
    {"grouped_matmul", Library, 3, 3},
    {"convolution", Library, 2, 3},
    {"convolution_backward", Library, 3, 3},
    {"attention", Library, 3, 4},
    {"ragged_attention", Library, 4, 6},
    {"attention_backward", Library, 6, 7},
    {"max_pool", Library, 1, 1},
    {"max_pool_backward", Library, 3, 3},
    {"sort", Library, 1, 1},
    {"mark_least", Library, 3, 3},
    {"fft", Library, 1, 1},
    {"cumsum", Library, 1, 1},
    {"scatter", Library, 3, 3},
    {"scatter_into", Library, 3, 7},
    {"normal", Library, 2, 2},
    {"shard", Library, 1, 1},
    {"loop", Effect, 0, INT_MAX},
    {"check", Effect, 2, 2},
    {"host_call", Effect, 0, INT_MAX},
    {"all_reduce", Effect, 1, 2},
    {"reduce_scatter", Effect, 1, 2},
    {"all_gather", Effect, 1, 2},
    {"all_to_all", Effect, 1, 2},
});
static_assert(kPrims.size() == static_cast<size_t>(Prim::AllToAll) + 1);

}  // namespace

const PrimInfo& info(Prim prim) { return kPrims[static_cast<size_t>(prim)]; }

std::optional<Prim> prim_named(std::string_view name) {
  const auto* const found = std::ranges::find(kPrims, name, &PrimInfo::name);
  return found == kPrims.end() ? std::nullopt
                               : std::optional(static_cast<Prim>(found - kPrims.begin()));
}

Prim combiner(Prim reduction) {
  switch (reduction) {
    case Prim::ReduceSum: return Prim::Add;
    case Prim::ReduceProd: return Prim::Mul;
    case Prim::ReduceMax: return Prim::Max;
    default: return Prim::Min;
  }
}

}  // namespace tarry::ir
