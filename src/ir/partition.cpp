// Phases alternate: the host has the even ones and the device the odd ones. Host calls take the
// earliest phase that they can, which makes the fewest, and device nodes then take the latest.
#include "ir/partition.h"

#include <algorithm>
#include <climits>
#include <unordered_map>

#include "ir/builder.h"

namespace tarry::ir {
namespace {

constexpr int kUnused = INT_MAX;

class Partitioner {
 public:
  explicit Partitioner(const Graph& graph)
      : graph_(graph), phase_(graph.nodes.size()), cuts_(phase_.size()) {}

  std::vector<Part> run() && {
    place_early();
    place_late();
    std::vector<std::vector<int>> members(last_phase_ + 1);
    for (int n = 0; n < std::ssize(phase_); ++n) {
      if (phase_[n] != kUnused && graph_.nodes[n].prim != Prim::Input)
        members[phase_[n]].push_back(n);
    }
    std::vector<Part> parts;
    for (int phase = 0; phase <= last_phase_; ++phase) {
      if (phase % 2 == 1) {
        if (!members[phase].empty()) parts.push_back(device_part(members[phase], phase));
        continue;
      }
      for (int n : members[phase]) parts.push_back({n});
    }
    return parts;
  }

 private:
  static bool on_host(const Node& node) { return node.prim == Prim::HostCall; }

  // These cost nothing, so each part that uses one makes its own.
  static bool is_repeated(const Node& node) {
    return node.prim != Prim::Input && (node.family() == Family::Source ||
                                        node.prim == Prim::View || node.prim == Prim::Bitcast);
  }

  int node_of(ValueId value) const { return graph_.values[value].node; }

  // The host takes whole storages, whatever their shape.
  ValueId seen_by(const Node& user, ValueId operand) const {
    return on_host(user) ? graph_.strip_aliases(operand) : operand;
  }

  void place_early() {
    std::vector<int> chain(phase_.size());
    for (size_t n = 0; n < phase_.size(); ++n) {
      const Node& node = graph_.nodes[n];
      if (node.prim == Prim::Input || node.prim == Prim::Token) continue;
      for (ValueId operand : node.operands)
        phase_[n] = std::max(phase_[n], phase_[node_of(seen_by(node, operand))]);
      phase_[n] += (phase_[n] + (on_host(node) ? 0 : 1)) % 2;
      for (ValueId operand : node.operands) {
        if (phase_[node_of(operand)] == phase_[n] && node.family() < Family::Library)
          chain[n] = std::max(chain[n], chain[node_of(operand)] + (is_repeated(node) ? 0 : 1));
      }
      if (chain[n] > kLongestChain) {
        cuts_[n] = true;
        chain[n] = 0;
        phase_[n] += 2;
      }
      if (!graph_.is_alias(node)) last_phase_ = std::max(last_phase_, phase_[n]);
    }
  }

  void place_late() {
    std::vector<int> latest(phase_.size(), kUnused);
    const auto need = [&](ValueId value, int phase, bool in_memory) {
      int& limit = latest[node_of(value)];
      limit = std::min(limit, phase);
      if (in_memory) stored_[value] = true;
    };
    stored_.resize(graph_.values.size());
    const int last_on_device = last_phase_ - (last_phase_ + 1) % 2;
    for (ValueId output : graph_.outputs) need(graph_.strip_aliases(output), last_on_device, true);
    if (graph_.token != kNoValue) need(graph_.token, last_on_device, false);
    for (size_t n = phase_.size(); n-- > 0;) {
      const Node& node = graph_.nodes[n];
      if (node.prim == Prim::Input) continue;
      if (!on_host(node) && !cuts_[n]) {
        const bool inside_users = is_repeated(node) && !stored_[node.result];
        phase_[n] = inside_users ? kUnused : latest[n];
        if (phase_[n] == kUnused) continue;
      }
      for (ValueId operand : node.operands) {
        if (on_host(node)) {
          const bool is_token = graph_.type(operand).dtype == DType::Token;
          need(seen_by(node, operand), phase_[n] - 1, !is_token);
          continue;
        }
        while (is_repeated(graph_.producer(operand)) && !graph_.producer(operand).operands.empty())
          operand = graph_.producer(operand).operands[0];
        need(operand, phase_[n] - (cuts_[n] ? 2 : 0), false);
        device_uses_.emplace_back(operand, phase_[n]);
      }
    }
    for (const auto& [value, phase] : device_uses_) {
      const bool crosses = phase_[node_of(value)] != phase && !is_repeated(graph_.producer(value));
      if (crosses && graph_.type(value).dtype != DType::Token) stored_[value] = true;
    }
  }

  Part device_part(const std::vector<int>& members, int phase) const {
    Part part;
    Builder builder;
    std::unordered_map<ValueId, ValueId> image;
    const std::function<ValueId(ValueId)> translate = [&](ValueId value) {
      if (graph_.type(value).dtype == DType::Token) return builder.token();
      if (const auto known = image.find(value); known != image.end()) return known->second;
      const Node& node = graph_.producer(value);
      if (!is_repeated(node) && (node.prim == Prim::Input || phase_[node_of(value)] != phase)) {
        part.inputs.push_back(value);
        return image[value] =
                   builder.add(Prim::Input, {}, graph_.type(value), {std::ssize(part.inputs) - 1});
      }
      Node copy{node.prim, node.operands, node.attrs, node.callee, node.origin};
      for (ValueId& operand : copy.operands) operand = translate(operand);
      const ValueId first = builder.add(std::move(copy), graph_.result_types(node));
      for (int i = 0; i < node.result_count; ++i) image[node.result + i] = first + i;
      return image[value];
    };
    std::vector<ValueId> outputs;
    for (int n : members) {
      const Node& node = graph_.nodes[n];
      if (node.prim == Prim::Check) {
        builder.check(translate(node.operands[1]));
        continue;
      }
      for (ValueId value = node.result; value < node.result + node.result_count; ++value) {
        const ValueId translated = translate(value);
        if (!stored_[value]) continue;
        part.outputs.push_back(value);
        outputs.push_back(translated);
      }
    }
    part.graph = std::move(builder).finish(outputs);
    return part;
  }

  const Graph& graph_;
  std::vector<int> phase_;    // by node
  std::vector<bool> cuts_;    // by node: whether it starts a phase to end a chain
  std::vector<bool> stored_;  // by value: whether it leaves its part
  std::vector<std::pair<ValueId, int>> device_uses_;
  int last_phase_ = 0;
};

}  // namespace

std::vector<Part> partition(const Graph& graph) { return Partitioner(graph).run(); }

}  // namespace tarry::ir
