// Lets attention skip the part of a static key-value cache that its mask hides.
//
// In eager, a hidden key or value that is not finite still makes the result NaN, and looking for
// one would take as long as attending to it. So a cache is searched once, its buffer remembers the
// outcome, and later runs look only at what they add.
#pragma once

#include <optional>

#include "cpu/steps/run.h"

namespace tarry::cpu {

// An input that one Scatter updates in place, and that the program then returns.
class StaticCache {
 public:
  static std::optional<StaticCache> updated_by(const ir::Graph& graph, const MemoryPlan& plan,
                                               const ScheduledStep& step);

  AllocationId update() const { return update_; }
  // Must run while the Scatter's update is still in memory.
  void check_update(Run& run) const;
  // Must run after the Scatter.
  bool is_finite(Run& run) const;

 private:
  ir::DType dtype_ = ir::DType::F32;
  AllocationId cache_ = 0;
  int64_t cache_bytes_ = 0;
  AllocationId update_ = 0;
  int64_t update_bytes_ = 0;
};

}  // namespace tarry::cpu
