// Fusion and the memory plan. The Python tests run the kernels.
#include "cpu/fusion/kernel.h"
#include "cpu/fusion/memory_plan.h"
#include "cpu/passes/passes.h"
#include "support.h"

namespace tarry::cpu {
namespace {

using ir::Expr;
using ir::Prim;

class EngineTest : public GraphTest {
 protected:
  void plan(const std::vector<Expr>& outputs, bool donatable = true) {
    graph_ = reshape_reductions(finish(outputs));
    steps_ = fuse(graph_);
    plan_ = plan_memory(graph_, steps_, std::vector<bool>(inputs_, donatable));
  }

  int64_t nests() const {
    return std::ranges::count_if(steps_,
                                 [](const ScheduledStep& step) { return step.nest.has_value(); });
  }

  bool is_in_place(size_t output) const {
    return plan_.allocations[plan_.allocation_of[graph_.outputs[output]]].kind == Allocation::Input;
  }

  Expr product(const Expr& a, const Expr& b) {
    return apply(Prim::Matmul, {a, b}, {{a.dtype(), {a.size(0), b.size(1)}}})[0];
  }

  // x[at 0] = -x[at 1], for regions of `length` elements.
  Expr shifted_update(const Expr& x, int64_t length) {
    const ir::Strided region{{length}, {1}};
    const Expr source(builder_, builder_.view(x.id(), region, scalar(1)));
    return {builder_, builder_.write(x.id(), (-source).id(), region, scalar(0))};
  }

  ir::Graph graph_;
  std::vector<ScheduledStep> steps_;
  MemoryPlan plan_;
};

TEST_F(EngineTest, ANormAndItsStatisticsAreOneNest) {
  const Expr x = input({64, 100}) + input({100});
  const Expr centre = mean(x, {1});
  const Expr scale = 1 / sqrt(mean((x - centre) * (x - centre), {1}));
  plan({x, (x - centre) * scale, centre, scale});
  EXPECT_EQ(nests(), 1);
  EXPECT_EQ(plan_.arena_bytes, 0);
}

TEST_F(EngineTest, AllPairsNeedNoMemoryForThePairs) {
  const Expr p = input({512, 3});
  const Expr offset = p.reshape({1, 512, 3}) - p.reshape({512, 1, 3});
  plan({sum(offset / sqrt(sum(offset * offset, {2})), {1})});
  EXPECT_EQ(nests(), 1);
}

TEST_F(EngineTest, ACostlyValueIsNotRepeatedAlongRows) {
  plan({input({500, 500}) + exp(input({500}))});
  EXPECT_EQ(nests(), 2);
}

TEST_F(EngineTest, ReductionsAlongBothAxesAreSeparate) {
  const Expr x = input({300, 200});
  plan({x - sum(x, {0}) - sum(x, {1})});
  EXPECT_EQ(nests(), 2);
}

TEST_F(EngineTest, AnOptimizerIsOnePassInPlace) {
  const Expr grad = input({1000});
  const Expr m = input({1000}) * 0.9 + grad;
  const Expr v = input({1000}) * 0.9 + grad * grad;
  plan({input({1000}) - m / sqrt(v), m, v});
  EXPECT_EQ(nests(), 1);
  EXPECT_TRUE(is_in_place(0) && is_in_place(1) && is_in_place(2));
}

TEST_F(EngineTest, OnlyDonatableInputsAreOverwritten) {
  plan({input({8}) + 1}, false);
  EXPECT_FALSE(is_in_place(0));
}

TEST_F(EngineTest, ATransposeIsNotInPlace) {
  plan({input({8, 8}).permute({1, 0}) + 1});
  EXPECT_FALSE(is_in_place(0));
}

TEST_F(EngineTest, NoInputIsOverwrittenBeforeACheck) {
  const Expr checked = input({8}) + 1;
  const Expr unchecked = input({8}) + 1;
  check_all(checked > 0);
  plan({checked, unchecked});
  EXPECT_FALSE(is_in_place(0));
  EXPECT_TRUE(is_in_place(1));
}

TEST_F(EngineTest, ASmallWriteThatReadsItsTargetIsStaged) {
  plan({shifted_update(input({1000}), 10)});
  EXPECT_TRUE(is_in_place(0));
  EXPECT_GE(plan_.staging[0], 0);
}

TEST_F(EngineTest, ALargeWriteThatReadsItsTargetMoves) {
  plan({shifted_update(input({1000}), 990)});
  EXPECT_FALSE(is_in_place(0));
  EXPECT_EQ(plan_.staging[0], -1);
}

TEST_F(EngineTest, TheArenaIsReused) {
  const Expr weight = input({32, 32});
  Expr x = input({32, 32});
  for (int layer = 0; layer < 10; ++layer) x = tanh(product(x, weight));
  plan({x}, false);
  EXPECT_EQ(plan_.arena_bytes, 2 * x.type().bytes());
}

TEST_F(EngineTest, NestsOfDifferentSizesShareAKernel) {
  plan({mean(exp(input({40, 100})), {1}), mean(exp(input({77, 333})), {1})});
  ASSERT_EQ(steps_.size(), 2);
  const auto key = [&](size_t s) {
    return make_kernel(graph_, *steps_[s].nest, false, {}).first.key();
  };
  EXPECT_EQ(key(0), key(1));
}

}  // namespace
}  // namespace tarry::cpu
