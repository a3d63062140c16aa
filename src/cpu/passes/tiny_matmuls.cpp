#include "cpu/passes/passes.h"

#include "cpu/passes/rewrite.h"
#include "ir/choices.h"

namespace tarry::cpu {
namespace {

using ir::Expr;

// In one matmul: those of two 8 x 8 matrices.
constexpr int64_t kMaxMultiplications = 512;
// Fewer would not repay the compiling of a kernel.
constexpr int64_t kMinMatrices = 128;

}  // namespace

ir::Graph loop_tiny_matmuls(ir::Graph graph) {
  const auto applies = [&](const ir::Node& node) {
    if (node.prim != ir::Prim::Matmul) return false;
    const ir::Type& a = graph.type(node.operands[0]);
    const int64_t columns = graph.type(node.result).shape.back();
    return a.rank() == 3 && ir::choose(a.shape[0] >= kMinMatrices &&
                                       (a.shape[2] == 1 ||
                                        a.shape[1] * a.shape[2] * columns <= kMaxMultiplications));
  };
  return rewrite(graph, applies, [&](const ir::Node& node, const std::vector<Expr>& x) {
    const ir::Type& type = graph.type(node.result);
    const Expr left = x[0].widen().reshape({x[0].size(0), x[0].size(1), x[0].size(2), 1});
    const Expr right = x[1].widen().reshape({x[1].size(0), 1, x[1].size(1), x[1].size(2)});
    const Expr product = sum(left * right, {2}).reshape(type.shape);
    return std::vector{(x.size() == 3 ? product + x[2].widen() : product).to(type.dtype)};
  });
}

}  // namespace tarry::cpu
