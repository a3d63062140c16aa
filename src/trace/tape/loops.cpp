#include "trace/tape/loops.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

namespace tarry::trace {
namespace {

using Source = TapeLoop::Source;

// XLA compiles fewer as quickly without a loop, and runs them faster.
constexpr int kFewestIterations = 3;

struct Iteration {
  struct Use {
    int slot;
    const TensorType* type;
    bool is_read;  // before it is replaced
    bool is_written = false;
  };

  int first = 0;
  int end = 0;
  bool can_roll = true;
  std::vector<Use> uses;       // in the order of their first
  std::vector<int64_t> shape;  // equal for iterations that do the same to different storages
};

class Finder {
 public:
  Finder(const Tape& tape, const Sample& sample, const std::vector<bool>& wanted,
         const std::vector<bool>& needed, const std::vector<bool>& inlined)
      : tape_(tape),
        sample_(sample),
        needed_(needed),
        inlined_(inlined),
        first_value_(tape.slots().size(), kNever),
        last_use_(tape.slots().size(), -1) {
    for (size_t s = 0; s < wanted.size(); ++s) {
      if (tape.slots()[s].is_input) first_value_[s] = -1;
      if (wanted[s]) last_use_[s] = kNever;
    }
    for (int e = 0; e < std::ssize(needed); ++e) {
      if (!needed[e]) continue;
      for (int s : tape.outputs(tape.entries()[e])) first_value_[s] = std::min(first_value_[s], e);
      for (int s : tape.operands(tape.entries()[e])) last_use_[s] = std::max(last_use_[s], e);
    }
  }

  std::vector<TapeLoop> run() const {
    std::vector<Iteration> all;
    const std::vector<int>& marks = tape_.iteration_marks;
    for (size_t m = 1; m < marks.size(); ++m) {
      if (marks[m - 1] < marks[m]) all.push_back(describe(marks[m - 1], marks[m]));
    }
    std::vector<TapeLoop> loops;
    for (std::span<const Iteration> rest = all; !rest.empty();) {
      TapeLoop loop = longest_from(rest);
      const bool is_long = loop.count >= kFewestIterations;
      rest = rest.subspan(is_long ? loop.count : 1);
      if (is_long) loops.push_back(std::move(loop));
    }
    return loops;
  }

 private:
  static constexpr int kNever = INT32_MAX;

  // The last iteration and role to have written each slot.
  using Writers = std::unordered_map<int, std::pair<int, int>>;

  Iteration describe(int first, int end) const {
    Iteration it{first, end};
    std::unordered_map<int, size_t> numbers;
    for (int e = first; e < end; ++e) {
      const Entry& entry = tape_.entries()[e];
      const Signature& signature = *entry.signature;
      it.shape.push_back(static_cast<int64_t>(2 * signature.id + (needed_[e] ? 1 : 0)));
      if (!needed_[e]) continue;
      it.can_roll &= inlined_[e] && !signature.external;
      const auto slots = tape_.uses(entry);
      for (size_t i = 0; i < slots.size(); ++i) {
        const Operand* const operand =
            i < signature.operands.size() ? &signature.operands[i] : nullptr;
        const int64_t bytes = tape_.slots()[slots[i]].bytes;
        const auto [number, is_new] = numbers.try_emplace(slots[i], it.uses.size());
        if (is_new) {
          const bool is_read =
              operand != nullptr && !operand->overwrites(bytes) && first_value_[slots[i]] < first;
          it.uses.push_back({slots[i], operand != nullptr ? &operand->type : nullptr, is_read});
          const ir::Sharding* const sharding = sample_.placement.of(slots[i]);
          it.shape.insert(it.shape.end(),
                          {bytes, is_read ? 1 : 0, sharding != nullptr ? sharding->id : -1});
        }
        it.uses[number->second].is_written |= operand == nullptr || operand->written;
        it.shape.push_back(static_cast<int64_t>(number->second));
      }
    }
    it.can_roll &= !it.uses.empty();
    return it;
  }

  int first_runtime_scalar(int entry) const {
    return static_cast<int>(entry < std::ssize(tape_.entries())
                                ? tape_.entries()[entry].first_runtime_scalar
                                : sample_.runtime_scalars.size());
  }

  // Integers may count up, as the offsets of rows and the counters of random numbers do.
  std::optional<std::vector<uint64_t>> steps_between(const Iteration& a, const Iteration& b) const {
    const int start = first_runtime_scalar(a.first);
    std::vector<uint64_t> steps(first_runtime_scalar(a.end) - start);
    for (size_t w = 0; w < steps.size(); ++w)
      steps[w] = static_cast<uint64_t>(sample_.runtime_scalars[first_runtime_scalar(b.first) + w]) -
                 sample_.runtime_scalars[start + w];
    for (int e = a.first; e < a.end; ++e) {
      const Signature& signature = *tape_.entries()[e].signature;
      if (!needed_[e]) continue;
      for (const ir::Node& node : signature.fragment->nodes) {
        if (node.prim != ir::Prim::Scalar || !is_float(signature.fragment->type(node.result).dtype))
          continue;
        if (steps[first_runtime_scalar(e) - start + signature.operands.size() + node.attrs[0]] != 0)
          return {};
      }
    }
    for (int w = first_runtime_scalar(b.first); w < first_runtime_scalar(b.end); ++w) {
      if (!sample_.may_assume(w)) return {};
    }
    return steps;
  }

  static std::optional<std::pair<Source, int>> source_of(const TapeLoop& loop, size_t role,
                                                         const Iteration& it,
                                                         const Writers& writers) {
    const Iteration::Use& use = it.uses[role];
    if (!use.is_read) return {{Source::None, -1}};
    const auto writer = writers.find(use.slot);
    if (writer == writers.end())
      return {{use.slot == loop.roles[role].slots[0] ? Source::Invariant : Source::Scanned, -1}};
    if (writer->second.first != loop.count - 1) return {};
    return {{Source::Carried, writer->second.second}};
  }

  // Whether the iteration can be the loop's next. The second one sets the pattern.
  bool continues(TapeLoop& loop, const Iteration& last, const Iteration& it,
                 const Writers& writers) const {
    if (it.first != last.end || it.shape != last.shape) return false;
    const std::optional<std::vector<uint64_t>> steps = steps_between(last, it);
    if (!steps || (loop.count > 1 && *steps != loop.steps)) return false;
    loop.steps = *steps;
    for (size_t r = 0; r < loop.roles.size(); ++r) {
      TapeLoop::Role& role = loop.roles[r];
      const auto source = source_of(loop, r, it, writers);
      if (!source || (loop.count > 1 && *source != std::pair(role.source, role.carried_from)))
        return false;
      std::tie(role.source, role.carried_from) = *source;
    }
    return true;
  }

  TapeLoop longest_from(std::span<const Iteration> all) const {
    TapeLoop loop{all[0].first, all[0].end - all[0].first};
    if (!all[0].can_roll) return loop;
    for (const Iteration::Use& use : all[0].uses)
      loop.roles.push_back({.type = use.type, .is_written = use.is_written});
    Writers writers;
    for (const Iteration& it : all) {
      if (loop.count > 0 && !continues(loop, all[loop.count - 1], it, writers)) break;
      for (int r = 0; r < std::ssize(it.uses); ++r) {
        loop.roles[r].slots.push_back(it.uses[r].slot);
        if (it.uses[r].is_written) writers[it.uses[r].slot] = {loop.count, r};
      }
      ++loop.count;
    }
    for (const auto& [slot, writer] : writers) {
      const auto [iteration, role] = writer;
      const bool is_last_carried =
          iteration == loop.count - 1 &&
          std::ranges::count(loop.roles, role, &TapeLoop::Role::carried_from) > 0;
      loop.roles[role].is_collected |=
          last_use_[slot] >= all[loop.count - 1].end && !is_last_carried;
    }
    return loop;
  }

  const Tape& tape_;
  const Sample& sample_;
  const std::vector<bool>& needed_;
  const std::vector<bool>& inlined_;
  std::vector<int> first_value_;  // by slot: the entry that first writes it, or -1 for an input
  std::vector<int> last_use_;     // by slot: an entry
};

}  // namespace

std::vector<TapeLoop> find_loops(const Tape& tape, const Sample& sample,
                                 const std::vector<bool>& wanted, const std::vector<bool>& needed,
                                 const std::vector<bool>& inlined) {
  return Finder(tape, sample, wanted, needed, inlined).run();
}

}  // namespace tarry::trace
