#include "cpu/ops/gemm/plan.h"

namespace tarry::cpu::gemm {
namespace {

using ir::DType;

// A tile of six rows has this share of the vector registers as its width.
constexpr int kRegistersPerVector = 8;
constexpr uint8_t kAmxVectors = 2;

Packing packing_of(DType dtype) {
  switch (dtype) {
    case DType::F32: return Packing::F32;
    case DType::BF16: return Packing::BF16;
    case DType::F16: return Packing::F16;
    default: return Packing::I8;
  }
}

// The quickest for many rows.
Multiplier multiplier_for(const Types& types, Packing packing, const Target& target) {
  if (is_float(types.a)) {
    if (types.precision != DType::BF16 || !target.has_bfloat16_dots) return Multiplier::Floats;
    return target.has_amx ? Multiplier::AmxBFloat16 : Multiplier::BFloat16s;
  }
  // AMX can neither unpack nibbles nor scale its sums.
  if (target.has_amx && packing == Packing::I8 && !types.is_grouped) return Multiplier::AmxBytes;
  if (target.has_byte_dots) return Multiplier::Bytes;
  return packing == Packing::U4 && target.is_x86 ? Multiplier::Nibbles : Multiplier::Shorts;
}

DType staged_dtype(Multiplier multiplier) {
  switch (multiplier) {
    case Multiplier::Floats: return DType::F32;
    case Multiplier::BFloat16s:
    case Multiplier::AmxBFloat16: return DType::BF16;
    default: return DType::U8;
  }
}

}  // namespace

Packer packer_for(DType from, DType to, KernelCache& cache) {
  return {cache.routines<ConversionKernels>(from, to), cache.routines<Transposer>(DType::F32)};
}

Plan::Plan(const Types& types, KernelCache& cache) : types(types) {
  const Target target = cache.target();
  const bool a_is_integers = !is_float(types.a);
  const DType packed = is_float(types.b) ? types.precision : DType::I8;
  const bool is_wide = !is_amx(multiplier_for(types, packing_of(packed), target));
  const auto vectors =
      is_wide ? static_cast<uint8_t>(target.vector_registers / kRegistersPerVector) : kAmxVectors;
  const auto method_for = [&](Multiplier multiplier, Packing packing) {
    const TileKind kind{multiplier, packing, vectors, a_is_integers && types.is_grouped};
    step_ = std::max(step_, kind.step());
    return Method{cache.routines<MicroKernels>(DType::F32, kind),
                  packer_for(types.a, staged_dtype(multiplier), cache)};
  };
  const auto methods_for = [&](Packing packing) {
    const Multiplier best = multiplier_for(types, packing, target);
    const Packing native = a_is_integers ? packing : packing_of(staged_dtype(best));
    Methods methods{{}, method_for(best, native)};
    if (native == packing) return methods;
    methods.for_few_rows = method_for(Multiplier::Floats, packing);
    methods.for_many_rows.expander =
        cache.routines<Expander>(DType::F32, Expander::Kind{packing, native, vectors});
    return methods;
  };
  wide_ = methods_for(packing_of(packed));
  if (packed == DType::I8) narrow_ = methods_for(Packing::U4);

  format_ = {.packing = packing_of(packed),
             .has_scales = types.scales.has_value(),
             .has_zeros = types.zeros.has_value(),
             .a_is_integers = a_is_integers,
             .width = int64_t{vectors} * target.vector_bytes / kWordBytes,
             .offset = types.b == DType::U8 ? INT8_MIN : 0};
  packer = packer_for(types.b, packed, cache);
  if (types.scales) scale_packer = packer_for(*types.scales, DType::F32, cache);
  if (types.zeros) zero_packer = packer_for(*types.zeros, DType::F32, cache);
  sums = !a_is_integers ? Sums::Floats : types.is_grouped ? Sums::ScaledGroups : Sums::Integers;
  finisher = cache.routines<Finisher>(types.result, sums);
  if (types.b != types.precision || a_is_integers) return;
  gemv = cache.routines<GemvKernels>(types.b);
  widener = packer_for(types.a, DType::F32, cache);
}

PanelFormat Plan::format(int64_t depth, int64_t groups) const {
  PanelFormat format = format_;
  format.groups = groups;
  format.group_depth = round_up(depth / groups, step_);
  return format;
}

const Method& Plan::method(Packing packing, int64_t rows) const {
  const Methods& methods = packing == Packing::U4 ? narrow_ : wide_;
  const MicroKernels* const few = methods.for_few_rows.kernels.get();
  return few != nullptr && rows <= few->kind.most_rows() ? methods.for_few_rows
                                                         : methods.for_many_rows;
}

}  // namespace tarry::cpu::gemm
