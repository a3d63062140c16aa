#include "cpu/steps/weights.h"

#include <algorithm>

namespace tarry::cpu {
namespace {

using runtime::BufferRef;
using runtime::PackedWeights;

// A smaller buffer is not worth the risk of having to unpack it.
constexpr size_t kLeastReplacedBytes = 4096;
// Copies that are outside the budget may together be this many times their source: nibbles that
// are unpacked to bytes, and then their scales.
constexpr size_t kMostGrowth = 3;

}  // namespace

WeightSources::WeightSources(const ir::Graph& graph, const MemoryPlan& plan,
                             const ScheduledStep& matmul, std::span<const Address> addresses) {
  for (size_t i = 1; i <= weight_count(graph.nodes[matmul.node]); ++i) {
    const StridedOperand& operand = matmul.operands[i];
    const Allocation& home = plan.allocations[addresses[i].allocation];
    ir::Strided distinct = operand.region;
    for (size_t d = 0; d < distinct.shape.size(); ++d) {
      if (distinct.strides[d] == 0) distinct.shape[d] = 1;
    }
    const bool is_whole = distinct.is_dense() &&
                          std::cmp_equal(distinct.span() * addresses[i].element_bytes, home.bytes);
    const bool is_input =
        graph.producer(graph.strip_aliases(operand.value)).prim == ir::Prim::Input;
    operands.push_back({addresses[i], is_input ? home.input : -1,
                        home.is_only_weights && is_whole && home.bytes >= kLeastReplacedBytes});
  }
  std::optional<Lineage> lineage = lineage_of(graph, matmul);
  if (!lineage) return;
  const auto home_of = [&](ir::ValueId x) { return plan.allocations[plan.allocation_of[x]]; };
  if (std::ranges::any_of(lineage->inputs, [&](auto x) { return home_of(x).is_written_input(); }))
    return;
  for (ir::ValueId x : lineage->inputs) inputs.push_back(home_of(x).input);
  runtime_scalars = std::move(lineage->runtime_scalars);
  signature = std::move(lineage->signature);
}

RunWeights::RunWeights(const WeightSources& sources, Run& run, std::function<void()> prepare)
    : sources_(sources),
      run_(run),
      prepare_(std::move(prepare)),
      are_cached_(!sources.inputs.empty() && std::ranges::all_of(sources.inputs, [&](int i) {
        return run.given.inputs[i] && input(i).packed_weights() != nullptr;
      })) {}

PackedWeights& RunWeights::cache() const {
  return are_cached_ ? *input(sources_.inputs[0]).packed_weights() : run_.packed[sources_.shared];
}

bool RunWeights::is_free_to_keep() const {
  return are_cached_ && (sources_.operands[0].is_replaceable || cache().is_frozen);
}

void RunWeights::load() {
  if (std::exchange(are_loaded_, true)) return;
  for (size_t i = 0; i < sources_.operands.size(); ++i) {
    const WeightSources::Operand& operand = sources_.operands[i];
    if (operand.input >= 0 && run_.addresses[operand.address.allocation] == nullptr) {
      if (!input(operand.input).is_on_host())
        run_.replace_input(operand.input, input(operand.input).download());
      run_.addresses[operand.address.allocation] = input(operand.input).data();
    }
    run_.pointers[1 + i] = operand.address.in(run_);
  }
  prepare_();
}

RunWeights::Request RunWeights::request_for(const Packing& packing, bool is_second_copy) const {
  Request request{{}, static_cast<size_t>(packing.bytes)};
  request.key.reserve(packing.key.size() + 2 * sources_.operands.size() +
                      sources_.signature.size());
  request.key.assign(packing.key.begin(), packing.key.end());
  for (const WeightSources::Operand& operand : sources_.operands) {
    request.key.push_back(operand.address.bytes);
    request.key.push_back(shift_in(run_.runtime_scalars, operand.address.shift_scalar));
  }
  if (!are_cached_) return request;
  request.key.insert(request.key.end(), sources_.signature.begin(), sources_.signature.end());
  for (int i : std::span(sources_.inputs).subspan(1))
    request.other_sources.push_back(input(i).packed_weights()->version());
  for (int scalar : sources_.runtime_scalars)
    request.other_sources.push_back(run_.runtime_scalars[scalar]);
  // Nobody trains integers.
  request.is_urgent = cache().is_frozen || packing.are_integers;
  const bool is_wanted = request.is_urgent || packing.are_narrowed;
  if (is_wanted || (sources_.operands[0].is_replaceable && !is_second_copy)) {
    request.free_from = is_wanted ? 0 : cache().requests_before_replacing();
    request.free_bytes = kMostGrowth * input(sources_.inputs[0]).size();
  }
  return request;
}

bool RunWeights::is_stored(PackedKind kind) const {
  return std::ranges::any_of(sources_.stored, [&](const StoredCopy& stored) {
    return !stored.key.empty() && stored.key[0] == static_cast<int64_t>(kind);
  });
}

BufferRef RunWeights::find(const Packing& packing) {
  for (const StoredCopy& stored : sources_.stored) {
    if (std::ranges::equal(stored.key, packing.key)) return stored.copy;
  }
  ensure(!sources_.is_only_stored, "the model lacks the packed weights of a matmul");
  const bool is_second_copy = are_loaded_;
  const Request request = request_for(packing, is_second_copy);
  if (are_cached_ && !input(sources_.inputs[0]).is_on_host() && !cache().is_replaced_by(request))
    load();
  const auto [copy, requests] = cache().find(request, [&] {
    load();
    return packing.pack();
  });
  if (copy && !is_second_copy && is_free_to_keep() && !cache().is_frozen &&
      requests >= cache().requests_before_replacing()) {
    replace_inputs(packing, request, copy);
  }
  return copy;
}

// The scales and zero points go only with the weights, so that they keep no copy alive by
// themselves.
void RunWeights::replace_inputs(const Packing& packing, const Request& request,
                                const BufferRef& copy) {
  if (sources_.operands[0].input != sources_.inputs[0]) return;
  // Padding can make the copy of a thin matrix much larger than the matrix.
  if (copy->size() > 2 * input(sources_.inputs[0]).size()) return;
  for (size_t i = 0; i < sources_.operands.size(); ++i) {
    const WeightSources::Operand& operand = sources_.operands[i];
    if (!operand.is_replaceable || !input(operand.input).is_on_host()) continue;
    runtime::Buffer& plain = input(operand.input);
    Unpacker unpacker = packing.unpacker(i);
    if (std::cmp_not_equal(unpacker.bytes, plain.size())) {
      if (i == 0) return;
      continue;
    }
    run_.replace_input(operand.input,
                       PackedWeights::replacement_for(plain, copy, std::move(unpacker.run),
                                                      i == 0 ? &request : nullptr));
    run_.addresses[operand.address.allocation] = nullptr;
  }
}

}  // namespace tarry::cpu
