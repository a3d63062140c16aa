#include "cpu/ops/gemm/gemm.h"

#include "cpu/ops/gemm/job.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu::gemm {
namespace {

using Lifetime = PackedMatrix::Lifetime;

// For `team_for`, in the time of one vector instruction: the multiply-adds that a lane does, and
// the bytes of the operands that arrive from memory.
constexpr int64_t kMultiplyAddsPerWork = 4;
constexpr int64_t kBytesPerWork = 8;
// A smaller matrix of float32 or float64 is packed within the caches, at little cost.
constexpr int64_t kMinKeptElements = 1 << 14;
// The transposed GEMM has costs that the estimate leaves out, so it must save at least this share.
constexpr double kMinSaving = 0.03;

void run_job(Job&& job, int64_t team, const Threads& threads) {
  if (job.blocking.b == AccessToB::Packed && !job.packed)
    job.packed =
        PackedMatrix::of(job.plan, job.problem, job.addresses.weights, Lifetime::OneRun, threads);
  run_team(threads, team, job.tasks,
           [&job](Tasks& tasks) { job.run([&tasks] { return tasks.next(); }); });
  job.add_parts(threads);
}

}  // namespace

Gemm::Gemm(std::shared_ptr<const Plan> given_plan, Problem problem, bool may_keep_b)
    : plan_(std::move(given_plan)), problem_(std::move(problem)) {
  const Plan& plan = *plan_;
  const Problem& p = problem_;
  const int64_t multiply_adds = p.m() * p.n() / plan.finisher->lanes / kMultiplyAddsPerWork;
  work_ = p.batch * p.k() *
          (multiply_adds + ceil_div(std::max(p.m(), p.n()) * size_of(p.b.dtype), kBytesPerWork));
  is_worth_keeping_ = may_keep_b && (!plan.reads_in_place || p.n() * p.k() >= kMinKeptElements);
  if (plan.reads_in_place && p.a.dtype == p.b.dtype && p.m() > 1) {
    Problem turned = p.transposed();
    const bool is_gemv = p.n() == 1 && suits_gemv(plan, turned);
    const double cost = is_gemv ? 0 : estimated_cost(plan, turned, false) / (1 - kMinSaving);
    is_worth_keeping_ &= estimated_cost(plan, p, true) <= cost;
    if (cost < estimated_cost(plan, p, false)) transposed_ = std::move(turned);
  }
  if (may_keep_b) key_ = PackedMatrix::key_for(plan, p);
}

PackedMatrix Gemm::find_kept(const Addresses& addresses, Weights& weights,
                             const Threads& threads) const {
  const PanelFormat format = plan_->format(problem_.n(), problem_.k(), problem_.groups());
  const auto pack = [&] {
    const Lifetime lifetime = weights.is_only_being_packed() ? Lifetime::Stored : Lifetime::Kept;
    return PackedMatrix::of(*plan_, problem_, addresses.weights, lifetime, threads).buffer();
  };
  PackedMatrix kept(weights.find(
      {.key = key_,
       .bytes = PackedMatrix::bytes_for(problem_, format),
       .are_integers = is_integer(format.packing),
       .are_narrowed = size_of(problem_.b.dtype) * int64_t{8} > bits_of(format.packing),
       .pack = std::cref(pack),
       .unpacker = [this](size_t i) { return PackedMatrix::unpacker_for(*plan_, problem_, i); }}));
  if (!kept) weights.load();
  return kept;
}

void Gemm::run(const Addresses& addresses, const Routine::Frame& frame,
               const Threads& threads) const {
  Weights* const weights = frame.weights;
  const bool may_keep_b = weights != nullptr && may_keep(*weights);
  // GEMV gains too little from packing to pay for it each time, or in memory.
  const bool uses_gemv = suits_gemv(*plan_, problem_) &&
                         (!may_keep_b || (!weights->must_be_packed() &&
                                          (problem_.batch > 1 || !weights->is_free_to_keep())));
  PackedMatrix kept(nullptr);
  if (may_keep_b && !uses_gemv) {
    kept = find_kept(addresses, *weights, threads);
    if (weights->is_only_being_packed()) return;
  } else if (weights != nullptr) {
    weights->load();
  }
  multiply(addresses, std::move(kept), may_keep_b, uses_gemv, frame, threads);
}

void Gemm::multiply(const Addresses& addresses, PackedMatrix kept, bool may_keep_b, bool uses_gemv,
                    const Routine::Frame& frame, const Threads& threads) const {
  const Plan& plan = *plan_;
  const Problem& problem = problem_;
  const int64_t team = team_for(threads, work_);
  Blocking::Given given{team, k_parts_for(plan, problem, uses_gemv, team), uses_gemv,
                        static_cast<bool>(kept), may_keep_b};

  // Weights that are not kept may lie in memory that the next GEMM of a group reuses.
  if (kept && frame.joint_work != nullptr && given.k_parts == 1) {
    given.team = threads.count();
    auto job =
        std::make_unique<Job>(plan, problem, addresses, std::move(kept), given, nullptr, false);
    job->work = work_;
    return frame.joint_work->add(std::move(job));
  }
  if (kept || given.uses_gemv || !transposed_) {
    return run_job({plan, problem, addresses, std::move(kept), given, frame.epilogue, false},
                   given.team, threads);
  }
  const Problem& turned = *transposed_;
  given.uses_gemv = problem.n() == 1 && suits_gemv(plan, turned);
  given.k_parts = k_parts_for(plan, turned, given.uses_gemv, given.team);
  const Addresses swapped{
      addresses.weights[0], {&addresses.a, 1}, addresses.result, addresses.bias};
  run_job({plan, turned, swapped, PackedMatrix(nullptr), given, frame.epilogue, true}, given.team,
          threads);
}

// Counts a packed copy of B, the parts of K, and for each thread its least blocks of rows and of
// columns.
int64_t Gemm::scratch_bytes(int64_t team) const {
  const Plan& plan = *plan_;
  const Problem& p = problem_;
  const PanelFormat format = plan.format(p.n(), p.k(), p.groups());
  const int64_t size = size_of(plan.accumulator_dtype);
  const int64_t parts = k_parts_for(plan, p, suits_gemv(plan, p), team);
  const int64_t partial = parts == 1 ? 0 : 2 * p.batch * parts * p.m() * p.n() * size;
  if (plan.reads_in_place) return partial;
  const int64_t rows = std::min(p.m(), kMinBlockRows) + 2 * format.width;
  return partial + PackedMatrix::bytes_for(p, format) + team * rows * format.k() * size;
}

}  // namespace tarry::cpu::gemm
