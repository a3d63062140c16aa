#include "ir/partition.h"

#include "support.h"

namespace tarry::ir {
namespace {

class Opaque final : public Callee {
 public:
  const std::string& name() const override { return name_; }

 private:
  std::string name_ = "opaque";
};

class PartitionTest : public GraphTest {
 protected:
  Expr on_host(const Expr& x, bool effectful = false) {
    Node node{Prim::HostCall, {x.id()}, {0}, std::make_shared<Opaque>()};
    std::vector<Type> types{x.type()};
    if (effectful) {
      node.operands.push_back(builder_.token());
      types.push_back({DType::Token, {}});
    }
    return {builder_, builder_.add(std::move(node), types)};
  }

  // Like "hDh", with a capital for the device.
  std::string outline(const std::vector<Expr>& outputs) {
    parts_ = partition(finish(outputs));
    std::string text;
    for (const Part& part : parts_) {
      verify(part.graph);
      text += part.host_node < 0 ? 'D' : 'h';
    }
    return text;
  }

  std::vector<Part> parts_;
};

TEST_F(PartitionTest, IndependentCallsShareOneGap) {
  const Expr x = input({4});
  const Expr a = on_host(x * 2) + 1;
  EXPECT_EQ(outline({a * on_host(x * 3) * on_host(x.reshape({2, 2})).reshape({4})}), "hDhhD");
}

TEST_F(PartitionTest, DeviceWorkWaitsForItsUsers) {
  const Expr x = input({4});
  const Expr early = exp(x);
  EXPECT_EQ(outline({early + on_host(-x)}), "DhD");
  EXPECT_EQ(count_of(parts_[2].graph, Prim::Exp), 1);
  EXPECT_EQ(parts_[0].outputs.size(), 1);
}

TEST_F(PartitionTest, EffectsKeepTheirOrder) {
  const Expr x = input({4});
  on_host(x, true);
  check_all(x > 0);
  on_host(x, true);
  EXPECT_EQ(outline({}), "hDh");
}

TEST_F(PartitionTest, AViewOfAnInputForTheHostIsCopiedOnce) {
  const Expr part = input({4}).narrow(0, 1, 2);
  EXPECT_EQ(outline({on_host(part) + part}), "DhD");
}

TEST_F(PartitionTest, AVeryLongChainIsCut) {
  const Expr start = input({4});
  Expr x = start;
  for (int i = 0; i < kLongestChain + 10; ++i) x = tanh(x) * start;
  EXPECT_EQ(outline({x}), "DDD");
}

TEST_F(PartitionTest, ChecksMakeASmallWriteConditionalAndNotTheWhole) {
  const Expr x = input({1000});
  const Expr update = input({2});
  check_all(update > 0);
  const Graph checked = finish({paste(x, 0, 5, update)});
  const auto first = std::ranges::find_if(checked.nodes, [](const Node& node) {
    return node.prim == Prim::Input && node.attrs[0] == 0;
  });
  const Graph graph = make_checks_an_output(checked, {first->result});
  verify(graph);
  EXPECT_EQ(count_of(graph, Prim::Check), 0);
  EXPECT_EQ(graph.producer(graph.outputs[0]).prim, Prim::Write);
  EXPECT_EQ(graph.type(graph.outputs[1]), (Type{DType::Bool, {}}));
}

}  // namespace
}  // namespace tarry::ir
