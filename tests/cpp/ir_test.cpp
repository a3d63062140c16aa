#include "ir/text.h"
#include "support.h"

namespace tarry::ir {
namespace {

using IrTest = GraphTest;

TEST_F(IrTest, CommonSubexpressionsAreOneNode) {
  const Expr x = input({4});
  EXPECT_EQ(exp(x * x).id(), exp(x * x).id());
  EXPECT_NE((x * 2).id(), (x * 3).id());
}

TEST_F(IrTest, ViewsCompose) {
  const Expr x = input({2, 3, 4});
  EXPECT_EQ(x.permute({2, 0, 1}).permute({1, 2, 0}).id(), x.id());
  EXPECT_EQ(count_of(finish({x.reshape({6, 4}).narrow(0, 1, 3).permute({1, 0})}), Prim::View), 1);
}

TEST_F(IrTest, ExactIdentitiesAreSimplified) {
  const Expr x = input({4});
  const Expr i = input({4}, DType::I32);
  for (const Expr& same :
       {x * 1, x / 1, x - 0, -(-x), x.to(DType::F64).to(DType::F32), where(x > 0, x, x)}) {
    EXPECT_EQ(same.id(), x.id());
  }
  EXPECT_EQ((i + 0).id(), i.id());
}

TEST_F(IrTest, InexactIdentitiesAreNot) {
  const Expr x = input({4});
  for (const Expr& other : {x + 0, x - -0.0, x.to(DType::BF16).to(DType::F32), sum(x, {})}) {
    EXPECT_NE(other.id(), x.id());
  }
  EXPECT_EQ(count_of(finish({x * 0}), Prim::Mul), 1);
}

TEST_F(IrTest, AWriteOfEverythingIsItsUpdate) {
  const Expr update = input({2, 3});
  EXPECT_EQ(paste(input({2, 3}), 0, 0, update).id(), update.id());
}

TEST_F(IrTest, DeadCodeGoesButEffectsStay) {
  const Expr x = input({4});
  exp(x);
  check_all(x > 0);
  check_all(x > 0);
  const Graph graph = finish({});
  EXPECT_EQ(count_of(graph, Prim::Exp), 0);
  EXPECT_EQ(count_of(graph, Prim::Check), 1);
}

TEST_F(IrTest, ChecksMoveAheadOfWhatTheyDoNotNeed) {
  const Expr y = exp(input({4}));
  check_all(input({4}) > 0);
  EXPECT_EQ(finish({y}).nodes.back().prim, Prim::Exp);
}

TEST_F(IrTest, PrintsOneNodeALine) {
  EXPECT_EQ(to_string(finish({sum(input({2, 3}) * 0.5, {1})})),
            "%0: f32[2,3] = input [0]\n"
            "%1: f32[] = constant [0.5]\n"
            "%2: f32[2,3] = mul(%0, %1)\n"
            "%3: f32[2,1] = reduce_sum(%2) [1]\n"
            "return %3\n");
}

TEST_F(IrTest, TheVerifierRefusesMixedDtypes) {
  EXPECT_THROW(finish({input({4}) + input({4}, DType::F64)}), InternalError);
}

TEST_F(IrTest, TheVerifierRefusesAViewPastTheEnd) {
  const ValueId view = builder_.view(input({4}).id(), {{3}, {2}});
  EXPECT_THROW(finish({{builder_, view}}), InternalError);
}

TEST_F(IrTest, TheVerifierRefusesAForkedToken) {
  const ValueId start = builder_.token();
  for (int i = 0; i < 2; ++i)
    builder_.add(Prim::Check, {start, input({}, DType::Bool).id()}, {DType::Token, {}});
  EXPECT_THROW(verify(builder_.graph()), InternalError);
}

}  // namespace
}  // namespace tarry::ir
