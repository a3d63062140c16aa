#include "cpu/ops/gemm/products.h"

#include "cpu/ops/gemm/gemm.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using gemm::Source;

// An array of (batch?, lines, depth), or of (batch?, depth, lines) if `is_transposed`.
Source matrices_of(const ArrayType& x, bool is_transposed = false) {
  const size_t lines = x.shape.size() - (is_transposed ? 1 : 2);
  const size_t depth = x.shape.size() - (is_transposed ? 2 : 1);
  return {x.dtype,
          {x.shape[lines], x.strides[lines]},
          {x.shape[depth], x.strides[depth]},
          x.shape.size() == 3 ? x.strides[0] : 0};
}

gemm::RowStrides row_strides_of(const ArrayType& x) {
  return {x.shape.size() == 3 ? x.strides[0] : 0, x.strides[x.shape.size() - 2]};
}

}  // namespace

bool has_gemm(const std::vector<ArrayType>& operands, const Target& target) {
  const ArrayType& a = operands[0];
  const bool is_few_rows = a.shape[a.shape.size() - 2] <= target.vector_bytes / 8;
  if (a.dtype == ir::DType::BF16 && target.library_has_bfloat16 && !is_few_rows) return false;
  return is_half(a.dtype);
}

bool is_worth_keeping_packed(const std::vector<ArrayType>& operands) {
  // A smaller matrix is packed within the caches at little cost, and a narrower one is mostly
  // padding.
  constexpr int64_t kLeastElements = 1 << 14;
  constexpr int64_t kLeastColumns = 64;
  const ArrayType& b = operands[1];
  return b.dtype == ir::DType::F32 && b.shape.size() == 2 && b.shape[1] > kLeastColumns &&
         ir::product(b.shape) >= kLeastElements;
}

Routine prepare_gemm(const ir::Node& node, const std::vector<ArrayType>& operands,
                     const ir::Type& result, KernelCache& kernels, const Threads& threads) {
  const ir::QuantizedAttrs has = node.prim == ir::Prim::QuantizedMatmul
                                     ? ir::QuantizedAttrs::unpack(node.attrs)
                                     : ir::QuantizedAttrs{.bias = operands.size() == 3};
  gemm::Problem problem{
      .batch = result.rank() == 3 ? result.shape[0] : 1,
      .a = matrices_of(operands[0]),
      .b = matrices_of(operands[1], true),
      .result = matrices_of({result.dtype, result.shape, ir::row_major_strides(result.shape)}),
      .zeros_are_added = has.zeros_are_added,
      .a_is_zero = has.a_is_zero};
  gemm::Types types{operands[0].dtype, operands[1].dtype, operands[0].dtype, result.dtype};
  size_t next = 2;
  if (has.scales) types.scales = problem.scales.emplace(matrices_of(operands[next++], true)).dtype;
  if (has.zeros) types.zeros = problem.zeros.emplace(matrices_of(operands[next++], true)).dtype;
  types.is_grouped = problem.groups() > 1;
  const size_t weights = next - 1;
  if (has.bias) problem.bias = row_strides_of(operands[next++]);
  if (has.row_scales) problem.row_scales = row_strides_of(operands[next++]);
  if (has.row_zeros) {
    problem.row_zeros = row_strides_of(operands[next]);
    problem.row_zeros_are_signed = operands[next].dtype == ir::DType::I8;
  }

  const auto plan = std::make_shared<const gemm::Plan>(types, kernels);
  const int64_t scratch =
      gemm::scratch_bytes(*plan, problem.batch, problem.rows(), problem.columns(), problem.depth(),
                          problem.groups(), threads.count());
  auto run = [plan, problem = std::make_shared<const gemm::Problem>(std::move(problem)), has,
              weights, threads = &threads](const Routine::Frame& frame) {
    size_t i = 1 + weights;
    const auto next_if = [&](bool is_there) { return is_there ? frame.operands[i++] : nullptr; };
    const gemm::Addresses addresses{frame.operands[0],
                                    frame.operands.subspan(1, weights),
                                    frame.results[0],
                                    next_if(has.bias),
                                    reinterpret_cast<const float*>(next_if(has.row_scales)),
                                    reinterpret_cast<const uint8_t*>(next_if(has.row_zeros))};
    gemm::multiply(*plan, *problem, addresses, frame, *threads);
  };
  return {.run = std::move(run), .scratch_bytes = scratch, .loads_weights = true};
}

}  // namespace tarry::cpu
