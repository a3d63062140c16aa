#include "cpu/passes/passes.h"

#include "ir/library.h"
#include "support.h"

namespace tarry::cpu {
namespace {

using ir::Expr;
using ir::Prim;

class LayoutsTest : public GraphTest {
 protected:
  Expr convolved(const Expr& x) {
    const ir::WindowAttrs w{
        .stride = {1, 1}, .padding = {1, 1}, .dilation = {1, 1}, .output_padding = {0, 0}};
    return apply(Prim::Convolution, {x, input({x.size(1), x.size(1), 3, 3})}, {x.type()},
                 w.pack())[0];
  }

  // For each convolution, whether it leaves its channels last.
  std::vector<bool> choices(const std::vector<Expr>& outputs) {
    const ir::Graph graph = carry_channels_last(finish(outputs));
    ir::verify(graph);
    std::vector<bool> all;
    for (const ir::Node& node : graph.nodes) {
      if (node.prim == Prim::Convolution)
        all.push_back(ir::WindowAttrs::unpack(node.attrs).channels_last);
    }
    return all;
  }
};

TEST_F(LayoutsTest, ChannelsStayLastBetweenConvolutions) {
  const Expr x = convolved(input({2, 32, 20, 20}));
  const Expr y = maximum(convolved(x * input({1, 32, 1, 1})) + x, 0);
  EXPECT_EQ(choices({convolved(y)}), (std::vector{true, true, false}));
}

TEST_F(LayoutsTest, AnImageThatIsAnOutputIsNotPermuted) {
  const Expr x = convolved(input({2, 32, 20, 20}));
  EXPECT_EQ(choices({x, convolved(tanh(x))}), (std::vector{false, false}));
}

TEST_F(LayoutsTest, SmallGroupsOfChannelsAreNotPermuted) {
  const Expr groups = convolved(input({2, 32, 20, 20})).reshape({2, 8, 4, 400});
  const Expr centred = groups - mean(groups, {2, 3});
  EXPECT_EQ(choices({convolved(centred.reshape({2, 32, 20, 20}))}), (std::vector{false, false}));
}

}  // namespace
}  // namespace tarry::cpu
