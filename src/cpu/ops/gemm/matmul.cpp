// The Matmul, QuantizedMatmul and GroupedMatmul nodes, as GEMMs.
#include "cpu/ops/routines.h"

#include "cpu/ops/gemm/grouped.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

// `x` is a matrix, or a batch of them.
gemm::Operand matrices_of(const ArrayType& x) {
  const size_t row = x.shape.size() - 2;
  return {x.dtype,
          {x.shape[row], x.strides[row]},
          {x.shape.back(), x.strides.back()},
          row > 0 ? x.strides[0] : 0};
}

gemm::Strides strides_of(const ArrayType& x) {
  const gemm::Operand matrices = matrices_of(x);
  return {matrices.batch_stride, matrices.rows.stride, matrices.columns.stride};
}

ir::QuantizedAttrs attrs_of(const ir::Node& node) {
  if (node.prim == ir::Prim::QuantizedMatmul) return ir::QuantizedAttrs::unpack(node.attrs);
  if (node.prim == ir::Prim::GroupedMatmul) return {.ends = true};
  return {.bias = node.operands.size() == 3};
}

}  // namespace

bool has_own_matmul(const std::vector<ArrayType>& operands) {
  return is_float(operands[0].dtype) &&
         (operands.size() == 2 || strides_of(operands[2]).column <= 1);
}

Routine prepare_matmul(const ir::Node& node, const std::vector<ArrayType>& operands,
                       const ir::Type& result, RoutineCache& kernels, const Threads& threads) {
  const ir::QuantizedAttrs has = attrs_of(node);
  gemm::Problem problem{
      .batch = has.ends             ? operands.back().shape[0]
               : result.rank() == 3 ? result.shape[0]
                                    : 1,
      .a = matrices_of(operands[0]),
      .b = matrices_of(operands[1]).transposed(),
      .result = matrices_of({result.dtype, result.shape, ir::row_major_strides(result.shape)}),
      .zeros_are_added = has.zeros_are_added,
      .a_is_zero = has.a_is_zero};
  gemm::Types types{operands[0].dtype, operands[1].dtype, operands[0].dtype, result.dtype};
  size_t next = 2;
  if (has.scales)
    types.scales = problem.scales.emplace(matrices_of(operands[next++]).transposed()).dtype;
  if (has.zeros)
    types.zeros = problem.zeros.emplace(matrices_of(operands[next++]).transposed()).dtype;
  types.is_grouped = problem.groups() > 1;
  const size_t weights = next - 1;
  if (has.bias) problem.bias = strides_of(operands[next++]);
  if (has.row_scales) problem.row_scales = strides_of(operands[next++]);
  if (has.row_zeros) {
    problem.row_zeros = strides_of(operands[next]);
    problem.row_zeros_are_signed = operands[next].dtype == ir::DType::I8;
  }

  const auto gemm = std::make_shared<const gemm::Gemm>(
      std::make_shared<const gemm::Plan>(types, kernels), std::move(problem));
  const auto divided = result.rank() == 2 ? gemm::Divided::Rows : gemm::Divided::K;
  const int64_t ends_stride = operands.back().strides[0];
  auto run = [gemm, has, weights, divided, ends_stride,
              threads = &threads](const Routine::Frame& frame) {
    size_t i = 1 + weights;
    const auto next_if = [&](bool is_there) { return is_there ? frame.operands[i++] : nullptr; };
    const gemm::Addresses addresses{frame.operands[0],
                                    frame.operands.subspan(1, weights),
                                    frame.results[0],
                                    next_if(has.bias),
                                    reinterpret_cast<const float*>(next_if(has.row_scales)),
                                    reinterpret_cast<const uint8_t*>(next_if(has.row_zeros))};
    if (!has.ends) return gemm->run(addresses, frame, *threads);
    gemm::run_groups(*gemm, divided,
                     {reinterpret_cast<const int32_t*>(frame.operands[i]), ends_stride}, addresses,
                     *frame.weights, *threads);
  };
  return {.run = std::move(run),
          .scratch_bytes = gemm->scratch_bytes(threads.count()),
          .work = gemm->work()};
}

}  // namespace tarry::cpu
