#include "cpu/fusion/loop_order.h"

#include <algorithm>
#include <limits>

#include "ir/choices.h"

namespace tarry::cpu {
namespace {

// Costs, in units of one contiguous vector load.
constexpr double kGatherCostPerLane = 1.5;
constexpr double kEveryOtherCost = 4;  // for a stride of 2: two loads and a shuffle
constexpr double kInstructionCost = 0.3;
constexpr double kHorizontalCost = 12;  // of folding the lanes at the end of a row
// Stands in for every extent under kBestIfLong. It is long enough that a partial vector is nothing.
constexpr int64_t kLongExtent = 1024;

// Whether every access steps through the two as it would through one loop.
bool merges(const Loop& outer, const Loop& inner) {
  if (outer.axis.column != inner.axis.column) return false;
  for (size_t i = 0; i < outer.strides.size(); ++i) {
    if (outer.strides[i] != inner.strides[i] * inner.axis.extent) return false;
  }
  return true;
}

std::vector<Loop> merged_loops(const std::vector<Axis>& axes, const std::vector<Access>& accesses) {
  std::vector<Loop> loops;
  for (bool column : {false, true}) {
    for (size_t a = 0; a < axes.size(); ++a) {
      if (axes[a].column != column) continue;
      Loop loop{axes[a]};
      for (const Access& access : accesses) loop.strides.push_back(access.strides[a]);
      if (!loops.empty() && merges(loops.back(), loop)) {
        loop.axis = {loop.axis.extent * loops.back().axis.extent, column};
        loops.pop_back();
      }
      loops.push_back(std::move(loop));
    }
  }
  return loops;
}

double access_cost(int64_t stride, int lanes) {
  if (stride > 2) return kGatherCostPerLane * lanes;
  return stride == 2 ? kEveryOtherCost : 1;
}

// The cost for each element if `candidate` is vectorised. An access that ignores the columns is
// paid once a row, and a last partial vector is paid in full.
double cost_of(const Loop& candidate, const std::vector<Loop>& loops, int lanes, int instructions) {
  double columns = 1;
  for (const Loop& loop : loops)
    columns *= loop.axis.column ? static_cast<double>(loop.axis.extent) : 1;
  double cost = instructions * kInstructionCost;
  if (candidate.axis.column) cost += kHorizontalCost * lanes / columns;
  for (size_t i = 0; i < candidate.strides.size(); ++i) {
    const bool per_column = std::ranges::any_of(
        loops, [&](const Loop& loop) { return loop.axis.column && loop.strides[i] != 0; });
    const double each = access_cost(candidate.strides[i], lanes);
    cost += per_column ? each : each / columns;
  }
  const int64_t vectors = (candidate.axis.extent + lanes - 1) / lanes;
  return cost * static_cast<double>(vectors) / static_cast<double>(candidate.axis.extent);
}

}  // namespace

LoopOrder order_loops(const std::vector<Axis>& axes, const std::vector<Access>& accesses, int lanes,
                      int instructions, int vectorised) {
  const Loop single{{}, ir::Dims(accesses.size())};
  LoopOrder order{merged_loops(axes, accesses), single};
  std::vector<Loop>& loops = order.loops;
  const auto unrolled = std::ranges::find_if(loops, [](const Loop& l) { return l.axis.unrolled; });
  if (unrolled != loops.end()) {
    order.unrolled = *unrolled;
    loops.erase(unrolled);
  }
  if (loops.empty() || loops[0].axis.column) loops.insert(loops.begin(), single);
  order.rows =
      static_cast<int>(std::ranges::count_if(loops, [](const Loop& l) { return !l.axis.column; }));

  std::vector<Loop> lengthened = vectorised == kBestIfLong ? loops : std::vector<Loop>();
  for (Loop& loop : lengthened) loop.axis.extent = kLongExtent;
  const std::vector<Loop>& costed = lengthened.empty() ? loops : lengthened;
  int best = 0;
  double least = std::numeric_limits<double>::infinity();
  for (int i = 0; i < std::ssize(loops); ++i) {
    const double cost = cost_of(costed[i], costed, lanes, instructions);
    if (loops[i].axis.extent == 1 || cost > least) continue;
    best = i;
    least = cost;
  }
  if (vectorised >= 0 && loops.at(vectorised).axis.extent > 1) best = vectorised;
  best = std::min(ir::choose(best), static_cast<int>(loops.size()) - 1);
  order.vector_loop = (best < order.rows ? order.rows : static_cast<int>(loops.size())) - 1;
  std::rotate(loops.begin() + best, loops.begin() + best + 1,
              loops.begin() + order.vector_loop + 1);
  order.all_contiguous = std::ranges::max(loops[order.vector_loop].strides) <= 1;
  return order;
}

}  // namespace tarry::cpu
