#include "cpu/link.h"

#include "cpu/ops/routines.h"
#include "cpu/support/draws.h"

namespace tarry::cpu {
namespace {

using ir::Prim;

// The library may copy each array into its own layout, and widen 16-bit floats as it does.
constexpr int64_t kLibraryCopies = 4;

bool is_quicker_in_library(const RoutineSpec& spec) {
  return (can_convolve(spec.node, spec.operands) &&
          !has_own_convolution(spec.node, spec.operands)) ||
         (spec.node.prim == Prim::Sort && is_long_sort(spec.node, spec.operands[0])) ||
         (spec.node.prim == Prim::Cumsum && is_narrow_cumsum(spec.node, spec.operands[0]));
}

Routine prepare_own(const RoutineSpec& spec, bool sizes_vary, const Threads& threads,
                    RoutineCache& cache) {
  const auto& [node, operands, results] = spec;
  switch (node.prim) {
    case Prim::Matmul:
    case Prim::QuantizedMatmul:
    case Prim::GroupedMatmul: return prepare_matmul(node, operands, results[0], cache, threads);
    case Prim::Convolution:
    case Prim::ConvolutionBackward:
      return prepare_convolution(node, operands, results, sizes_vary, cache, threads);
    case Prim::Scatter:
    case Prim::ScatterInto:
      return {prepare_scatter(node, operands, threads).run, 0, ir::product(operands[2].shape)};
    case Prim::Cumsum:
      return {prepare_cumsum(node, operands[0], threads).run, 0, results[0].numel()};
    case Prim::Sort: return prepare_sort(node, operands[0], results[0], threads);
    case Prim::MarkLeast: return prepare_mark_least(operands, threads);
    case Prim::Normal: {
      const auto fill = [&threads, type = results[0]](const Routine::Frame& frame) {
        const auto at = [&](int i) { return *reinterpret_cast<const int64_t*>(frame.operands[i]); };
        fill_normal(threads, type.dtype, frame.results[0], type.numel(), at(0), at(1));
      };
      return {fill, 0, results[0].numel()};
    }
    default: return prepare_attention(node, operands, results, cache, threads);
  }
}

}  // namespace

bool has_own_routine(const RoutineSpec& spec) {
  const auto& [node, operands, results] = spec;
  switch (node.prim) {
    case Prim::QuantizedMatmul:
    case Prim::GroupedMatmul:
    case Prim::Scatter:
    case Prim::ScatterInto:
    case Prim::MarkLeast:
    case Prim::Normal: return true;
    case Prim::Matmul: return has_own_matmul(operands);
    default:
      return can_convolve(node, operands) || has_own_attention(node, operands) ||
             has_own_cumsum(node, operands) || has_own_sort(node, operands);
  }
}

std::vector<Routine> prepare_routines(std::span<const RoutineSpec> specs, bool sizes_vary,
                                      const Threads& threads, const Library* library,
                                      RoutineCache& cache) {
  std::vector<Routine> routines;
  for (const RoutineSpec& spec : specs) {
    const bool is_own = has_own_routine(spec);
    if (is_own && (library == nullptr || !is_quicker_in_library(spec))) {
      routines.push_back(prepare_own(spec, sizes_vary, threads, cache));
      continue;
    }
    ensure(library != nullptr, "there is no routine for this ", info(spec.node.prim).name);
    routines.push_back({library->prepare(spec.node, spec.operands, spec.results).run,
                        library_scratch_bytes(spec), 0, true});
  }
  return routines;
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
