#include "cpu/ops/gemm/micro_kernels.h"

#include <bit>

#include "cpu/codegen/emit.h"
#include "cpu/ops/gemm/tiles/panel_reader.h"

namespace tarry::cpu::gemm {
namespace {

constexpr int kMostStreams = 4;

}  // namespace

void MicroKernels::emit(RoutineEmitter& e) {
  lane_bits_ = std::countr_zero(static_cast<unsigned>(e.lanes));
  vector_bytes_ = e.target.vector_bytes;
  const auto define = [&](Function& slot, const TileShape& shape) {
    e.define(
        concat(kernel.name, '_', shape.rows, 'x', shape.vectors, '_', static_cast<int>(shape.a)),
        slot, [&] { kernel.emit(e, kernel, shape); });
  };
  const Addressing a = !kernel.takes_any_shape() ? Addressing::Contiguous
                       : options.is_indexed      ? Addressing::Indexed
                                                 : Addressing::Strided;
  heights_ =
      kernel.is_amx() ? std::array{kAmxRows, kernel.mr, 0, 0} : std::array{1, 2, 4, kernel.mr};
  for (size_t i = 0; i <= variant_for(kernel.mr, false); ++i) {
    define(by_height_[i],
           {heights_[i], options.vectors, a, a == Addressing::Strided, options.scales_groups});
    if (a == Addressing::Strided) define(contiguous_[i], {heights_[i], options.vectors});
  }
  for (int v = 1; v < options.vectors && kernel.takes_any_shape(); ++v)
    define(narrow_.at(v - 1), {kernel.mr, v, a, true});
  if (!kernel.is_amx()) {
    // Half of the registers are left for decoding. Kernels that scale groups need more, and already
    // read three streams.
    const int sums =
        options.vectors * chains_for(kernel, 1, options.vectors) * kernel.rows_at_once();
    // Arm's arithmetic cannot read memory, so a vector's scale and zero points need registers too.
    const bool is_full = !e.target.is_x86 && is_float(kernel.a) && is_integer(kernel.b);
    if (!options.is_indexed && !options.scales_groups && !is_full)
      streams_ = std::min(e.target.vector_registers / 2 / sums, kMostStreams);
    if (streams_ > 1)
      define(streaming_, {.rows = 1, .vectors = streams_ * options.vectors, .panels = streams_});
    return;
  }
  e.define("amx_configure", configure_, [&] { emit_amx_configuration(e); });
  e.define("amx_release", release_, [&] { emit_amx_release(e); });
}

void Expander::emit(RoutineEmitter& e) {
  const bool is_narrow = options_.to == Packing::BF16;
  const int kr = is_narrow ? find_native_kernel(e.target, ir::DType::BF16)->kr : 1;
  e.define("gemm_expand", run, [&] {
    PanelReader b(e, kernel_table()[options_.table_row], {1, options_.vectors});
    const auto pair = [&](int k, int v) {
      const Reg low =
          e.cast("zext", emit_sum_as(e, ir::DType::BF16, b.floats(k, v), e.target), "i32");
      const Reg high =
          e.cast("zext", emit_sum_as(e, ir::DType::BF16, b.floats(k + 1, v), e.target), "i32");
      return e.op("or", low, e.op("shl", high, integer(16, "i32")));
    };
    const auto lanes = [&](int k, int v) {
      const Reg first = is_narrow ? pair(k, v) : b.floats(k, v);
      return kr > 2 ? e.zip(first, pair(k + 2, v)) : first;
    };
    b.for_panels([&](const Reg& start) {
      const Writer::Variable to = e.variable(start);
      const auto expand = [&](int count) {
        for (int k = 0; k < count; k += kr) {
          for (int v = 0; v < options_.vectors; ++v) {
            const Reg expanded = lanes(k, v);
            e.store(e.get(to), expanded);
            e.set(to, e.past(e.get(to), expanded.lanes * int64_t{sizeof(float)}));
          }
        }
      };
      b.for_groups([&](const Reg&) { b.with_decoding([&] { b.for_steps(expand); }); });
    });
  });
}

}  // namespace tarry::cpu::gemm
