#include "cpu/link.h"

#include "cpu/ops/routines.h"
#include "cpu/support/draws.h"

namespace tarry::cpu {
namespace {

using ir::Prim;

// The library may copy each array into its own layout, and widen 16-bit floats as it does.
constexpr int64_t kLibraryCopies = 4;

Routine prepare(const RoutineSpec& spec, bool sizes_vary, const Host& host, KernelCache& cache) {
  const auto& [node, operands, results] = spec;
  const Threads& threads = host.threads;
  if (node.prim == Prim::QuantizedMatmul || node.prim == Prim::GroupedMatmul ||
      (node.prim == Prim::Matmul && has_own_matmul(operands, cache.target())))
    return prepare_matmul(node, operands, results[0], cache, threads);
  if (has_own_convolution(node, operands))
    return prepare_convolution(node, operands, results, sizes_vary, cache, threads);
  if (has_own_attention(node, operands))
    return prepare_attention(node, operands, results, cache, threads);
  if (node.prim == Prim::Scatter || node.prim == Prim::ScatterInto)
    return {prepare_scatter(node, operands, threads).run, 0, ir::product(operands[2].shape)};
  if (has_own_cumsum(node, operands))
    return {prepare_cumsum(node, operands[0], threads).run, 0, results[0].numel()};
  if (has_own_sort(node, operands)) return prepare_sort(node, operands[0], results[0], threads);
  if (node.prim == Prim::MarkLeast) return prepare_mark_least(operands, threads);
  if (node.prim == Prim::Normal) {
    const auto fill = [&threads, type = results[0]](const Routine::Frame& frame) {
      const auto at = [&](int i) { return *reinterpret_cast<const int64_t*>(frame.operands[i]); };
      fill_normal(threads, type.dtype, frame.results[0], type.numel(), at(0), at(1));
    };
    return {fill, 0, results[0].numel()};
  }
  return {host.library.prepare(node, operands, results).run, library_scratch_bytes(spec), 0, true};
}

}  // namespace

Linked link(const StepList& list, bool sizes_vary, const Host& host, KernelCache& cache) {
  Linked code{cache.load(list.kernels)};
  for (const RoutineSpec& spec : list.routines)
    code.routines.push_back(prepare(spec, sizes_vary, host, cache));
  return code;
}

int64_t library_scratch_bytes(const RoutineSpec& spec) {
  int64_t bytes = 0;
  for (const ArrayType& x : spec.operands)
    bytes +=
        std::min(ir::product(x.shape), ir::Strided{x.shape, x.strides}.span()) * size_of(x.dtype);
  for (const ir::Type& type : spec.results) bytes += type.bytes();
  const Prim prim = spec.node.prim;
  if (prim != Prim::Convolution && prim != Prim::ConvolutionBackward) return kLibraryCopies * bytes;
  // The library's fallback for convolutions (im2col) copies the image once for each tap.
  const ir::Dims& weights = spec.operands[prim == Prim::Convolution ? 1 : 2].shape;
  return (kLibraryCopies + ir::product({weights.begin() + 2, weights.end()})) * bytes;
}

}  // namespace tarry::cpu
