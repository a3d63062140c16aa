#include "cpu/ops/gemm/gemm.h"

#include "cpu/ops/gemm/job.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu::gemm {
namespace {

// For `team_for`, in the time of one vector instruction: the multiply-adds that a lane does, and
// the bytes of the operands that arrive from memory.
constexpr int64_t kMultiplyAddsPerWork = 4;
constexpr int64_t kBytesPerWork = 8;
// A smaller matrix of float32 or float64 is packed within the caches, at little cost.
constexpr int64_t kMinKeptElements = 1 << 14;
// The transposed GEMM has costs that the estimate leaves out, so it must save at least this share.
constexpr double kMinSaving = 0.03;

// Whether to compute B @ A' instead, which packs A and reads B where it lies.
bool is_quicker_transposed(const Plan& plan, const Problem& p, bool b_is_packed) {
  if (!plan.reads_in_place || p.a.dtype != p.b.dtype || p.m() == 1) return false;
  const Problem turned = p.transposed();
  if (p.n() == 1 && suits_gemv(plan, turned)) return true;
  return estimated_cost(plan, turned, false) <
         (1 - kMinSaving) * estimated_cost(plan, p, b_is_packed);
}

PackedMatrix find_kept(const Plan& plan, const Problem& problem, const Addresses& addresses,
                       Weights& weights, const Threads& threads) {
  const PanelFormat format = plan.format(problem.n(), problem.k(), problem.groups());
  return PackedMatrix(weights.find(
      {.key = PackedMatrix::key_for(plan, problem),
       .bytes = PackedMatrix::bytes_for(problem, format),
       .are_integers = is_integer(format.packing),
       .are_narrowed = size_of(problem.b.dtype) * int64_t{8} > bits_of(format.packing),
       .pack =
           [&] {
             return PackedMatrix::of(plan, problem, addresses.weights, true, threads).buffer();
           },
       .unpacker = [&](size_t i) { return PackedMatrix::unpacker_for(plan, problem, i); }}));
}

void run(Job&& job, int64_t team, const Threads& threads) {
  if (job.blocking.b == AccessToB::Packed && !job.packed)
    job.packed = PackedMatrix::of(job.plan, job.problem, job.addresses.weights, false, threads);
  run_team(threads, team, job.tasks,
           [&job](Tasks& tasks) { job.run([&tasks] { return tasks.next(); }); });
  job.add_parts(threads);
}

}  // namespace

int64_t work_of(const Plan& plan, const Problem& p) {
  const int64_t multiply_adds = p.m() * p.n() / plan.finisher->lanes / kMultiplyAddsPerWork;
  return p.batch * p.k() *
         (multiply_adds + ceil_div(std::max(p.m(), p.n()) * size_of(p.b.dtype), kBytesPerWork));
}

void multiply(const Plan& plan, const Problem& problem, const Addresses& addresses,
              const Routine::Frame& frame, const Threads& threads) {
  Weights* const weights = frame.weights;
  const int64_t work = work_of(plan, problem);
  Blocking::Given given{.team = team_for(threads, work)};
  given.may_keep_b = weights != nullptr && weights->may_be_kept() &&
                     (!plan.reads_in_place || (problem.n() * problem.k() >= kMinKeptElements &&
                                               !is_quicker_transposed(plan, problem, true)));
  // GEMV gains too little from packing to pay for it each time, or in memory.
  given.uses_gemv = suits_gemv(plan, problem) &&
                    (!given.may_keep_b || problem.batch > 1 || !weights->is_free_to_keep());
  given.k_parts = k_parts_for(plan, problem, given.uses_gemv, given.team);
  PackedMatrix kept(nullptr);
  if (given.may_keep_b && !given.uses_gemv)
    kept = find_kept(plan, problem, addresses, *weights, threads);
  given.b_is_packed = static_cast<bool>(kept);
  if (!kept && weights != nullptr) weights->load();

  // Weights that are not kept may lie in memory that the next GEMM of a group reuses.
  if (kept && frame.joint_work != nullptr && given.k_parts == 1) {
    given.team = threads.count();
    auto job =
        std::make_unique<Job>(plan, problem, addresses, std::move(kept), given, nullptr, false);
    job->work = work;
    return frame.joint_work->add(std::move(job));
  }
  if (kept || given.uses_gemv || !is_quicker_transposed(plan, problem, false)) {
    return run({plan, problem, addresses, std::move(kept), given, frame.epilogue, false},
               given.team, threads);
  }
  const Problem turned = problem.transposed();
  given.uses_gemv = problem.n() == 1 && suits_gemv(plan, turned);
  given.k_parts = k_parts_for(plan, turned, given.uses_gemv, given.team);
  const Addresses swapped{
      addresses.weights[0], {&addresses.a, 1}, addresses.result, addresses.bias};
  run({plan, turned, swapped, PackedMatrix(nullptr), given, frame.epilogue, true}, given.team,
      threads);
}

// Counts a packed copy of B, the parts of K, and for each thread its least blocks of rows and of
// columns.
int64_t scratch_bytes(const Plan& plan, const Problem& p, int64_t team) {
  const PanelFormat format = plan.format(p.n(), p.k(), p.groups());
  const int64_t size = size_of(plan.accumulator_dtype);
  const int64_t parts = k_parts_for(plan, p, suits_gemv(plan, p), team);
  const int64_t partial = parts == 1 ? 0 : 2 * p.batch * parts * p.m() * p.n() * size;
  if (plan.reads_in_place) return partial;
  const int64_t rows = std::min(p.m(), kMinBlockRows) + 2 * format.width;
  return partial + PackedMatrix::bytes_for(p, format) + team * rows * format.k() * size;
}

}  // namespace tarry::cpu::gemm
