#include "cpu/ops/gemm/output.h"

namespace tarry::cpu::gemm {

void Output::store(Finisher::Call call, int64_t product, Range rows, Range columns,
                   const PanelBlock& b) const {
  const int64_t size = size_of(p_.result.dtype);
  const Offsets& across = p_.result.depth;
  std::byte* const result = p_.result.of_batch(addresses_.result, product);
  if (addresses_.bias != nullptr) {
    call.bias = addresses_.bias + (p_.bias.at(product, rows.first) + columns.first) * size;
    call.bias_row = p_.bias.row;
  }
  call.columns = columns.count;
  if (across.stride != 1 || !across.is_regular()) return store_apart(call, result, rows, columns);
  call.result_row = p_.result.lines.stride;
  for (int64_t i = rows.first; i < rows.end(); i += call.rows) {
    call.rows = p_.result.lines.stretch(i, rows.end());
    call.result = result + (p_.result.lines.at(i) + across.at(columns.first)) * size;
    plan_.sums == Sums::Floats ? plan_.finisher->run(&call) : finish_integers(call, b);
    call.sums += call.rows * call.sums_row * kWordBytes;
  }
  if (epilogue_ != nullptr)
    epilogue_->run(product * p_.rows() + rows.first, rows.count, columns.first, columns.count);
}

void Output::finish_integers(Finisher::Call call, const PanelBlock& b) const {
  const PanelFormat& format = *b.format;
  const int64_t columns = call.columns;
  const int64_t step = format.width * size_of(p_.result.dtype);
  call.offset = format.offset;
  for (int64_t p = 0; p < b.count; ++p) {
    call.columns = std::min(format.width, columns - p * format.width);
    call.column_sums = b.panel(p) + format.sums_at();
    call.scales = format.has_scales ? b.panel(p) : nullptr;
    call.zeros = format.has_zeros ? b.panel(p) + format.zeros_at() : nullptr;
    plan_.finisher->run(&call);
    call.sums += format.row_bytes();
    call.result += step;
    if (call.bias != nullptr) call.bias += step;
  }
}

// For a result whose columns are not adjacent, as in an image with its channels first.
void Output::store_apart(Finisher::Call call, std::byte* result, Range rows, Range columns) const {
  Workspace workspace;
  call.rows = rows.count;
  call.result_row = columns.count;
  call.result = workspace.take<std::byte>(rows.count * columns.count * kWordBytes);
  plan_.finisher->run(&call);
  auto* const offsets = workspace.take<int64_t>(rows.count);
  p_.result.lines.list(rows.first, rows.count, offsets);
  const auto scatter = [&]<class T>(const T* from) {
    for (int64_t j = 0; j < columns.count; ++j) {
      T* const column = reinterpret_cast<T*>(result) + p_.result.depth.at(columns.first + j);
#pragma GCC unroll 4
      for (int64_t i = 0; i < rows.count; ++i) column[offsets[i]] = from[i * columns.count + j];
    }
  };
  is_half(p_.result.dtype) ? scatter(reinterpret_cast<const uint16_t*>(call.result))
                           : scatter(reinterpret_cast<const uint32_t*>(call.result));
}

}  // namespace tarry::cpu::gemm
