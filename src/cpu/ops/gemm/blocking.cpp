#include "cpu/ops/gemm/blocking.h"

#include "cpu/support/parallel.h"

namespace tarry::cpu::gemm {
namespace {

// A strip takes this part of `cache_block_bytes`. Staged rows take half, or all of it for AMX,
// which would otherwise wait for `b` to be fetched again for each block of rows.
constexpr int64_t kStripsInCacheBlock = 4;
// So that a slab's sums fit L1 beside a tile's rows of `a`.
constexpr int64_t kMaxStripColumns = 128;
constexpr int64_t kLeastSlabRows = 24;
// If the depth is divided, each block of columns stages its rows anew. This many repay that.
constexpr int64_t kDeepBlockColumns = 512;
// If all of `b` stays in L2, blocks of rows of this size leave room there for the results.
constexpr int64_t kSmallBlockBytes = 64 << 10;

}  // namespace

Blocking::Blocking(const Problem& p, const Method& method, const PanelFormat& format,
                   int64_t team) {
  const TileKind& kind = method.kernels->kind;
  const int64_t height = kind.most_rows();
  const int64_t m = p.rows();
  const int64_t tiles = ceil_div(m, height);
  const int64_t panels = ceil_div(p.columns(), format.width);
  const int64_t budget = cache_block_bytes() / (is_amx(kind.multiplier) ? 1 : 2);
  const int64_t size = kind.a_element_bytes();
  // Zero points come off integer sums at the end, which takes the totals of whole rows.
  const bool needs_whole_rows = format.has_sums();
  depth = needs_whole_rows
              ? format.depth()
              : even_part_size(format.depth(), budget / size / std::min(m, kLeastBlockRows),
                               format.groups > 1 ? format.group_depth : kind.step());
  slab_rows = round_up(std::min(m, kLeastSlabRows), height);

  const int64_t panel_bytes = depth * format.width * bits_of(kind.packing) / 8;
  strip_panels = std::clamp<int64_t>(cache_block_bytes() / kStripsInCacheBlock / panel_bytes, 1,
                                     kMaxStripColumns / format.width);
  column_blocks =
      ceil_div(panels, depth < format.depth() ? kDeepBlockColumns / format.width : strip_panels);

  const int64_t b_bytes = panels * format.panel_bytes();
  const bool b_stays = b_bytes <= cache_block_bytes() / 2 && !method.expander;
  const int64_t most_rows = (b_stays ? kSmallBlockBytes : budget) / (depth * size);
  row_blocks = ceil_div(tiles, ceil_div(std::max(most_rows, kLeastBlockRows), height));

  // Threads that divide the rows all read the whole of `b`, and the other way round.
  if (splits_per_job(p.batch, team) > 1) {
    const bool divides_rows = m * format.depth() * size > b_bytes || panels < team;
    if (divides_rows) row_blocks = std::min(round_up(row_blocks, team), tiles);
    if (row_blocks % team != 0) column_blocks = std::min(round_up(column_blocks, team), panels);
  }
  rows = ceil_div(tiles, row_blocks) * height;
  columns = ceil_div(panels, column_blocks) * format.width;
}

}  // namespace tarry::cpu::gemm
