// Decides which values are stored, and which loop nest computes each.
//
// Nodes are visited last to first, so that all the uses of a value are known when its turn comes.
// A use is a term: the value, in one nest, at one access. Views only change the access. Then the
// value is, in order of preference:
//   inlined    into its terms, if that repeats no work or only trivial work;
//   attached   to the earliest nest that uses it, which stores it for the later ones;
//   the root   of a new nest, which takes the node's place in the schedule.
// A value only ever moves later, and never past its first use, so no choice can make a cycle.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/fusion/space.h"
#include "ir/graph.h"

namespace tarry::cpu {

// A value as one nest uses it. Terms name their operands by index in `Nest::terms`.
struct Term {
  enum Kind : uint8_t {
    Load,      // from `value` in memory
    Gather,    // likewise, plus `step` times operand 0, which is clamped below `limit`
    Position,  // the offset that the access gives, as a number
    Compute,   // the producer of `value`, on the operand terms
  };
  Kind kind = Load;
  ir::ValueId value = ir::kNoValue;
  AccessId access = Space::kFixed;
  std::array<int, 3> operands{-1, -1, -1};
  int64_t step = 0;
  int64_t limit = 0;

  bool reads_memory() const { return kind == Load || kind == Gather; }
};

struct Store {
  ir::ValueId value;
  int term;
  AccessId access;
};

// A fused loop nest, which becomes one kernel.
struct Nest {
  Space space;
  std::vector<Term> terms;
  std::vector<Store> stores;  // the root's comes first
  // If it is a matmul's epilogue: the accesses that count the matmul's rows, and its columns.
  std::optional<std::array<AccessId, 2>> block;
};

// An operand of a node that is not fused: a region of a value in memory, with an optional run-time
// offset.
struct StridedOperand {
  ir::ValueId value;
  ir::Strided region;
  ir::ValueId shift = ir::kNoValue;
};

// Runs `nest`, whose root is `node`. If there is no nest, it calls the node on `operands`, which
// leave out tokens.
struct ScheduledStep {
  int node;
  std::optional<Nest> nest;
  std::vector<StridedOperand> operands;
  int preparing_steps = 0;  // of a matmul: see matmul_steps.h
};

std::vector<ScheduledStep> fuse(const ir::Graph& graph);

}  // namespace tarry::cpu
