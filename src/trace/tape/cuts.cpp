#include "trace/tape/cuts.h"

#include <algorithm>
#include <numeric>

namespace tarry::trace {
namespace {

constexpr int kLeastLayers = 4;
// A shorter segment would not repay the running of one more program.
constexpr int kLeastSegmentOps = 8;

// From `first` to `end`, each op is the same as the one `period` before.
struct Layers {
  int first = 0;
  int end = 0;
  int period = 0;
};

Layers find_layers(const std::vector<const Signature*>& ops) {
  const int count = static_cast<int>(ops.size());
  for (int period = kLeastSegmentOps; period * kLeastLayers <= count; ++period) {
    int first = count / 2;
    int end = first + period;
    while (end < count && ops[end] == ops[end - period]) ++end;
    while (first > 0 && ops[first - 1] == ops[first - 1 + period]) --first;
    if (2 * (end - first) > count && end - first >= kLeastLayers * period)
      return {first, end, period};
  }
  return {};
}

// Steps of a loop share their inputs, and the engine joins their matmuls or runs them as a
// wavefront.
bool have_own_weights(const Tape& tape, const std::vector<Cuts::Life>& lives,
                      const Layers& layers) {
  int64_t own_less_shared = 0;
  for (size_t s = 0; s < lives.size(); ++s) {
    const auto [first, last] = lives[s];
    if (!tape.slots()[s].is_input || first >= layers.end || last < layers.first) continue;
    if (first >= layers.first && last - first < layers.period)
      own_less_shared += tape.slots()[s].bytes;
    if (last - first >= layers.period && (first >= layers.first || last < layers.end))
      own_less_shared -= tape.slots()[s].bytes;
  }
  return own_less_shared > 0;
}

}  // namespace

Cuts::Cuts(const Tape& tape, const std::vector<bool>& wanted) : lives(wanted.size()) {
  const std::vector<bool> needed = tape.needed_entries(wanted);
  std::vector<const Signature*> ops;
  for (int e = 0; e < std::ssize(needed); ++e) {
    if (!needed[e]) continue;
    const Entry& entry = tape.entries()[e];
    const std::vector<Operand>& operands = entry.signature->operands;
    const auto uses = tape.uses(entry);
    const int now = static_cast<int>(entries.size());
    for (size_t i = 0; i < uses.size(); ++i) {
      Life& life = lives[uses[i]];
      life.last = now;
      if (tape.slots()[uses[i]].is_input || i >= operands.size() || operands[i].written)
        life.first = std::min(life.first, now);
    }
    entries.push_back(e);
    ops.push_back(entry.signature.get());
  }
  const Layers layers = find_layers(ops);
  if (layers.period == 0 || !have_own_weights(tape, lives, layers)) return;

  // By position: the bytes of the temporaries that are made before it, and used from it on.
  std::vector<int64_t> passing(ops.size() + 1);
  for (size_t s = 0; s < lives.size(); ++s) {
    if (tape.slots()[s].is_input || lives[s].first >= lives[s].last) continue;
    passing[lives[s].first + 1] += tape.slots()[s].bytes;
    passing[lives[s].last + 1] -= tape.slots()[s].bytes;
  }
  std::partial_sum(passing.begin(), passing.end(), passing.begin());
  const auto second = passing.begin() + layers.first + layers.period;
  const auto least = std::min_element(second, second + layers.period);
  std::vector<int> phases{0};
  for (int i = kLeastSegmentOps; i + kLeastSegmentOps <= layers.period; ++i) {
    if (least[i] <= *least && i - phases.back() >= kLeastSegmentOps) phases.push_back(i);
  }
  for (auto start = static_cast<int>(least - passing.begin()) - 2 * layers.period;
       start < layers.end; start += layers.period) {
    for (const int phase : phases) {
      if (start + phase > layers.first && start + phase < layers.end) ends.push_back(start + phase);
    }
  }
  ends.push_back(static_cast<int>(ops.size()));
}

}  // namespace tarry::trace
