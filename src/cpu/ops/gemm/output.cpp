#include "cpu/ops/gemm/output.h"

namespace tarry::cpu::gemm {
namespace {

// A shorter stretch of the result is not worth a call of the finisher.
constexpr int64_t kMinStretch = 4;
// In vector instructions.
constexpr double kTransposeCostPerVector = 10;
constexpr double kScatterCostPerElement = 2;

// Whether the finisher can write along `across`, and read the bias with this stride.
bool is_contiguous(const Offsets& across, int64_t bias_stride) {
  return across.stride == 1 && (across.is_regular() || across.stretch_length() >= kMinStretch) &&
         (bias_stride == 0 || bias_stride == 1);
}
bool has_contiguous_rows(const Problem& p) {
  return is_contiguous(p.result.columns, p.bias.column);
}
bool has_contiguous_columns(const Problem& p) { return is_contiguous(p.result.rows, p.bias.row); }

}  // namespace

double output_cost(const Problem& problem, int64_t lanes) {
  if (has_contiguous_rows(problem)) return 0;
  return has_contiguous_columns(problem) ? kTransposeCostPerVector / static_cast<double>(lanes)
                                         : kScatterCostPerElement;
}

Output::Output(const Plan& plan, const Problem& problem, const Addresses& addresses,
               const Epilogue* epilogue, bool is_transposed)
    : plan_(plan),
      p_(problem),
      addresses_(addresses),
      epilogue_(epilogue),
      is_transposed_(is_transposed),
      size_(size_of(problem.result.dtype)) {}

ByteMatrix<std::byte> Output::in_place(int64_t index) const {
  const Operand& result = p_.result;
  if (result.dtype != plan_.accumulator_dtype || !result.is_regular() || !has_contiguous_rows(p_))
    return {};
  return {result.at(result.of_batch(addresses_.result, index), 0, 0), result.rows.stride * size_};
}

void Output::store(ByteMatrix<std::byte> c, int64_t index, Range rows, Range columns,
                   const RowTerms* terms, const BBlock& b) const {
  if (has_contiguous_rows(p_)) {
    finish(p_.result, p_.bias, {.c = c.read(), .row_terms = terms}, index, rows, columns, b);
  } else if (has_contiguous_columns(p_)) {
    Workspace workspace;
    const int64_t stride =
        conflict_free_stride<std::byte>(rows.count * size_of(plan_.accumulator_dtype));
    const ByteMatrix<std::byte> turned{workspace.take<std::byte>(columns.count * stride), stride};
    plan_.transposer->transpose(c.read(), rows.count, columns.count, turned);
    finish(p_.result.transposed(), p_.bias.transposed(), {.c = turned.read()}, index, columns, rows,
           b);
  } else {
    scatter({.c = c.read()}, index, rows, columns);
  }
  if (epilogue_ == nullptr) return;
  if (is_transposed_) std::swap(rows, columns);
  epilogue_->run(index * (is_transposed_ ? p_.n() : p_.m()) + rows.first, rows.count, columns.first,
                 columns.count);
}

void Output::finish(const Operand& result, Strides bias, Finisher::FinishCall call, int64_t index,
                    Range rows, Range columns, const BBlock& b) const {
  const ByteMatrix<const std::byte> c = call.c;
  std::byte* const data = result.of_batch(addresses_.result, index);
  if (addresses_.bias == nullptr && c.data == result.at(data, rows.first, columns.first)) return;
  call.bias_is_scalar = bias.column == 0;
  for (int64_t i = rows.first; i < rows.end(); i += call.rows) {
    call.rows = result.rows.stretch(i, rows.end());
    for (int64_t j = columns.first; j < columns.end(); j += call.columns) {
      call.columns = result.columns.stretch(j, columns.end());
      call.c = c.from(i - rows.first, (j - columns.first) * size_of(plan_.accumulator_dtype));
      call.result = {result.at(data, i, j), result.rows.stride * size_};
      if (addresses_.bias != nullptr)
        call.bias = {addresses_.bias + bias.at(index, i, j) * size_, bias.row * size_};
      call.row_terms == nullptr ? plan_.finisher->run(&call) : finish_integers(call, b);
    }
  }
}

void Output::finish_integers(Finisher::FinishCall call, const BBlock& b) const {
  const PanelFormat& format = *b.format;
  const int64_t columns = call.columns;
  const std::byte* panel = b.data;
  call.offset = format.offset;
  for (int64_t j = 0; j < columns; j += format.width, panel += format.panel_bytes()) {
    call.columns = std::min(format.width, columns - j);
    call.column_sums = panel + format.column_sums_at();
    call.scales = format.has_scales ? panel : nullptr;
    call.zeros = format.has_zeros ? panel + format.zeros_at() : nullptr;
    plan_.finisher->run(&call);
    call.c.data += format.parameter_row();
    call.result.data += format.width * size_;
    if (call.bias.data != nullptr && call.bias_is_scalar == 0)
      call.bias.data += format.width * size_;
  }
}

// For a result that is contiguous in neither direction, as a phase of a strided convolution may be.
void Output::scatter(Finisher::FinishCall call, int64_t index, Range rows, Range columns) const {
  Workspace workspace;
  call.rows = rows.count;
  call.columns = columns.count;
  const int64_t stride = whole_vectors(columns.count, plan_.finisher->lanes);
  call.result = {workspace.take<std::byte>(rows.count * stride * size_), stride * size_};
  if (addresses_.bias != nullptr) {
    call.bias = {addresses_.bias + p_.bias.at(index, rows.first, columns.first) * size_,
                 p_.bias.row * size_};
    call.bias_is_scalar = p_.bias.column == 0;
  }
  plan_.finisher->run(&call);
  auto* const down = workspace.take<int64_t>(rows.count);
  auto* const across = workspace.take<int64_t>(columns.count);
  p_.result.rows.list(rows.first, rows.count, down);
  p_.result.columns.list(columns.first, columns.count, across);
  const auto move = [&]<class T>(T) {
    const auto* const from = reinterpret_cast<const T*>(call.result.data);
    auto* const to = reinterpret_cast<T*>(p_.result.of_batch(addresses_.result, index));
    // The inner loop goes the way in which the result's elements are closer together.
    const auto loops = [&](std::span<int64_t> outer, int64_t outer_stride, std::span<int64_t> inner,
                           int64_t inner_stride) {
      const int64_t count = std::ssize(inner);
      for (int64_t i = 0; i < std::ssize(outer); ++i) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < count; ++j)
          to[outer[i] + inner[j]] = from[i * outer_stride + j * inner_stride];
      }
    };
    const std::span all_rows(down, rows.count);
    const std::span all_columns(across, columns.count);
    p_.result.rows.stride < p_.result.columns.stride ? loops(all_columns, 1, all_rows, stride)
                                                     : loops(all_rows, stride, all_columns, 1);
  };
  size_ == 2 ? move(uint16_t{}) : size_ == 4 ? move(uint32_t{}) : move(uint64_t{});
}

}  // namespace tarry::cpu::gemm
