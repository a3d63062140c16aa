#include "trace/debug/recompiles.h"

#include <algorithm>
#include <tuple>

#include "ir/text.h"
#include "trace/debug/describe.h"

namespace tarry::trace {
namespace {

using Op = Outline::Op;

// Comparing such a graph with every recent one would take as long as planning it. The latest that
// has the same ops and lines will do.
constexpr size_t kLongGraph = 256;

template <class Iterator, class Same>
size_t common_run(const Iterator& a, const Iterator& a_end, const Iterator& b,
                  const Iterator& b_end, const Same& same) {
  return std::mismatch(a, a_end, b, b_end, same).first - a;
}

// How many ops two graphs have in common at their two ends.
template <class Same>
size_t common_ends(const Outline& a, const Outline& b, const Same& same) {
  const size_t front = common_run(a.ops.begin(), a.ops.end(), b.ops.begin(), b.ops.end(), same);
  const size_t back = common_run(a.ops.rbegin(), a.ops.rend(), b.ops.rbegin(), b.ops.rend(), same);
  return std::min({front + back, a.ops.size(), b.ops.size()});
}

// Empty if op `i` is the same in both.
std::string difference_at(const Outline& known, const Outline& got, size_t i) {
  const Signature& signature = *got.ops[i].signature;
  if (known.ops[i].signature != got.ops[i].signature)
    return describe_difference(*known.ops[i].signature, signature);
  for (size_t k = 0; k < signature.operands.size(); ++k) {
    const int slot = got.operands[got.ops[i].first_operand + k];
    if (slot != known.operands[known.ops[i].first_operand + k])
      return describe_difference(signature, signature);
    if (got.storage_bytes[slot] != known.storage_bytes[slot]) {
      return concat("operand ", k, " is a view of a storage of ", got.storage_bytes[slot],
                    " bytes, not ", known.storage_bytes[slot]);
    }
  }
  return {};
}

// Empty if op `i`, which is otherwise the same in both, has operands that are sharded alike.
std::string sharding_difference_at(const Outline& known, const Outline& got, size_t i) {
  const auto text = [](const ir::Sharding* sharding) {
    return sharding != nullptr ? to_string(*sharding) : "{replicated}";
  };
  for (size_t k = 0; k < got.ops[i].signature->operands.size(); ++k) {
    const int slot = got.operands[got.ops[i].first_operand + k];
    const std::string before = text(known.placement.of(slot));
    const std::string now = text(got.placement.of(slot));
    if (now != before) return concat("operand ", k, " has sharding ", now, ", not ", before);
  }
  return {};
}

bool have_same_shapes(const Op& a, const Op& b) {
  const auto shape = [](const Operand& operand) -> const ir::Dims& {
    return operand.type.layout.shape;
  };
  return std::ranges::equal(a.signature->operands, b.signature->operands, {}, shape, shape);
}

// A new size also changes strides and storages, often at earlier ops, but those are not the cause.
std::optional<Departure> compare_sizes(const std::shared_ptr<const Outline>& known,
                                       const std::shared_ptr<const Outline>& got) {
  const auto id = [](const Op& op) { return op.signature->op_id; };
  if (!std::ranges::equal(known->ops, got->ops, {}, id, id)) return {};
  const auto first = std::ranges::mismatch(known->ops, got->ops, have_same_shapes).in2;
  if (first == got->ops.end()) return {};
  const size_t i = first - got->ops.begin();
  const std::vector<Operand>& before = known->ops[i].signature->operands;
  const std::vector<Operand>& now = first->signature->operands;
  for (size_t k = 0; k < std::min(before.size(), now.size()); ++k) {
    if (before[k].type.layout.shape == now[k].type.layout.shape) continue;
    return Departure{
        known,
        got,
        i,
        first->site,
        concat("operand ", k, " has ", describe_difference(before[k].type, now[k].type)),
        true};
  }
  return {};
}

Departure compare(const std::shared_ptr<const Outline>& known,
                  const std::shared_ptr<const Outline>& got) {
  if (std::optional<Departure> of_size = compare_sizes(known, got)) return std::move(*of_size);
  const size_t common = std::min(known->ops.size(), got->ops.size());
  for (size_t i = 0; i < common; ++i) {
    std::string what = difference_at(*known, *got, i);
    if (what.empty()) what = sharding_difference_at(*known, *got, i);
    if (!what.empty()) return {known, got, i, got->ops[i].site, std::move(what)};
  }
  if (got->ops.size() > common)
    return {known, got, common, got->ops[common].site, "the known graph ends before it"};
  if (known->ops.size() > common) {
    return {known, got, common, got->flushed_at,
            concat("the graph ends, where the known one goes on with ",
                   known->ops[common].signature->name())};
  }
  const ir::Placement& before = known->placement;
  const ir::Placement& now = got->placement;
  if (now.numerics.is_deterministic != before.numerics.is_deterministic)
    return {known, got, 0, got->ops[0].site, "deterministic algorithms were turned on or off"};
  return {known, got, 0, got->ops[0].site,
          now.numerics != before.numerics ? "the precision of float32 products has changed"
          : now != before ? "its tensors are spread over the devices otherwise"
                          : "a tensor has data in one graph and is uninitialised in the other"};
}

}  // namespace

Outline::Outline(const Tape& tape, uint64_t hash, Site flushed_at, ir::Placement placement)
    : hash(hash), flushed_at(flushed_at), placement(std::move(placement)) {
  for (const Entry& entry : tape.entries()) {
    ops.push_back({entry.signature, entry.site, static_cast<uint32_t>(operands.size())});
    operands.insert(operands.end(), tape.operands(entry).begin(), tape.operands(entry).end());
  }
  for (const Slot& slot : tape.slots()) storage_bytes.push_back(slot.bytes);
}

Departure explain_new_results(const std::shared_ptr<const Outline>& outline, const Tape& tape,
                              const std::vector<bool>& wanted, const std::vector<bool>& computed) {
  const auto is_new = [&](int slot) { return wanted[slot] && !computed[slot]; };
  const auto entry = std::ranges::find_if(
      tape.entries(), [&](const Entry& e) { return std::ranges::any_of(tape.outputs(e), is_new); });
  return {outline, outline, static_cast<size_t>(entry - tape.entries().begin()), entry->site,
          "its result is still referenced, and was not before"};
}

Departure explain_new_scalar(const std::shared_ptr<const Outline>& outline, const Tape& tape,
                             int scalar) {
  const auto entry = std::ranges::upper_bound(tape.entries(), static_cast<uint32_t>(scalar), {},
                                              &Entry::first_runtime_scalar) -
                     1;
  return {outline, outline, static_cast<size_t>(entry - tape.entries().begin()), entry->site,
          "an offset or a number has changed for the first time, and may from now on"};
}

void Recompiles::remember(const std::shared_ptr<const Outline>& outline) {
  if (!recent_.empty() && recent_.front() == outline) return;
  std::erase(recent_, outline);
  recent_.push_front(outline);
  if (recent_.size() > kRemembered) recent_.pop_back();
}

std::optional<Departure> Recompiles::explain(const std::shared_ptr<const Outline>& outline) const {
  const auto same_op = [](const Op& a, const Op& b) {
    return a.signature == b.signature || a.signature->op_id == b.signature->op_id;
  };
  const auto same_line = [](const Op& a, const Op& b) { return a.site == b.site; };
  const auto identical = [](const Op& a, const Op& b) { return a.signature == b.signature; };
  std::shared_ptr<const Outline> nearest;
  std::tuple<double, bool, size_t> best;
  for (const auto& known : recent_) {
    if (known->hash == outline->hash) continue;
    const size_t ops = common_ends(*known, *outline, same_op);
    const size_t lines = common_ends(*known, *outline, same_line);
    const size_t longest = std::max(known->ops.size(), outline->ops.size());
    const bool same_flush = known->flushed_at == outline->flushed_at;
    if (ops < longest && lines == 0 && !same_flush) continue;
    const size_t exact = common_run(known->ops.begin(), known->ops.end(), outline->ops.begin(),
                                    outline->ops.end(), identical);
    // The most shared ops and lines win. Ties go to the same flush, then to the same shapes.
    const std::tuple score{static_cast<double>(ops + lines) / static_cast<double>(longest),
                           same_flush, exact};
    if (nearest && score <= best) continue;
    nearest = known;
    best = score;
    if (longest >= kLongGraph && ops == longest && lines == longest && same_flush) break;
  }
  return nearest ? std::optional(compare(nearest, outline)) : std::nullopt;
}

std::optional<int> Recompiles::count_to_warn_of(const Departure& departure, double nanoseconds) {
  // The lines of one loop share its time, so each answers for them all.
  for (auto& [site, earlier] : tallies_) earlier.nanoseconds += nanoseconds;
  Tally& tally = tallies_[departure.site];
  ++tally.count;
  if (tally.has_warned || tally.count < kTolerated ||
      tally.nanoseconds < kToleratedShare * tally.since.nanoseconds()) {
    return {};
  }
  // Lines that are halfway there are probably in the same loop, for which one warning is enough.
  for (auto& [site, other] : tallies_) other.has_warned |= 2 * other.count >= kTolerated;
  return tally.count;
}

}  // namespace tarry::trace
