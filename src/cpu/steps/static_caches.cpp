#include "cpu/steps/static_caches.h"

#include <algorithm>

namespace tarry::cpu {
namespace {

template <class Bits>
bool has_no_full_exponent(const std::byte* data, int64_t bytes, Bits exponent) {
  const auto* const x = reinterpret_cast<const Bits*>(data);
  const int64_t count = bytes / int64_t{sizeof(Bits)};
  Bits is_full = 0;
#pragma omp simd reduction(| : is_full)
  for (int64_t i = 0; i < count; ++i) is_full |= Bits{(x[i] & exponent) == exponent};
  return is_full == 0;
}

bool all_finite(ir::DType dtype, const std::byte* data, int64_t bytes) {
  switch (dtype) {
    case ir::DType::BF16: return has_no_full_exponent<uint16_t>(data, bytes, 0x7f80);
    case ir::DType::F16: return has_no_full_exponent<uint16_t>(data, bytes, 0x7c00);
    case ir::DType::F32: return has_no_full_exponent<uint32_t>(data, bytes, 0x7f800000);
    default: return has_no_full_exponent<uint64_t>(data, bytes, uint64_t{0x7ff} << 52);
  }
}

}  // namespace

std::optional<StaticCache> StaticCache::updated_by(const ir::Graph& graph, const MemoryPlan& plan,
                                                   const ScheduledStep& step) {
  const ir::Node& node = graph.nodes[step.node];
  if (node.prim != ir::Prim::Scatter || node.attrs[1] != static_cast<int64_t>(ir::Combine::Replace))
    return {};
  const ir::ValueId old = graph.strip_aliases(node.operands[0]);
  // If the update is a view, all of its base is checked.
  const ir::ValueId update = step.operands[2].value;
  const auto is_it = [&](ir::ValueId output) { return graph.strip_aliases(output) == node.result; };
  if (graph.producer(old).prim != ir::Prim::Input ||
      plan.allocation_of[old] != plan.allocation_of[node.result] ||
      graph.type(update).bytes() > graph.type(old).bytes() ||
      std::ranges::none_of(graph.outputs, is_it)) {
    return {};
  }
  StaticCache cache;
  cache.dtype_ = graph.type(node.result).dtype;
  cache.cache_ = plan.allocation_of[old];
  cache.cache_bytes_ = graph.type(old).bytes();
  cache.update_ = plan.allocation_of[update];
  cache.update_bytes_ = graph.type(update).bytes();
  return cache;
}

void StaticCache::check_update(Run& run) const {
  if (run.finite_as[cache_] != dtype_ || !all_finite(dtype_, run.addresses[update_], update_bytes_))
    run.finite_as[cache_] = ir::DType::Token;
}

bool StaticCache::is_finite(Run& run) const {
  // Memory that the caller lends can change unseen, so searching all of it would be wasted.
  if (run.buffers[cache_]->packed_weights() == nullptr) return false;
  if (run.finite_as[cache_] != dtype_ && !all_finite(dtype_, run.addresses[cache_], cache_bytes_))
    return false;
  run.finite_as[cache_] = dtype_;
  run.finite_results.push_back(cache_);
  return true;
}

}  // namespace tarry::cpu
