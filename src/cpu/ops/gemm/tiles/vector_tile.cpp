#include "cpu/ops/gemm/tiles/vector_tile.h"

#include "cpu/codegen/emit.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu::gemm {
namespace {

// With fewer accumulators than this, each multiply-add would wait for the one before.
constexpr int kAccumulatorsInFlight = 4;

Reg i32(int64_t value) { return integer(value, "i32"); }

}  // namespace

VectorTile::VectorTile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape)
    : e_(e),
      kernel_(kernel),
      shape_(shape),
      rows_(shape.rows),
      vectors_(shape.vectors),
      chains_(chains_for(kernel, rows_, vectors_ / shape.panels)),
      element_(element_of(kernel.accumulator())),
      a_(e, shape),
      b_(e, kernel, shape),
      column_sums_(e.variable(e.reread(offsetof(TileCall, column_sums), "ptr"))) {
  for (int i = 0; i < chains_ * round_up(rows_, kernel.rows_at_once()) * vectors_; ++i)
    accumulators_.push_back(e.variable(zero(element_)));
}

void VectorTile::emit() {
  b_.for_panels([&](const Reg& c) {
    c_ = c;
    a_.rewind();
    shape_.scales_groups ? sum_scaled_groups() : sum_in_registers();
  });
}

void VectorTile::for_accumulators(const Visit& visit, bool masks) {
  const Reg stride = e_.reread(offsetof(TileCall, c_row), "i64");
  std::vector<Reg> rows;
  for (int r = 0; r < rows_; ++r)
    rows.push_back(e_.past(c_, e_.op("mul", row_number(e_, shape_, r), stride)));
  const auto visit_vectors = [&](int first, int end, const Reg& mask) {
    for (int r = 0; r < rows_; ++r) {
      for (int v = first; v < end; ++v)
        visit(r, v, e_.at(rows[r], integer(int64_t{v} * e_.lanes)), mask);
    }
  };
  if (!masks || !kernel_.takes_any_shape()) return visit_vectors(0, vectors_, {});
  visit_vectors(0, vectors_ - 1, {});
  const Reg last = e_.op("sub", e_.reread(offsetof(TileCall, columns), "i64"),
                         integer(int64_t{vectors_ - 1} * e_.lanes));
  e_.with_mask(last, [&](const Reg& mask) { visit_vectors(vectors_ - 1, vectors_, mask); });
}

void VectorTile::sum_in_registers() {
  // C may be the result itself, in memory. It is needed only at the end, by when it has arrived.
  if (kernel_.takes_any_shape()) {
    const auto prefetch = [&](int, int v, const Reg& at, const Reg&) {
      if (int64_t{v} * e_.target.vector_bytes % kCacheLineBytes == 0) e_.prefetch(at);
    };
    for_accumulators(prefetch, false);
  }
  // Zeros are the same in any layout.
  for (const Writer::Variable& each : accumulators_) e_.set(each, zero(element_));
  b_.for_groups(
      [&](const Reg&) { is(Instruction::Fma) ? b_.with_decoding([&] { steps(); }) : steps(); });
  swap_layout(rows_);
  const auto add_to_sum = [&](int r, int v, const Reg& x) {
    const Reg total = e_.op(element_ == "i32" ? "add" : "fadd", e_.get(sum(r, v)), x);
    // Arm's additions cannot read memory, and LLVM would load more of C than there are registers.
    e_.set(sum(r, v), e_.target.is_x86 ? total : e_.in_order(total));
  };
  for (int v = 0; v < vectors_ && chains_ > 1; ++v) add_to_sum(0, v, e_.get(sum(0, v, 1)));
  // Rows may repeat, so all of C is loaded before any of it is stored.
  e_.when(e_.compare("icmp ne", accumulates(), integer(0)), [&] {
    for_accumulators([&](int r, int v, const Reg& at, const Reg& mask) {
      add_to_sum(r, v, e_.load(at, element_, e_.lanes, mask));
    });
  });
  for_accumulators(
      [&](int r, int v, const Reg& at, const Reg& mask) { e_.store(at, e_.get(sum(r, v)), mask); });
}

// The registers hold a group's integer sums, so the totals of floats stay in memory.
void VectorTile::sum_scaled_groups() {
  e_.when(e_.compare("icmp eq", accumulates(), integer(0)), [&] {
    for_accumulators([&](int, int, const Reg& at, const Reg&) { e_.store(at, zero("float")); });
  });
  b_.for_groups([&](const Reg& group) {
    start_from_zero_points(group);
    swap_layout(rows_);
    steps();
    swap_layout(rows_);
    std::vector<Reg> scales;
    for (int v = 0; v < vectors_; ++v) scales.push_back(b_.scales(v));
    for_accumulators([&](int r, int v, const Reg& at, const Reg&) {
      const Reg part = e_.cast("sitofp", e_.get(sum(r, v)), "float");
      e_.store(at, e_.intrinsic("fmuladd", {part, scales[v], e_.vector(at)}));
    });
  });
}

void VectorTile::write_column_sums() {
  const Reg padding = e_.cast("trunc", e_.reread(offsetof(TileCall, padding_sum), "i64"), "i32");
  for (int v = 0; v < vectors_; ++v)
    e_.set(sum(0, v), e_.splat(e_.op("sub", i32(0), padding), e_.lanes));
  swap_layout(1);
  b_.preview_steps([&] { sum_columns(kernel_.k_step); });
  swap_layout(1);
  for (int v = 0; v < vectors_; ++v) e_.store(column_sums_at(v), e_.get(sum(0, v)));
}

Reg VectorTile::column_sums_at(int v) {
  return e_.past(e_.get(column_sums_), int64_t{v} * e_.target.vector_bytes);
}

// The sum of (a - za) (b - zb) is that of a b, less za times that of b, less zb times that of
// (a - za). The terms can be far larger than their total, so they must cancel as integers.
void VectorTile::start_from_zero_points(const Reg& group) {
  const Reg writes = e_.reread(offsetof(TileCall, writes_column_sums), "i64");
  e_.when(e_.compare("icmp ne", writes, integer(0)), [&] { write_column_sums(); });
  const Reg stride = e_.reread(offsetof(TileCall, group_sums_row), "i64");
  Reg place = e_.advance(e_.reread(offsetof(TileCall, group_sums), "ptr"), "i32", group);
  std::vector<Reg> totals;
  for (int r = 0; r < rows_; ++r, place = e_.past(place, stride)) {
    totals.push_back(e_.splat(e_.load(place, "i32", 1), e_.lanes));
    for (int v = 0; v < vectors_; ++v) e_.set(sum(r, v), totals[r]);
  }
  e_.when(b_.has(offsetof(TileCall, zeros)), [&] {
    const Reg offset = e_.cast("trunc", e_.reread(offsetof(TileCall, offset), "i64"), "i32");
    for (int v = 0; v < vectors_; ++v) {
      const Reg factor = e_.op("sub", e_.op("sub", i32(0), offset), b_.byte_zeros(v));
      for (int r = 0; r < rows_; ++r) e_.set(sum(r, v), e_.op("mul", totals[r], factor));
    }
  });
  const Reg row_zeros = e_.reread(offsetof(TileCall, row_zeros), "ptr");
  for (int r = 0; r < rows_; ++r) {
    const Reg za = e_.splat(e_.load(e_.past(row_zeros, r * kParameterBytes), "i32", 1), e_.lanes);
    for (int v = 0; v < vectors_; ++v) {
      const Reg term = e_.op("mul", za, e_.load(column_sums_at(v), "i32", e_.lanes));
      e_.set(sum(r, v), e_.op("sub", e_.get(sum(r, v)), term));
    }
  }
  e_.set(column_sums_, column_sums_at(vectors_));
}

void VectorTile::steps() {
  b_.for_steps([&](int count) {
    if (kernel_.takes_any_shape() && count > 1) a_.prefetch_next_tile();
    multiply(count);
  });
}

// The other kernels hide the latency of a lone row by taking several panels.
int chains_for(const KernelDescriptor& kernel, int rows, int vectors_in_panel) {
  return kernel.takes_any_shape() && rows == 1 && vectors_in_panel < kAccumulatorsInFlight ? 2 : 1;
}

void emit_vector_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape) {
  (e.target.is_x86 ? emit_x86_tile : emit_neon_tile)(e, kernel, shape);
}

}  // namespace tarry::cpu::gemm
