#include "cpu/ops/gemm/blocking.h"

#include <limits>

#include "cpu/ops/gemm/output.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu::gemm {
namespace {

// While the rows stay in L2:
// A strip takes this part of `cache_block_bytes`. The rows take half, or all of it for AMX, which
// would otherwise wait for B to be fetched again for each block of rows.
constexpr int64_t kStripsInCacheBlock = 4;
// A slab of this many rows and columns fits L1 beside a tile's rows of A.
constexpr int64_t kMaxStripColumns = 128;
constexpr int64_t kMinSlabRows = 24;
// If K is taken in blocks, each block of columns loads its rows anew. This many columns repay that.
constexpr int64_t kDeepBlockColumns = 512;
// Rows that could be read in place are staged for this many columns, since their own stride may map
// them to a few cache sets. That needs contiguous stretches of this length.
constexpr int64_t kMinStagedColumns = 128;
constexpr int64_t kMinStagedStretch = 16;
// If all of B stays in L2, blocks of rows of this size leave room there for the results.
constexpr int64_t kSmallBlockBytes = 64 << 10;

// While a strip stays in L2:
// A slab is whole tiles, whole vectors to transpose, and whole cache lines of a transposed matrix.
constexpr int64_t kTransposableRows = 48;
// This many rows repay the packing of a strip.
constexpr int64_t kMaxBlockRows = 1536;
// A row-major B in memory is read in bands of this size, so that it comes nearly in order. A band
// that more than two tiles read is packed first, and is deeper.
constexpr int64_t kBandColumns = 1024;
constexpr int64_t kBandK = 16;
constexpr int64_t kPackedBandK = 64;
// Rows that are a multiple of this apart compete for a few cache sets, however small the matrix.
constexpr int64_t kAliasingBytes = 512;

// One row of A this long still fits L1, and lets B be read from start to end.
constexpr int64_t kMaxVectorK = 4096;
// With more rows, tiles beat GEMV on a row-major B, since their accumulators stay in registers.
constexpr int64_t kMaxRowMajorGemvRows = 2;
// The least K of a part, for GEMV and for tiles.
constexpr int64_t kMinGemvPart = 128;
constexpr int64_t kMinPart = 1024;

// Costs, in vector instructions. A row of a tile must find and load its element of A.
constexpr double kRowCost = 0.5;
constexpr double kCopyCostPerVector = 4;
constexpr double kTransposeCostPerVector = 10;
constexpr double kGatherCostPerElement = 2;
// Bringing a byte into a core's cache.
constexpr double kFetchCost = 0.25;
// For a row of the result that two cores write. Each one's prefetcher takes lines from the other.
constexpr double kSharedRowCost = 200;

double real(int64_t x) { return static_cast<double>(x); }

// Each value of K in such an A is on cache lines of its own, of which a tile would use little.
bool is_better_staged(const Operand& a) {
  return a.is_regular() && a.rows.stride == 1 && a.columns.stride > kTransposableRows &&
         a.rows.size > kMinSlabRows;
}

double packing_cost(const Operand& b, int64_t lanes) {
  if (b.rows.stride == 1 && b.rows.stretch_length() >= lanes)
    return kCopyCostPerVector / real(lanes);
  if (b.columns.stride == 1 && b.columns.stretch_length() >= lanes)
    return kTransposeCostPerVector / real(lanes);
  return kGatherCostPerElement;
}

}  // namespace

bool suits_gemv(const Plan& plan, const Problem& p) {
  if (!plan.gemv || !p.b.is_regular() || (p.b.columns.stride != 1 && p.b.rows.stride != 1))
    return false;
  const bool tiles_could_read_b = plan.reads_in_place && !is_k_major(p.b);
  return p.m() <=
         (tiles_could_read_b ? kMaxRowMajorGemvRows : GemvKernels::max_vectors(plan.gemv->lanes));
}

double estimated_cost(const Plan& plan, const Problem& p, bool b_is_packed) {
  const MicroKernels& kernels = *plan.method(packing_of(p.b.dtype), p.m()).kernels;
  const int64_t vectors = ceil_div(p.n(), kernels.lanes);
  const double row = real(vectors) + kRowCost * real(ceil_div(p.n(), kernels.nr())) +
                     (is_better_staged(p.a) ? kTransposeCostPerVector / real(kernels.lanes) : 0);
  const double packing = b_is_packed ? 0 : packing_cost(p.b, kernels.lanes);
  return real(round_up(p.m(), 2)) * row + real(vectors * kernels.lanes) * packing +
         real(p.m() * p.n()) * output_cost(p, kernels.lanes) / real(p.k());
}

// The accumulators of all the parts are smaller than either operand.
int64_t k_parts_for(const Plan& plan, const Problem& p, bool uses_gemv, int64_t team) {
  if (team == 1 || !is_float(plan.types.b) || (uses_gemv && is_k_major(p.b) && p.n() >= team))
    return 1;
  const int64_t part = uses_gemv ? kMinGemvPart : std::max(kMinPart, 4 * std::max(p.m(), p.n()));
  return std::clamp<int64_t>(p.k() / part, 1, splits_per_job(p.batch, team));
}

Blocking::Blocking(const Plan& plan, const Problem& p, const PanelFormat& format,
                   const Given& given)
    : k_parts(given.k_parts) {
  if (given.uses_gemv) {
    b = AccessToB::Gemv;
    accumulates_in_result = true;
    mr = rows = p.m();
    column_blocks =
        std::min(splits_per_job(p.batch * k_parts, given.team), ceil_div(p.n(), format.width));
    columns = ceil_div(ceil_div(p.n(), format.width), column_blocks) * format.width;
    return;
  }
  const Method& method = plan.method(format.packing, p.m());
  mr = method.kernel().mr;
  k = k_parts == 1 ? format.k() : round_up(ceil_div(format.k(), k_parts), kKPartUnit);
  if (plan.reads_in_place) {
    k_per_tile = p.m() == 1 ? even_part_size(k, kMaxVectorK, kUnrolledK)
                            : tile_k(method.kernel(), format, k);
    const bool repays_staging = given.b_is_packed && p.n() >= kMinStagedColumns && p.m() > 1 &&
                                p.a.columns.stride == 1 &&
                                p.a.columns.stretch_length() >= kMinStagedStretch;
    a = repays_staging || is_better_staged(p.a) ? AccessToA::Staged
        : p.a.is_regular()                      ? AccessToA::Strided
                                                : AccessToA::Indexed;
  }
  const bool strip_stays = plan.reads_in_place && !given.b_is_packed;
  strip_stays ? keep_strip_in_cache(p, format, given.may_keep_b)
              : keep_rows_in_cache(method, p, format, given.b_is_packed, given.team);
  divide_among(given.team, p, format);
  rows = ceil_div(ceil_div(p.m(), mr), row_blocks) * mr;
  const int64_t tiles_across = ceil_div(p.n(), streams * format.width);
  column_blocks = std::min(column_blocks, tiles_across);
  columns = ceil_div(tiles_across, column_blocks) * streams * format.width;
  strip_columns = std::min(strip_columns, columns);
  accumulates_in_result = strip_stays;
  loaded_rows = strip_stays && a == AccessToA::Staged ? slab_rows : rows;
  const bool b_is_read_again =
      row_blocks > 1 || k < format.k() || (p.batch > 1 && p.b.batch_stride == 0);
  if (!strip_stays && !given.b_is_packed && !b_is_read_again) b = AccessToB::PackedByTasks;
}

void Blocking::keep_rows_in_cache(const Method& method, const Problem& p, const PanelFormat& format,
                                  bool b_is_packed, int64_t team) {
  const KernelDescriptor& kernel = method.kernel();
  const int64_t panels = ceil_div(p.n(), format.width);
  const int64_t budget = cache_block_bytes() / (kernel.is_amx() ? 1 : 2);
  const int64_t size = size_of(kernel.a);
  const int64_t unit = k_per_tile > 0      ? k_per_tile
                       : format.groups > 1 ? format.group_k
                                           : std::max(kernel.k_step, kUnrolledK);
  // Zero points come off integer accumulators at the end, which takes the totals of whole rows.
  if (!format.has_column_sums())
    k = std::min(k, even_part_size(k, budget / size / std::min(p.m(), kMinBlockRows), unit));
  slab_rows = round_up(std::min(p.m(), kMinSlabRows), mr);

  const int64_t panel_bytes = k * format.width * bits_of(kernel.b) / 8;
  // A lone tile reads each panel once, so its strip need not stay in the cache.
  const bool is_streamed = p.m() <= mr && !method.expander && b_is_packed &&
                           k <= (k_per_tile > 0 ? k_per_tile : tile_k(kernel, format, k));
  const int64_t most_panels = kMaxStripColumns / format.width;
  // One slab of rows leaves room for wider strips, and so for fewer tasks.
  const int64_t widening = p.m() <= kMinSlabRows && k_per_tile > 0 ? 2 : 1;
  const int64_t fitting = widening * cache_block_bytes() / kStripsInCacheBlock / panel_bytes;
  const int64_t strip_panels =
      is_streamed ? most_panels : std::clamp<int64_t>(fitting, 1, most_panels);
  strip_columns = strip_panels * format.width;
  column_blocks =
      ceil_div(panels, k < format.k() ? kDeepBlockColumns / format.width : strip_panels);
  const bool is_contiguous =
      a == AccessToA::Staged || (a == AccessToA::Strided && p.a.columns.stride == 1);
  if (p.m() == 1 && b_is_packed && is_contiguous && method.kernels->streams() > 1 &&
      format.width == method.kernels->nr() && panels >= team * method.kernels->streams()) {
    streams = method.kernels->streams();
    strip_columns = streams * format.width;
    column_blocks = ceil_div(panels, streams);
  }

  const bool b_stays = panels * format.panel_bytes() <= cache_block_bytes() / 2 && !method.expander;
  const int64_t most_rows = (b_stays ? kSmallBlockBytes : budget) / (k * size);
  row_blocks = ceil_div(ceil_div(p.m(), mr), ceil_div(std::max(most_rows, kMinBlockRows), mr));
}

void Blocking::keep_strip_in_cache(const Problem& p, const PanelFormat& format, bool may_keep_b) {
  const int64_t size = size_of(p.b.dtype);
  // With few rows the next strip is prefetched, and needs half of the room.
  const int64_t elements = cache_block_bytes() / size / (p.m() <= kFewRows ? 2 : 1);
  b = AccessToB::PackedByTasks;
  k = std::min(k, std::max<int64_t>(elements / (p.n() * k_per_tile), 1) * k_per_tile);
  strip_columns = elements / k;
  const bool is_row_major = p.b.is_regular() && p.b.rows.stride == 1 && p.b.columns.stride > 0;
  if (is_row_major && p.m() > 1 && p.m() <= kTransposableRows && a != AccessToA::Indexed) {
    const bool is_cached = p.n() * p.k() * size < 2 * cache_block_bytes() &&
                           p.b.columns.stride * size % kAliasingBytes != 0;
    if (is_cached || (p.m() <= 2 * mr && !may_keep_b)) b = AccessToB::InPlace;
    if (!is_cached && !may_keep_b) {
      k = k_per_tile = b == AccessToB::InPlace ? kBandK : kPackedBandK;
      strip_columns = kBandColumns;
    }
  }
  strip_columns = std::max<int64_t>(strip_columns / format.width, 1) * format.width;
  slab_rows = std::min(round_up(p.m(), mr), kTransposableRows);
  column_blocks = ceil_div(p.n(), strip_columns);
  row_blocks = ceil_div(p.m(), kMaxBlockRows);
}

// The threads of one GEMM form a grid. Those in a row of it all read the same rows of A, and those
// in a column the same part of B.
void Blocking::divide_among(int64_t team, const Problem& p, const PanelFormat& format) {
  const int64_t threads = splits_per_job(p.batch * k_parts, team);
  if (threads == 1) return;
  const int64_t tiles = ceil_div(p.m(), mr);
  const int64_t panels = ceil_div(p.n(), format.width);
  const double tile_cost = real(mr * format.bytes_of(1)) / real(kCacheLineBytes);
  const double a_cost = kFetchCost * real(mr * size_of(p.a.dtype));
  const double b_cost = kFetchCost * real(format.bytes_of(1));
  double least = std::numeric_limits<double>::infinity();
  std::pair<int64_t, int64_t> best;
  for (int64_t side = 1; side * side <= threads; ++side) {
    for (const auto& [down, across] : {std::pair(side, threads / side), {threads / side, side}}) {
      const double height = real(ceil_div(tiles, down));
      const double width = real(ceil_div(panels, across));
      const double sharing = across > 1 ? kSharedRowCost * real(mr) / real(p.k()) : 0;
      const double cost = height * (width * tile_cost + a_cost + sharing) + width * b_cost;
      if (cost < least) std::tie(least, best) = std::pair(cost, std::pair(down, across));
    }
  }
  row_blocks = std::min(round_up(row_blocks, best.first), tiles);
  if (row_blocks % threads != 0)
    column_blocks = std::min(round_up(column_blocks, best.second), panels);
}

}  // namespace tarry::cpu::gemm
