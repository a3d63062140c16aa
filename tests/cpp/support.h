#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "ir/expr.h"
#include "ir/passes.h"

namespace tarry {

// A graph under construction.
class GraphTest : public testing::Test {
 protected:
  ir::Expr input(ir::Dims shape, ir::DType dtype = ir::DType::F32) {
    return {builder_, builder_.add(ir::Prim::Input, {}, {dtype, std::move(shape)}, {inputs_++})};
  }

  ir::ValueId scalar(int64_t index) {
    return builder_.add(ir::Prim::Scalar, {}, {ir::DType::I64, {}}, {index});
  }

  ir::Graph finish(const std::vector<ir::Expr>& outputs) {
    std::vector<ir::ValueId> ids;
    for (const ir::Expr& output : outputs) ids.push_back(output.id());
    ir::Graph graph = ir::hoist_failures(ir::remove_dead_code(std::move(builder_).finish(ids)));
    ir::verify(graph);
    return graph;
  }

  ir::Builder builder_;
  int64_t inputs_ = 0;
};

inline int64_t count_of(const ir::Graph& graph, ir::Prim prim) {
  return std::ranges::count(graph.nodes, prim, &ir::Node::prim);
}

}  // namespace tarry
