#include "cpu/ops/gemm/plan.h"

namespace tarry::cpu::gemm {
namespace {

using ir::DType;

uint8_t row_of(const KernelDescriptor& kernel) {
  return static_cast<uint8_t>(&kernel - kernel_table().data());
}

// The quickest for many rows. If A is floats, B may have to be expanded to suit the kernel.
const KernelDescriptor& best_kernel(const Types& types, Packing packing, const Target& target) {
  if (!is_float(types.a)) return *find_kernel(target, DType::U8, packing, types.is_grouped);
  const auto* const own = find_native_kernel(target, types.precision);
  return own != nullptr ? *own : *find_kernel(target, DType::F32, Packing::F32);
}

}  // namespace

Plan::Plan(const Types& types, RoutineCache& cache)
    : types(types),
      accumulators(is_float(types.a)  ? Accumulators::Floats
                   : types.is_grouped ? Accumulators::ScaledGroups
                                      : Accumulators::Integers),
      accumulator_dtype(types.a == DType::F64 ? DType::F64 : DType::F32),
      finisher(cache.routines<Finisher>(types.result, accumulators)),
      transposer(cache.routines<Transposer>(accumulator_dtype)) {
  const Target target = cache.target();
  const DType packed = is_float(types.b) ? types.precision : DType::I8;
  const Packing packing = packing_of(packed);
  const KernelDescriptor& best = best_kernel(types, packing, target);
  const auto vectors = static_cast<uint8_t>(best.vectors(target));
  const auto kernels_for = [&](const KernelDescriptor& kernel, bool is_indexed) {
    return cache.routines<MicroKernels>(
        accumulator_dtype,
        MicroKernels::Options{row_of(kernel), vectors, accumulators == Accumulators::ScaledGroups,
                              is_indexed});
  };
  const auto method_for = [&](const KernelDescriptor& kernel) {
    k_step_ = std::max<int64_t>(k_step_, kernel.k_step);
    return Method{kernels_for(kernel, false), Packer(types.a, kernel.staged(), cache)};
  };
  const auto methods_for = [&](Packing stored) {
    const KernelDescriptor& kernel = best_kernel(types, stored, target);
    Methods methods{{}, method_for(kernel)};
    if (kernel.b == stored) return methods;
    const KernelDescriptor& decoding = *find_kernel(target, DType::F32, stored);
    methods.for_few_rows = method_for(decoding);
    methods.for_many_rows.expander = cache.routines<Expander>(
        DType::F32, Expander::Options{row_of(decoding), kernel.b, vectors});
    return methods;
  };
  wide_ = methods_for(packing);
  if (packing == Packing::I8) narrow_ = methods_for(Packing::U4);

  format_ = {.packing = packing,
             .has_scales = types.scales.has_value(),
             .has_zeros = types.zeros.has_value(),
             .a_is_integers = !is_float(types.a),
             .zeros_were_unsigned = types.zeros == DType::U8,
             .kr = method(packing, 1).kernel().kr,
             .width = wide_.for_many_rows.kernels->nr(),
             .offset = types.b == DType::U8 ? INT8_MIN : 0};
  packer = Packer(types.b, packed, cache, format_.kr);
  if (types.scales) scale_packer = Packer(*types.scales, DType::F32, cache);
  if (types.zeros) zero_packer = Packer(*types.zeros, DType::F32, cache);
  reads_in_place = k_step_ == 1 && types.a == best.a;
  if (reads_in_place && types.is_implicit) indexed = kernels_for(best, true);
  if (types.b != types.precision || !is_float(types.a)) return;
  gemv = cache.routines<GemvKernels>(types.b);
  widener = Packer(types.a, accumulator_dtype, cache);
}

PanelFormat Plan::format(int64_t n, int64_t k, int64_t groups) const {
  PanelFormat format = format_;
  format.groups = groups;
  format.group_k = round_up(k / groups, k_step_);
  // Equal panels suit such kernels better than full ones and a narrow one.
  if (k_step_ == 1) format.width = even_part_size(n, format.width, finisher->lanes);
  return format;
}

const Method& Plan::method(Packing packing, int64_t m) const {
  const Methods& methods = packing == Packing::U4 ? narrow_ : wide_;
  const Method& few = methods.for_few_rows;
  return few.kernels && m <= few.kernel().mr ? few : methods.for_many_rows;
}

}  // namespace tarry::cpu::gemm
