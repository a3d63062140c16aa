// The verifier of steps must refuse each kind of fault. The Python tests run it on real programs.
#include <gtest/gtest.h>

#include "cpu/steps/inspect.h"

namespace tarry::cpu {
namespace {

class StepsTest : public testing::Test {
 protected:
  // Allocations 1 and 2 share their part of the arena.
  static constexpr AllocationId kInput = 0, kFirst = 1, kSecond = 2, kDynamic = 3, kOutput = 4;

  void add(AllocationId from, AllocationId to) {
    list_.steps.push_back({{"copy"}, {Copy{from, to, 8}}});
  }

  MemoryPlan plan() const {
    return {{{.kind = Allocation::Input, .bytes = 8, .input = 0},
             {Allocation::Arena, 8},
             {Allocation::Arena, 8, 0, 0, 4},
             {Allocation::Dynamic, 8},
             {Allocation::Output, 8, 0, static_cast<int>(list_.steps.size())}}};
  }

  std::string fault() const {
    try {
      verify(list_, plan().allocations);
      return "none";
    } catch (const InternalError& error) {
      const std::string message = error.what();
      return message.substr(message.find("in step"));
    }
  }

  StepList list_;
};

TEST_F(StepsTest, ARightProgramPassesAndPrints) {
  add(kInput, kFirst);
  add(kFirst, kOutput);
  EXPECT_EQ(fault(), "none");
  EXPECT_TRUE(
      to_string(list_, plan()).ends_with("copy:\n  $1 = copy ($0)\ncopy:\n  $4 = copy ($1)\n"));
}

TEST_F(StepsTest, AReadOfWhatTheArenaHasReusedIsRefused) {
  add(kInput, kFirst);
  add(kInput, kSecond);
  add(kFirst, kOutput);
  EXPECT_EQ(fault(), "in step 2, $1 is read, but holds no value");
}

TEST_F(StepsTest, AResultThatOverlapsItsOperandIsRefused) {
  add(kInput, kFirst);
  add(kFirst, kSecond);
  EXPECT_EQ(fault(), "in step 1, $1 is read, but holds no value");
}

TEST_F(StepsTest, AReadOfWhatIsFreedIsRefused) {
  add(kInput, kDynamic);
  add(kDynamic, kOutput);
  EXPECT_EQ(fault(), "in step 1, $3 is read, but holds no value");
}

TEST_F(StepsTest, AnOutputMustBeWritten) {
  add(kInput, kFirst);
  EXPECT_EQ(fault(), "in step 1, $4 is read, but holds no value");
}

TEST_F(StepsTest, AnInputIsWrittenOnlyOnceDonated) {
  add(kInput, kOutput);
  add(kOutput, kInput);
  EXPECT_EQ(fault(), "in step 1, $0 is an input that is written before it is donated");
  list_.steps[1].donated = {kInput};
  EXPECT_EQ(fault(), "none");
}

}  // namespace
}  // namespace tarry::cpu
