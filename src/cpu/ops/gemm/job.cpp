// A task prefetches the next strip while it works on one. Each slab's accumulators are finished,
// and go through the epilogue, while they are still in the cache.
#include "cpu/ops/gemm/job.h"

#include <cstring>
#include <optional>

#include "cpu/ops/gemm/staged_rows.h"
#include "cpu/support/parallel.h"
#include "runtime/processor.h"

namespace tarry::cpu::gemm {
namespace {

// A lone tile prefetches its own panel, this many bytes ahead. Intel's own prefetcher stops at the
// end of each page. AMD's needs help only while the tile is busy decoding, and a second stream far
// ahead slows it.
int64_t prefetch_distance(Packing packing) {
  if (runtime::is_amd()) return bits_of(packing) >= 32 ? 0 : 512;
  return 4096;
}

Range part_of_range(int64_t total, int64_t unit, int64_t i, int64_t parts) {
  if (parts == 1) return {0, total};
  const int64_t first = part_start(total, unit, i, parts);
  return {first, part_start(total, unit, i + 1, parts) - first};
}

// Gives one thread the rows of A, in the way that the job has chosen.
class RowLoader {
 public:
  RowLoader(const Job& job, Workspace& workspace) : job_(job), p_(job.problem) {
    const Blocking& blocking = job.blocking;
    if (blocking.a == AccessToA::Staged)
      staged_.emplace(job.method, job.format, blocking.loaded_rows, blocking.k, workspace);
    if (blocking.a == AccessToA::Indexed) {
      row_offsets_ = workspace.take<int64_t>(blocking.loaded_rows);
      k_offsets_ = workspace.take<int64_t>(blocking.k);
    }
    if (job.format.a_is_integers) terms_ = workspace.take<RowTerms>(blocking.loaded_rows);
  }

  const ABlock& load(int64_t index, Range rows, Range k) {
    if (std::exchange(loaded_, {index, rows, k}) == loaded_) return block_;
    const std::byte* const data = p_.a.of_batch(job_.addresses.a, index);
    const int64_t size = size_of(p_.a.dtype);
    if (staged_) {
      stage(*staged_, index, data, rows, k);
    } else if (row_offsets_ != nullptr) {
      p_.a.rows.list(rows.first, rows.count, row_offsets_);
      p_.a.columns.list(k.first, k.count, k_offsets_);
      block_ = {.data = data, .row_offsets = row_offsets_, .k_offsets = k_offsets_};
    } else {
      block_ = {.data = p_.a.at(data, rows.first, k.first),
                .row = p_.a.rows.stride * size,
                .step = p_.a.columns.stride * size,
                .is_from_memory = p_.a.columns.stride == 1};
    }
    block_.is_only_row = job_.is_one_row;
    return block_;
  }

  const RowTerms* terms(int64_t row) const { return terms_ != nullptr ? terms_ + row : nullptr; }

 private:
  void stage(StagedRows& staged, int64_t index, const std::byte* data, Range rows, Range k) {
    const auto least = [](ir::DType dtype) { return dtype == ir::DType::I8 ? INT8_MIN : 0; };
    const int32_t shift = least(job_.method.kernel().staged()) - least(p_.a.dtype);
    for (int64_t i = 0; i < rows.count && terms_ != nullptr; ++i) {
      const auto of_row = [&](const auto* array, const Strides& strides, auto otherwise) {
        return array ? array[strides.at(index, rows.first + i)] : otherwise;
      };
      const uint8_t bits = of_row(job_.addresses.row_zeros, p_.row_zeros, uint8_t{0});
      const int32_t zero = (p_.row_zeros_are_signed ? (bits ^ 0x80) + INT8_MIN : bits) + shift;
      // The accumulators of an A of zeros are only cleared, and so have no part of the shift.
      terms_[i] = {of_row(job_.addresses.row_scales, p_.row_scales, 1.F),
                   p_.a_is_zero ? zero - shift : zero, static_cast<int32_t>(-zero * p_.k())};
      if (staged.zeros() != nullptr) staged.zeros()[i] = zero;
    }
    block_ = staged.stage(p_.a, data, rows, k);
    for (int64_t i = 0; i < rows.count && terms_ != nullptr; ++i)
      terms_[i].total += staged.total(i);
  }

  const Job& job_;
  const Problem& p_;
  std::optional<StagedRows> staged_;
  int64_t* row_offsets_ = nullptr;
  int64_t* k_offsets_ = nullptr;
  RowTerms* terms_ = nullptr;
  std::tuple<int64_t, Range, Range> loaded_;
  ABlock block_;
};

// Gives one thread the strips of B, in the way that the job has chosen.
class StripLoader {
 public:
  StripLoader(const Job& job, Workspace& workspace)
      : job_(job), p_(job.problem), format_(job.format), own_format_(format_) {
    const Blocking& blocking = job.blocking;
    const int64_t panels = blocking.strip_columns / format_.width;
    if (format_.groups == 1) own_format_.group_k = blocking.k;
    if (blocking.b != AccessToB::Packed)
      own_ = workspace.take<std::byte>(panels * own_format_.panel_bytes());
    if (blocking.b == AccessToB::InPlace) {
      other_format_ = format_;
      other_format_.unpacked_row = p_.b.columns.stride * size_of(p_.b.dtype);
    }
    if (job.method.expander) {
      const KernelDescriptor& kernel = job.method.kernel();
      other_format_ = {
          .packing = kernel.b, .kr = kernel.kr, .width = format_.width, .group_k = blocking.k};
      expanded_ = workspace.take<std::byte>(panels * other_format_.panel_bytes());
    }
    if (job.method.kernels->options.scales_groups) {
      column_sums_ = workspace.take<std::byte>(panels * blocking.k / format_.group_k *
                                               format_.parameter_row());
    }
  }

  // The strip that starts at column `j` of a block that ends at `end`. The kernels read whole
  // vectors, so a last part of one is a strip by itself, and is packed.
  Range strip_from(int64_t j, int64_t end) const {
    const int64_t count = std::min(job_.blocking.strip_columns, end - j);
    const int64_t whole = count & -job_.method.kernels->lanes;
    return {j, job_.blocking.b == AccessToB::InPlace && whole > 0 ? whole : count};
  }

  BBlock load(int64_t index, Range columns, Range k) {
    if (job_.blocking.b == AccessToB::Packed) {
      const std::byte* const panels = panel_at(index, columns.first);
      return {panels, &format_, columns.count, p_.zeros_are_added, 0, column_sums_};
    }
    if (job_.blocking.b == AccessToB::InPlace && columns.count >= job_.method.kernels->lanes)
      return {source_at(index, columns.first, 0), &other_format_, columns.count};
    if (std::exchange(packed_, {p_.b.batch_stride == 0 ? 0 : index, columns, k}) != packed_ ||
        !is_float(p_.b.dtype)) {
      pack_panels(job_.plan, p_, own_format_, job_.addresses.weights, index, columns, k, own_);
    }
    return {own_, &own_format_, columns.count, p_.zeros_are_added, k.first, column_sums_};
  }

  // The panels as the kernels read them.
  BBlock expanded(const BBlock& b, Range k) const {
    if (expanded_ == nullptr) return b;
    TileCall call = b.call_for(k);
    call.panels = 1;
    call.prefetch = call.elements + prefetch_distance(format_.packing);
    call.prefetch_bytes = format_.bytes_of(kUnrolledK);
    for (int64_t p = 0; p < b.panels(); ++p) {
      call.c = expanded_ + p * other_format_.panel_bytes();
      job_.method.expander->run(&call);
      for (const std::byte** part : {&call.elements, &call.scales, &call.zeros, &call.prefetch}) {
        if (*part != nullptr) *part += call.panel_bytes;
      }
    }
    return {expanded_, &other_format_, b.columns, false, k.first};
  }

  // What is to be fetched from memory while `task` multiplies by the strip `columns`.
  PrefetchStream stream_after(const Job::Task& task, Range columns, Range k) const {
    const Blocking& blocking = job_.blocking;
    const bool is_packed = blocking.b == AccessToB::Packed;
    if (blocking.streams > 1) return {};
    if (!is_packed && (p_.m() > kFewRows || !p_.b.is_regular())) return {};
    if (!is_packed && columns.end() == p_.n() && k.end() == task.k.end()) return {};
    const int64_t panel = format_.panel_bytes();
    const int64_t panels = ceil_div(columns.count, format_.width);
    const int64_t steps = step_count(job_.method.kernel(), task.rows.count, panels, k.count);
    if (is_packed && task.rows.count <= blocking.mr && k.count == format_.k() && !expanded_) {
      const int64_t ahead = format_.elements_at() + prefetch_distance(format_.packing);
      return {panel_at(task.index, columns.first) + ahead, panel, panels, panel, steps};
    }
    // After a block's last strip comes its first with the next K, or else the next block.
    if (columns.end() < task.columns.end()) {
      columns.first = columns.end();
    } else {
      const bool turns_back = k.end() < task.k.end();
      columns.first = turns_back ? task.columns.first : columns.end();
      k.first = turns_back ? k.end() : task.k.first;
      k.count = std::min(blocking.k, task.k.end() - k.first);
    }
    columns.count = std::min(panels * format_.width, p_.n() - columns.first);
    if (columns.count == 0) return {};
    if (is_packed) {
      const int64_t start = k.first == 0 ? 0 : format_.elements_at(k.first);
      return {panel_at(task.index, columns.first) + start, format_.elements_at(k.end()) - start,
              ceil_div(columns.count, format_.width), panel, steps};
    }
    const std::byte* const start = source_at(task.index, columns.first, k.first);
    const int64_t size = size_of(p_.b.dtype);
    k.count = std::min(k.count, p_.k() - k.first);
    if (p_.b.columns.stride == 1)
      return {start, k.count * size, columns.count, p_.b.rows.stride * size, steps};
    if (p_.b.rows.stride != 1) return {};
    return {start, columns.count * size, k.count, p_.b.columns.stride * size, steps};
  }

 private:
  const std::byte* panel_at(int64_t index, int64_t column) const {
    return job_.packed.panels(p_, index) + column / format_.width * format_.panel_bytes();
  }
  const std::byte* source_at(int64_t index, int64_t column, int64_t k) const {
    return p_.b.at(p_.b.of_batch(job_.addresses.weights[0], index), column, k);
  }

  const Job& job_;
  const Problem& p_;
  const PanelFormat& format_;
  PanelFormat own_format_;    // of a strip that the task packs
  PanelFormat other_format_;  // of a strip that is expanded, or read in place
  std::byte* own_ = nullptr;
  std::byte* expanded_ = nullptr;
  std::byte* column_sums_ = nullptr;
  std::tuple<int64_t, Range, Range> packed_;  // what `own_` holds
};

// One thread's buffers, and the tasks that it runs.
class Worker {
 public:
  explicit Worker(const Job& job)
      : job_(job),
        blocking_(job.blocking),
        kernels_(blocking_.a == AccessToA::Indexed ? *job.plan.indexed : *job.method.kernels),
        scope_(kernels_),
        a_(job, workspace_),
        b_(job, workspace_) {}

  void run(const Job::Task& task) {
    // Unless they must last from one block of K to the next, the accumulators are one slab's.
    const bool is_one_slab = task.c.data == nullptr && blocking_.k >= job_.format.k();
    const ByteMatrix<std::byte> c = task.c.data != nullptr ? task.c : own_accumulators(is_one_slab);
    for (Range k{task.k.first, 0}; k.end() < task.k.end();) {
      k = {k.end(), std::min(blocking_.k, task.k.end() - k.end())};
      for (Range columns{task.columns.first, 0}; columns.end() < task.columns.end();) {
        columns = b_.strip_from(columns.end(), task.columns.end());
        const int64_t across = (columns.first - task.columns.first) * job_.accumulator_bytes;
        multiply_strip(task, columns, k, c.from(0, across), is_one_slab);
      }
    }
  }

 private:
  ByteMatrix<std::byte> own_accumulators(bool is_one_slab) {
    if (own_c_.data != nullptr) return own_c_;
    const int64_t rows = round_up(is_one_slab ? 1 : blocking_.rows, blocking_.slab_rows);
    const int64_t stride =
        conflict_free_stride<std::byte>(blocking_.columns * job_.accumulator_bytes);
    return own_c_ = {workspace_.take<std::byte>(rows * stride), stride};
  }

  void multiply_strip(const Job::Task& task, Range columns, Range k, ByteMatrix<std::byte> c,
                      bool is_one_slab) {
    const BBlock b = b_.load(task.index, columns, k);
    const BBlock read = b_.expanded(b, k);
    PrefetchStream prefetch = b_.stream_after(task, columns, k);
    const bool needs_storing =
        task.c.data == nullptr || (blocking_.k_parts == 1 && job_.output.has_work_in_place());
    std::optional<int64_t> stream_distance;
    if (blocking_.streams > 1) stream_distance = prefetch_distance(job_.format.packing);
    const bool loads_slabs = blocking_.loaded_rows < task.rows.count;
    for (int64_t i = 0; i < task.rows.count; i += blocking_.slab_rows) {
      const Range slab{task.rows.first + i, std::min(blocking_.slab_rows, task.rows.count - i)};
      const ABlock& a = a_.load(task.index, loads_slabs ? slab : task.rows, k);
      const Range rows{loads_slabs ? 0 : i, slab.count};
      const ByteMatrix<std::byte> target = c.from(is_one_slab ? 0 : i);
      if (job_.problem.a_is_zero) {
        for (int64_t r = 0; r < slab.count; ++r)
          std::memset(target.from(r).data, 0, b.panels() * job_.format.parameter_row());
      } else {
        multiply_block(
            kernels_, a, read,
            {rows, k, target, k.first > task.k.first, blocking_.k_per_tile, stream_distance},
            &prefetch);
      }
      if (k.end() == task.k.end() && needs_storing)
        job_.output.store(target, task.index, slab, columns, a_.terms(rows.first), b);
    }
  }

  const Job& job_;
  const Blocking& blocking_;
  const MicroKernels& kernels_;
  const TileScope scope_;
  Workspace workspace_;
  RowLoader a_;
  StripLoader b_;
  ByteMatrix<std::byte> own_c_;
};

void run_gemv(const Job& job, const Job::Task& task) {
  const Problem& p = job.problem;
  const int64_t size = job.accumulator_bytes;
  const Range k{task.k.first, std::min(task.k.end(), p.k()) - task.k.first};
  Workspace workspace;
  const auto take_rows = [&](int64_t length) {
    const int64_t stride = conflict_free_stride<std::byte>(length * size);
    return ByteMatrix<std::byte>{workspace.take<std::byte>(p.m() * stride), stride};
  };
  const ByteMatrix<std::byte> a = take_rows(k.count);
  const ByteMatrix<std::byte> c = task.c.data != nullptr ? task.c : take_rows(task.columns.count);
  job.plan.widener.to_rows(p.a, p.a.of_batch(job.addresses.a, task.index), task.rows, k, a.data,
                           a.row);
  const std::byte* const b =
      p.b.at(p.b.of_batch(job.addresses.weights[0], task.index), task.columns.first, k.first);
  GemvKernels::GemvCall call{b,       p.b.rows.stride, task.columns.count,
                             k.count, a.data,          a.row / size,
                             c.data,  c.row / size,    p.m()};
  if (is_k_major(p.b)) {
    job.plan.gemv->dot_rows(&call);
  } else {
    for (int64_t i = 0; i < p.m(); ++i) std::memset(c.from(i).data, 0, task.columns.count * size);
    call.matrix_row = p.b.columns.stride;
    std::swap(call.rows, call.columns);
    job.plan.gemv->sum_rows(&call);
  }
  if (job.blocking.k_parts == 1) job.output.store(c, task.index, task.rows, task.columns);
}

}  // namespace

Job::Job(const Plan& plan, const Problem& problem, const Addresses& addresses, PackedMatrix kept,
         const Blocking::Given& given, const Epilogue* epilogue, bool is_transposed)
    : plan(plan),
      problem(problem),
      addresses(addresses),
      packed(std::move(kept)),
      format(packed ? packed.format() : plan.format(problem.n(), problem.k(), problem.groups())),
      method(plan.method(format.packing, problem.m())),
      blocking(plan, problem, format, given),
      output(plan, problem, this->addresses, epilogue, is_transposed),
      accumulator_bytes(size_of(plan.accumulator_dtype)),
      is_one_row(problem.m() == 1 && !is_transposed) {
  tasks = problem.batch * blocking.k_parts * blocking.row_blocks * blocking.column_blocks;
  if (blocking.k_parts == 1) return;
  part_row_ =
      conflict_free_stride<std::byte>(round_up(problem.n(), format.width) * accumulator_bytes);
  parts_ = runtime::allocate(problem.batch * blocking.k_parts * round_up(problem.m(), blocking.mr) *
                             part_row_);
}

ByteMatrix<std::byte> Job::part_of(int64_t index, int64_t part) const {
  return ByteMatrix<std::byte>{parts_->data(), part_row_}.from((index * blocking.k_parts + part) *
                                                               round_up(problem.m(), blocking.mr));
}

Job::Task Job::task(int64_t number) const {
  const auto next_digit = [&](int64_t base) {
    return base == 1 ? 0 : std::exchange(number, number / base) % base;
  };
  const Range columns = part_of_range(problem.n(), blocking.streams * format.width,
                                      next_digit(blocking.column_blocks), blocking.column_blocks);
  const Range rows =
      part_of_range(problem.m(), blocking.mr, next_digit(blocking.row_blocks), blocking.row_blocks);
  const int64_t part = next_digit(blocking.k_parts);
  ByteMatrix<std::byte> c;
  if (parts_ || blocking.accumulates_in_result)
    c = parts_ ? part_of(number, part) : output.in_place(number);
  if (c.data != nullptr) c = c.from(rows.first, columns.first * accumulator_bytes);
  return {number, rows, columns, part_of_range(format.k(), kKPartUnit, part, blocking.k_parts), c};
}

void Job::run(const JointWork::Next& next) const {
  std::optional<Worker> worker;
  for (int64_t number = next(); number >= 0; number = next()) {
    if (blocking.b == AccessToB::Gemv) {
      run_gemv(*this, task(number));
    } else {
      (worker ? *worker : worker.emplace(*this)).run(task(number));
    }
  }
}

void Job::add_parts(const Threads& threads) const {
  if (!parts_) return;
  constexpr int64_t kRows = 16;
  constexpr int64_t kColumns = 256;
  const int64_t down = ceil_div(problem.m(), kRows);
  const int64_t across = ceil_div(problem.n(), kColumns);
  const auto add_block = [&]<class T>(T, int64_t block) {
    const int64_t index = block / across / down;
    const Range rows = part_of_range(problem.m(), kRows, block / across % down, down);
    const Range columns = part_of_range(problem.n(), kColumns, block % across, across);
    const auto of_part = [&](int64_t part) {
      return Matrix<T>{reinterpret_cast<T*>(part_of(index, part).data),
                       part_row_ / accumulator_bytes, 1}
          .from(rows.first, columns.first);
    };
    for (int64_t part = 1; part < blocking.k_parts; ++part)
      add_rows(of_part(part).read(), rows.count, columns.count, of_part(0));
    output.store(as_bytes(of_part(0)), index, rows, columns);
  };
  const int64_t additions = problem.batch * blocking.k_parts * problem.m() * problem.n();
  run_tasks(threads, team_for(threads, additions), problem.batch * down * across, [&](int64_t i) {
    accumulator_bytes == sizeof(float) ? add_block(float{}, i) : add_block(double{}, i);
  });
}

}  // namespace tarry::cpu::gemm
