// A task (blocking.h) prefetches the next strip while it works on one. Each slab's sums are
// finished, and go through the epilogue, while they are still in L1.
#include "cpu/ops/gemm/gemm.h"

#include <cstring>

#include "cpu/ops/gemm/blocking.h"
#include "cpu/ops/gemm/output.h"
#include "cpu/ops/gemm/packed_matrix.h"
#include "cpu/support/joint_work.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu::gemm {
namespace {

// For `team_for`, in the time of one vector instruction: the multiply-adds that a lane does, and
// the bytes of `b` that arrive from memory.
constexpr int64_t kMultiplyAddsPerWork = 8;
constexpr int64_t kBytesPerWork = 4;

// A lone tile prefetches its own panel, this many bytes ahead. Intel's own prefetcher stops at the
// end of each page. AMD's needs help only while the tile is busy decoding, and a second stream far
// ahead slows it.
int64_t prefetch_distance([[maybe_unused]] Packing packing) {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return packing == Packing::F32 ? 0 : 512;
#endif
  return 4096;
}

int64_t work_of(const Plan& plan, const Problem& p) {
  const int64_t elements = p.batch * p.columns() * p.depth();
  return elements * p.rows() / plan.finisher->lanes / kMultiplyAddsPerWork +
         elements * size_of(p.b.dtype) / kBytesPerWork;
}

// What the threads of one multiplication share.
struct Job final : JointWork::Piece {
  Job(const Plan& plan, const Problem& problem, const Addresses& addresses,
      const Epilogue* epilogue, PackedMatrix kept, int64_t team)
      : plan(plan),
        problem(problem),
        addresses(addresses),
        packed(std::move(kept)),
        format(packed ? packed.format() : plan.format(problem.depth(), problem.groups())),
        method(plan.method(format.packing, problem.rows())),
        blocking(problem, method, format, team),
        output(plan, problem, this->addresses, epilogue) {
    tasks = problem.batch * blocking.row_blocks * blocking.column_blocks;
    work = work_of(plan, problem);
  }

  void run(const JointWork::Next& next) const override;

  const Plan& plan;
  const Problem& problem;
  const Addresses addresses;
  PackedMatrix packed;  // if it is empty, each task packs its own panels
  const PanelFormat format;
  const Method& method;
  const Blocking blocking;
  const Output output;
};

// A job's members, under their own names.
struct Shared {
  const Plan& plan;
  const Problem& problem;
  const Addresses& addresses;
  const PanelFormat& format;
  const Method& method;
  const Blocking& blocking;
  const PackedMatrix& packed;
  const Output& output;
};

// One thread's buffers, and the tasks that it runs.
class Worker : Shared {
 public:
  explicit Worker(const Shared& job)
      : Shared(job),
        kind_(method.kernels->kind),
        scope_(*method.kernels),
        a_(method, format, blocking.rows, blocking.depth, workspace_),
        is_deep_(blocking.depth < format.depth()),
        sums_row_(conflict_free_stride<float>(blocking.columns)),
        sums_(workspace_.take<std::byte>(
            (is_deep_ ? round_up(blocking.rows, blocking.slab_rows) : blocking.slab_rows) *
            sums_row_ * kWordBytes)),
        expanded_format_{
            .packing = kind_.packing, .width = format.width, .group_depth = blocking.depth} {
    const int64_t panels = blocking.strip_panels;
    if (!packed) own_panels_ = workspace_.take<std::byte>(panels * format.panel_bytes());
    if (method.expander)
      expanded_ = workspace_.take<std::byte>(panels * expanded_format_.panel_bytes());
    if (format.a_is_integers) row_terms_ = workspace_.take<RowTerms>(blocking.rows);
    if (kind_.scales_groups) {
      const int64_t groups = blocking.depth / format.group_depth;
      column_sums_ = workspace_.take<std::byte>(panels * groups * format.row_bytes());
    }
  }

  void run(int64_t task) {
    const int64_t row_block = task / blocking.column_blocks;
    product_ = row_block / blocking.row_blocks;
    rows_ = part(problem.rows(), kind_.most_rows(), row_block % blocking.row_blocks,
                 blocking.row_blocks);
    const Range block = part(problem.columns(), format.width, task % blocking.column_blocks,
                             blocking.column_blocks);
    const int64_t width = blocking.strip_panels * format.width;
    for (int64_t k = 0; k < format.depth(); k += blocking.depth) {
      const Range depth = depth_from(k);
      if (is_deep_ || std::exchange(staged_block_, row_block) != row_block) stage(depth);
      for (int64_t j = block.first; j < block.end(); j += width) {
        const Range columns{j, std::min(width, block.end() - j)};
        // After a block's last strip comes its first at the next depth, or else the next block.
        const bool turns_back = columns.end() == block.end() && depth.end() < format.depth();
        const bool moves_on = columns.end() == block.end() && !turns_back;
        const Strip next{turns_back ? block.first : columns.end(),
                         depth_from(turns_back ? depth.end()
                                    : moves_on ? 0
                                               : k)};
        multiply_strip(columns, depth, sums_ + (j - block.first) * kWordBytes, next);
      }
    }
  }

 private:
  struct Strip {
    int64_t first_column;
    Range depth;
  };

  static Range part(int64_t total, int64_t unit, int64_t i, int64_t parts) {
    const int64_t first = part_start(total, unit, i, parts);
    return {first, part_start(total, unit, i + 1, parts) - first};
  }
  Range depth_from(int64_t k) const { return {k, std::min(blocking.depth, format.depth() - k)}; }

  const std::byte* panel_at(int64_t column) const {
    return packed.panels(problem, product_) + column / format.width * format.panel_bytes();
  }

  void multiply_strip(Range columns, Range depth, std::byte* sums, const Strip& next) {
    if (!packed)
      pack_panels(plan, problem, format, addresses.weights, product_, columns, own_panels_);
    const PanelBlock b{packed ? panel_at(columns.first) : own_panels_,
                       &format,
                       ceil_div(columns.count, format.width),
                       problem.zeros_are_added,
                       0,
                       column_sums_};
    const PanelBlock read = method.expander ? expand(b, depth) : b;
    PrefetchStream prefetch = stream_for(b, depth, next);
    for (int64_t i = 0; i < rows_.count; i += blocking.slab_rows) {
      const int64_t count = std::min(blocking.slab_rows, rows_.count - i);
      std::byte* const slab = sums + (is_deep_ ? i * sums_row_ * kWordBytes : 0);
      if (problem.a_is_zero) {
        std::memset(slab, 0, count * sums_row_ * kWordBytes);
      } else {
        a_.multiply({i, count}, read, slab, sums_row_, depth.first > 0, prefetch);
      }
      if (depth.end() < format.depth()) continue;
      output.store(
          {.sums = slab, .sums_row = sums_row_, .row_terms = row_terms_ + (row_terms_ ? i : 0)},
          product_, {rows_.first + i, count}, columns, b);
    }
  }

  void stage(Range depth) {
    const int32_t shift = problem.a.dtype == ir::DType::I8 ? -INT8_MIN : 0;
    for (int64_t i = 0; i < rows_.count && row_terms_ != nullptr; ++i) {
      const auto of_row = [&](const auto* array, const RowStrides& strides, auto otherwise) {
        return array ? array[strides.at(product_, rows_.first + i)] : otherwise;
      };
      const uint8_t bits = of_row(addresses.row_zeros, problem.row_zeros, uint8_t{0});
      const int32_t zero = (problem.row_zeros_are_signed ? (bits ^ 0x80) + INT8_MIN : bits) + shift;
      row_terms_[i] = {of_row(addresses.row_scales, problem.row_scales, 1.F), zero,
                       static_cast<int32_t>(-zero * problem.depth())};
      if (kind_.scales_groups) a_.zeros()[i] = zero;
    }
    a_.stage(problem.a, problem.a.of_batch(addresses.a, product_), rows_, depth);
    for (int64_t i = 0; i < rows_.count && row_terms_ != nullptr; ++i)
      row_terms_[i].total += a_.total(i);
  }

  PanelBlock expand(const PanelBlock& b, Range depth) const {
    TileCall call = b.call_for(depth, kVectorStep);
    call.panels = 1;
    call.prefetch = call.elements + prefetch_distance(format.packing);
    call.prefetch_bytes = format.elements_at(kVectorStep) - format.elements_at();
    for (int64_t p = 0; p < b.count; ++p) {
      call.sums = expanded_ + p * expanded_format_.panel_bytes();
      method.expander->run(&call);
      for (const std::byte** part : {&call.elements, &call.scales, &call.zeros, &call.prefetch}) {
        if (*part != nullptr) *part += format.panel_bytes();
      }
    }
    return {expanded_, &expanded_format_, b.count, false, depth.first};
  }

  // What is to be fetched from memory during the steps of `b`.
  PrefetchStream stream_for(const PanelBlock& b, Range depth, const Strip& next) const {
    const int64_t tiles = ceil_div(rows_.count, kind_.most_rows());
    const int64_t steps = tiles * b.count * depth.count / kind_.step();
    const int64_t panel = format.panel_bytes();
    if (packed && tiles == 1 && !is_deep_ && !method.expander) {
      return {b.data + format.elements_at() + prefetch_distance(format.packing), panel, b.count,
              panel, steps};
    }
    const int64_t columns = std::min(b.count * format.width, problem.columns() - next.first_column);
    if (columns == 0) return {};
    if (packed) {
      const int64_t start = next.depth.first == 0 ? 0 : format.elements_at(next.depth.first);
      return {panel_at(next.first_column) + start, format.elements_at(next.depth.end()) - start,
              ceil_div(columns, format.width), panel, steps};
    }
    const Source& source = problem.b;
    if (!source.lines.is_regular() || source.lines.stride != problem.depth()) return {};
    const int64_t size = size_of(source.dtype);
    const int64_t line = problem.depth() * size;
    return {
        source.of_batch(addresses.weights[0], product_) + source.lines.at(next.first_column) * size,
        line, columns, line, steps};
  }

  const TileKind& kind_;
  const TileScope scope_;
  Workspace workspace_;
  StagedRows a_;
  std::byte* column_sums_ = nullptr;
  int64_t staged_block_ = -1;
  int64_t product_ = 0;  // these two are the task's
  Range rows_;
  bool is_deep_;
  int64_t sums_row_;
  std::byte* sums_;
  PanelFormat expanded_format_;
  std::byte* own_panels_ = nullptr;
  std::byte* expanded_ = nullptr;
  RowTerms* row_terms_ = nullptr;
};

void Job::run(const JointWork::Next& next) const {
  Worker worker({plan, problem, addresses, format, method, blocking, packed, output});
  for (int64_t task = next(); task >= 0; task = next()) worker.run(task);
}

bool suits_gemv(const Plan& plan, const Problem& p) {
  return plan.gemv && p.rows() <= GemvKernels::max_vectors(plan.gemv->lanes) &&
         p.b.lines.is_regular() && p.b.depth.is_regular() &&
         (p.b.depth.stride == 1 || p.b.lines.stride == 1);
}

// Reads `b` as it lies. Each task takes some of the columns.
void multiply_by_gemv(const Plan& plan, const Problem& p, const Addresses& addresses,
                      const Output& output, const Threads& threads) {
  const int64_t lanes = plan.gemv->lanes;
  const int64_t team = team_for(threads, work_of(plan, p));
  const int64_t parts = std::min(splits_per_job(p.batch, team), ceil_div(p.columns(), lanes));
  run_tasks(threads, team, p.batch * parts, [&](int64_t task) {
    const int64_t product = task / parts;
    const int64_t j = part_start(p.columns(), lanes, task % parts, parts);
    const int64_t columns = part_start(p.columns(), lanes, task % parts + 1, parts) - j;
    const int64_t a_row = conflict_free_stride<float>(p.depth());
    const int64_t sums_row = conflict_free_stride<float>(columns);
    Workspace workspace;
    auto* const a = workspace.take<std::byte>(p.rows() * a_row * kWordBytes);
    auto* const sums = workspace.take<std::byte>(p.rows() * sums_row * kWordBytes);
    plan.widener.to_lines(p.a, p.a.of_batch(addresses.a, product), {0, p.rows()}, {0, p.depth()}, a,
                          a_row * kWordBytes);
    const std::byte* const b = p.b.of_batch(addresses.weights[0], product) +
                               (p.b.lines.at(j) + p.b.depth.first()) * size_of(p.b.dtype);
    if (p.b.depth.stride == 1 && (p.depth() > 1 || p.b.lines.stride != 1)) {
      const GemvKernels::Call call{b,    p.b.lines.stride, columns, p.depth(), a, a_row,
                                   sums, sums_row,         p.rows()};
      plan.gemv->dot_rows(&call);
    } else {
      std::memset(sums, 0, p.rows() * sums_row * kWordBytes);
      const GemvKernels::Call call{b,    p.b.depth.stride, p.depth(), columns, a, a_row,
                                   sums, sums_row,         p.rows()};
      plan.gemv->sum_rows(&call);
    }
    output.store({.sums = sums, .sums_row = sums_row}, product, {0, p.rows()}, {j, columns});
  });
}

PackedMatrix find_kept(const Plan& plan, const Problem& problem, const Addresses& addresses,
                       Weights& weights, const Threads& threads) {
  const PanelFormat format = plan.format(problem.depth(), problem.groups());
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

}  // namespace

void multiply(const Plan& plan, const Problem& problem, const Addresses& addresses,
              const Routine::Frame& frame, const Threads& threads) {
  Weights* const weights = frame.weights;
  // Matrix-vector products gain too little from packing to pay for it each time, or in memory.
  const bool uses_gemv = suits_gemv(plan, problem) &&
                         (weights == nullptr || problem.batch > 1 || !weights->is_free_to_keep());
  PackedMatrix packed(nullptr);
  if (weights != nullptr) {
    if (!uses_gemv && weights->may_be_kept())
      packed = find_kept(plan, problem, addresses, *weights, threads);
    if (!packed) weights->load();
  }
  if (uses_gemv) {
    return multiply_by_gemv(plan, problem, addresses, {plan, problem, addresses, frame.epilogue},
                            threads);
  }
  // Weights that are not kept may lie in memory that the next sibling reuses.
  if (packed && frame.siblings != nullptr) {
    return frame.siblings->add(std::make_unique<Job>(plan, problem, addresses, nullptr,
                                                     std::move(packed), threads.count()));
  }
  const int64_t team = team_for(threads, work_of(plan, problem));
  Job job(plan, problem, addresses, frame.epilogue, std::move(packed), team);
  const bool is_read_again = job.blocking.row_blocks > 1 ||
                             job.blocking.depth < job.format.depth() ||
                             (problem.batch > 1 && problem.b.batch_stride == 0);
  if (!job.packed && is_read_again)
    job.packed = PackedMatrix::of(plan, problem, addresses.weights, false, threads);
  run_team(threads, team, job.tasks,
           [&job](Tasks& tasks) { job.run([&tasks] { return tasks.next(); }); });
}

// Counts a packed copy of `b`, and for each thread its least blocks of rows and of columns.
int64_t scratch_bytes(const Plan& plan, int64_t batch, int64_t rows, int64_t columns, int64_t depth,
                      int64_t groups, int64_t team) {
  const PanelFormat format = plan.format(depth, groups);
  const int64_t lines = std::min(rows, kLeastBlockRows) + 2 * format.width;
  return batch * ceil_div(columns, format.width) * format.panel_bytes() +
         team * lines * format.depth() * kWordBytes;
}

}  // namespace tarry::cpu::gemm
