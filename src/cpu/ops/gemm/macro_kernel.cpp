#include "cpu/ops/gemm/macro_kernel.h"

#include <utility>

namespace tarry::cpu::gemm {
namespace {

// Of a tile's rows of A, which must stay in L1 while the tile goes across the panels.
constexpr int64_t kTileBytesOfA = 24 << 10;
// Kernels that read A in place take less, so that more columns of B fit L2 beside it.
constexpr int64_t kTileKOfAnyShape = 512;

int64_t k_per_step(const KernelDescriptor& kernel) { return std::max(kernel.k_step, kUnrolledK); }

// For a kernel that takes any shape. `call` describes A, C and the first panel. The panels of one
// call have the same width and the same prefetching.
void multiply_panels(const MicroKernels& kernels, const ABlock& a, const BBlock& b, TileCall& call,
                     PrefetchStream& prefetch) {
  const int64_t panels = b.panels();
  const std::byte* const first_panel = call.elements;
  const int64_t width = b.format->width;
  const int64_t whole = panels * width == b.columns ? panels : panels - 1;
  const int64_t steps = call.k / kUnrolledK;
  call.next_a = a.is_from_memory ? call.rows * a.row : 0;
  for (int64_t p = 0; p < panels; p += call.panels) {
    const bool is_alone = p == whole || call.next_a != 0 || !prefetch.can_deal((whole - p) * steps);
    call.panels = is_alone ? 1 : whole - p;
    call.columns = p < whole ? width : b.columns - whole * width;
    prefetch.deal(call, call.panels * steps);
    kernels.for_tile(call, a.is_only_row)(&call);
    call.elements += call.panels * call.panel_bytes;
    call.c += call.panels * b.format->bytes_of(1);
    call.next_a = 0;
  }
  call.elements = first_panel;
}

// Takes as many panels as the streaming function can, moves `call` past them, and gives their
// columns.
int64_t multiply_streams(const MicroKernels& kernels, const BBlock& b, TileCall& call) {
  const int64_t tile = kernels.streams() * kernels.nr();
  const int64_t panels = b.columns / tile * kernels.streams();
  if (panels == 0) return 0;
  const int64_t others = std::exchange(call.panels, panels) - panels;
  call.columns = tile;
  kernels.for_streams()(&call);
  for (const std::byte** part : {&call.elements, &call.scales, &call.zeros}) {
    if (*part != nullptr) *part += panels * call.panel_bytes;
  }
  call.c += panels * kernels.nr() * size_of(kernels.kernel.accumulator());
  call.panels = others;
  return panels * kernels.nr();
}

}  // namespace

TileCall BBlock::call_for(Range k) const {
  const bool is_grouped = format->groups > 1;
  const int64_t group = is_grouped ? k.first / format->group_k : 0;
  return {.elements = data + format->elements_at(k.first - first_k),
          .panels = panels(),
          .panel_bytes = format->panel_bytes(),
          .k = is_grouped ? format->group_k : k.count,
          .b_row = format->lane_row(),
          .groups = is_grouped ? k.count / format->group_k : 1,
          .scales = format->has_scales ? data + group * format->parameter_row() : nullptr,
          .zeros =
              format->has_zeros ? data + format->zeros_at() + group * format->zeros_row() : nullptr,
          .zeros_are_added = zeros_are_added,
          .offset = format->offset -
                    (format->has_byte_zeros() && format->zeros_were_unsigned ? INT8_MIN : 0)};
}

int64_t step_count(const KernelDescriptor& kernel, int64_t rows, int64_t panels, int64_t k) {
  return ceil_div(rows, kernel.mr) * panels * (k / k_per_step(kernel));
}

// The result decides the order of the sums, so it depends neither on B's packing nor on the rows.
int64_t tile_k(const KernelDescriptor& kernel, const PanelFormat& format, int64_t k) {
  const int64_t most =
      kernel.takes_any_shape() ? kTileKOfAnyShape : kTileBytesOfA / kernel.mr / size_of(kernel.a);
  if (k <= most) return k;
  return even_part_size(k, most, format.groups > 1 ? format.group_k : k_per_step(kernel));
}

void multiply_block(const MicroKernels& kernels, const ABlock& a, const BBlock& b,
                    const BlockMatmul& matmul, PrefetchStream* prefetch) {
  const KernelDescriptor& kernel = kernels.kernel;
  const PanelFormat& format = *b.format;
  const auto& [rows, k, c, accumulates, given_k, stream_distance] = matmul;
  const int64_t k_per_tile = given_k > 0 ? given_k : tile_k(kernel, format, k.count);
  PrefetchStream nothing;
  PrefetchStream& stream = prefetch != nullptr ? *prefetch : nothing;
  for (int64_t at = 0; at < k.count; at += k_per_tile) {
    const int64_t count = std::min(k_per_tile, k.count - at);
    TileCall call = b.call_for({k.first + at, count});
    call.a_row = a.row;
    call.a_step = a.step;
    call.c_row = c.row;
    call.accumulates = accumulates || at > 0;
    int64_t columns = b.columns;
    for (int64_t i = rows.first; i < rows.end(); i += call.rows) {
      call.a = a.data + i * a.row + at * a.step;
      call.c = c.from(i - rows.first).data;
      call.rows = std::min<int64_t>(kernel.mr, rows.end() - i);
      if (a.k_offsets != nullptr) {
        call.row_offsets = a.row_offsets + i;
        call.k_offsets = a.k_offsets + at;
      }
      if (stream_distance) {
        call.stream_distance = *stream_distance;
        columns -= multiply_streams(kernels, b, call);
        if (columns <= 0) continue;
      }
      if (kernel.takes_any_shape()) {
        // A last tile of two rows would have too few accumulators to hide their latency.
        if (const int64_t left = rows.end() - i; left > kernel.mr && left <= kernel.mr + 2)
          call.rows -= 2;
        multiply_panels(kernels, a, {.format = b.format, .columns = columns}, call, stream);
        continue;
      }
      if (kernels.options.scales_groups) {
        const int64_t groups = k.count / format.group_k;
        const int64_t group = at / format.group_k;
        call.group_sums = a.group_sums + i * groups + group;
        call.group_sums_row = groups * kParameterBytes;
        call.row_zeros = a.zeros + i;
        call.column_sums = b.column_sums + group * call.panels * format.parameter_row();
        call.writes_column_sums = i == 0;
        call.padding_sum = a.padding * format.padding();
      }
      stream.deal(call, call.panels * (count / kernel.k_step));
      kernels.for_rows(call.rows, a.is_only_row)(&call);
    }
  }
}

}  // namespace tarry::cpu::gemm
