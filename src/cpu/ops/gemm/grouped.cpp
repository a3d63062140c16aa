#include "cpu/ops/gemm/grouped.h"

#include <cstring>
#include <deque>

#include "cpu/ops/gemm/blocking.h"
#include "cpu/support/joint_work.h"

namespace tarry::cpu::gemm {
namespace {

Problem problem_of(Problem p, Divided divided, int64_t count) {
  const auto narrow = [&](Offsets& offsets) { offsets = {count, offsets.stride}; };
  p.batch = 1;
  narrow(divided == Divided::Rows ? p.a.rows : p.a.columns);
  narrow(divided == Divided::Rows ? p.result.rows : p.b.columns);
  return p;
}

// One group's GEMM. Its addresses point into it, so it must not move.
struct Group {
  Group(const Gemm& whole, Divided divided, int64_t index, Range range, const Addresses& all)
      : gemm(whole.plan(), problem_of(whole.problem(), divided, range.count), false),
        addresses(all) {
    const Problem& p = whole.problem();
    size_t count = 0;
    const auto add = [&](const Operand& source) {
      weights[count] = source.of_batch(all.weights[count], index);
      ++count;
    };
    add(p.b);
    if (p.scales) add(*p.scales);
    if (p.zeros) add(*p.zeros);
    addresses.weights = {weights.data(), count};
    addresses.result = p.result.of_batch(all.result, index);
    if (divided == Divided::K) {
      addresses.a = p.a.at(all.a, 0, range.first);
      weights[0] = p.b.at(weights[0], 0, range.first);
      return;
    }
    addresses.a = p.a.at(all.a, range.first, 0);
    addresses.result = p.result.at(all.result, range.first, 0);
    if (all.row_scales != nullptr) addresses.row_scales += p.row_scales.at(0, range.first);
    if (all.row_zeros != nullptr) addresses.row_zeros += p.row_zeros.at(0, range.first);
  }

  Gemm gemm;
  std::array<std::byte*, 3> weights{};
  Addresses addresses;
};

}  // namespace

void run_groups(const Gemm& whole, Divided divided, Matrix<const int32_t> ends,
                const Addresses& addresses, Weights& weights, const Threads& threads) {
  const Plan& plan = *whole.plan();
  const Problem& p = whole.problem();
  // A group may have so few rows that GEMV takes it, which gains nothing from a second copy.
  const bool keeps_b = divided == Divided::Rows && whole.may_keep(weights) &&
                       (!plan.gemv || weights.is_free_to_keep());
  if (!keeps_b) weights.load();
  const PackedMatrix kept =
      keeps_b ? whole.find_kept(addresses, weights, threads) : PackedMatrix(nullptr);

  if (weights.is_only_being_packed()) return;
  const int64_t row_bytes = p.n() * size_of(p.result.dtype);
  std::deque<Group> groups;
  JointWork work;
  int64_t end = 0;
  for (int64_t i = 0; i < p.batch; ++i) {
    const int64_t start = end;
    end = std::clamp<int64_t>(*ends.at(i, 0), start, divided == Divided::Rows ? p.m() : p.k());
    if (end > start) {
      const Group& group =
          groups.emplace_back(whole, divided, i, Range{start, end - start}, addresses);
      const bool uses_gemv = !keeps_b && suits_gemv(plan, group.gemm.problem());
      group.gemm.multiply(group.addresses, kept.part(p, i), keeps_b, uses_gemv,
                          {.joint_work = &work}, threads);
    } else if (divided == Divided::K) {
      std::memset(p.result.of_batch(addresses.result, i), 0, p.m() * row_bytes);
    }
  }
  work.finish(threads);
  if (divided == Divided::Rows)
    std::memset(addresses.result + end * row_bytes, 0, (p.m() - end) * row_bytes);
}

}  // namespace tarry::cpu::gemm
