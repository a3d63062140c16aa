// The packed copy is panels of the full depth, one after another, so it serves any number of rows.
// A task takes its rows of `a` past one strip of panels, and prefetches the next strip meanwhile.
#include "cpu/ops/matmul/prepacked.h"

#include "cpu/ops/gemm/packed_copy.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

// With this many strips for each thread, one strip more or less hardly unbalances a team.
constexpr int64_t kStripsToBalance = 8;
// Strips are narrowed to balance a team only if they keep this share of their width, since narrow
// tiles do less arithmetic for each load.
constexpr double kMinStripShare = 0.625;

// Divides the columns into strips: of whole panels, or narrower ones if that evens a team's loads.
class Strips {
 public:
  Strips(int64_t columns, const TileKernels& tiles, int64_t team)
      : columns_(columns),
        unit_(round_up(kMinStripColumns, tiles.width)),
        count_(ceil_div(columns, unit_)) {
    const int64_t balanced = round_up(count_, team);
    const bool is_balanced = balanced == count_ || count_ >= kStripsToBalance * team;
    const bool would_be_too_narrow =
        static_cast<double>(columns) < kMinStripShare * static_cast<double>(balanced * unit_);
    if (is_balanced || would_be_too_narrow) return;
    count_ = balanced;
    unit_ = tiles.lanes;
  }

  int64_t count() const { return count_; }
  int64_t start(int64_t strip) const { return part_start(columns_, unit_, strip, count_); }

 private:
  int64_t columns_;
  int64_t unit_;
  int64_t count_;
};

template <class T>
struct PrepackedProduct {
  // Computes rows `top` to `bottom` of one strip, a block of depth at a time.
  void compute(int64_t strip, int64_t top, int64_t bottom) const {
    const int64_t first = strips.start(strip);
    const int64_t end = strips.start(strip + 1);
    const bool adds_bias_last = order.bias_is_last && order.block_depth < p.k;
    const Matrix<const T> first_addend = adds_bias_last ? Matrix<const T>() : p.bias;
    for (int64_t k = 0; k < p.k; k += order.block_depth) {
      const int64_t depth = std::min(order.block_depth, p.k - k);
      const Matrix<const T> addend = k == 0 ? first_addend : p.c.read();
      Prefetcher next = k + depth < p.k ? prefetcher(strip, k + depth) : prefetcher(strip + 1, 0);
      next.keep_up_with(tiles, bottom - top);
      for (int64_t i = top; i < bottom; i += kTileRows) {
        for (int64_t j = first; j < end; j += tiles.width) {
          const int64_t columns = std::min(tiles.width, end - j);
          run_tile(tiles, p.a.from(i, k), panel(j, columns).from(k, 0), addend.from(i, j),
                   p.c.from(i, j), std::min(kTileRows, bottom - i), columns, depth,
                   next.next(depth), j == first ? p.a.at(i + kTileRows, k) : nullptr);
        }
      }
    }
    if (adds_bias_last)
      add_rows(p.bias.from(top, first), bottom - top, end - first, p.c.from(top, first));
  }

  Matrix<const T> panel(int64_t j, int64_t columns) const {
    return {packed + j * p.k, whole_vectors(columns, tiles.lanes), 1};
  }

  // For the block of a strip that starts at depth `k`. Each of its panels is one row to prefetch.
  Prefetcher prefetcher(int64_t strip, int64_t k) const {
    const int64_t j = strips.start(strip);
    const int64_t columns = strips.start(strip + 1) - j;
    if (is_in_l2 || columns < tiles.lanes) return {};
    const Matrix<const T> first = panel(j, std::min(tiles.width, columns));
    return {Matrix<const T>{first.at(k, 0), p.k * first.row, 1}, ceil_div(columns, tiles.width),
            std::min(order.block_depth, p.k - k) * first.row};
  }

  const Product<T>& p;
  SumOrder order;
  const TileKernels& tiles;
  const Strips& strips;
  const T* packed;
  bool is_in_l2;
};

}  // namespace

template <class T>
bool multiply_prepacked(const Product<T>& p, SumOrder order, runtime::PackedWeights& cache,
                        bool may_be_in_l2, const BlockKernels<>& kernels, const Threads& threads,
                        int64_t team, const Epilogue* epilogue) {
  const TileKernels& tiles = *kernels.tiles;
  if (!is_worth_prepacking(p, tiles)) return false;
  // For all the threads, and not `team`, which varies with the number of rows.
  const Strips strips(p.n, tiles, threads.count());
  const auto pack = [&](T* memory) {
    run_tasks(threads, team, strips.count(), [&](int64_t strip) {
      const int64_t end = strips.start(strip + 1);
      for (int64_t j = strips.start(strip); j < end; j += tiles.width) {
        Panels<T>(tiles, memory + j * p.k, p.k, std::min(tiles.width, end - j))
            .pack(*kernels.transposer, p.b.from(0, j));
      }
    });
  };
  const PackedCopy<T> packed(&cache, PackedFormat::Panels, p.b.data,
                             {{p.k, p.n, p.b.row, p.b.column, tiles.width, strips.count()}},
                             p.k * round_up(p.n, tiles.lanes), pack);
  if (packed.data() == nullptr) return false;

  // A cache block is half of L2, so this is three quarters of each member's.
  const bool fits_l2 = std::cmp_less(p.k * p.n * sizeof(T), team * cache_block_bytes() * 3 / 2);
  const PrepackedProduct<T> product{p,      order,         tiles,
                                    strips, packed.data(), may_be_in_l2 && fits_l2};
  // If the strips alone would load the team unevenly, the rows are divided too.
  const bool divides_rows = p.m >= team * kTileRows && strips.count() < kStripsToBalance * team;
  const int64_t bands = divides_rows ? splits_per_job(strips.count(), team) : 1;
  run_tasks(threads, team, bands * strips.count(), [&](int64_t task) {
    const int64_t band = task / strips.count();
    const int64_t strip = task % strips.count();
    const int64_t top = part_start(p.m, kTileRows, band, bands);
    const int64_t bottom = part_start(p.m, kTileRows, band + 1, bands);
    product.compute(strip, top, bottom);
    const int64_t first = strips.start(strip);
    if (epilogue != nullptr)
      epilogue->run(top, bottom - top, first, strips.start(strip + 1) - first);
  });
  return true;
}

template bool multiply_prepacked(const Product<float>&, SumOrder, runtime::PackedWeights&, bool,
                                 const BlockKernels<>&, const Threads&, int64_t, const Epilogue*);
template bool multiply_prepacked(const Product<double>&, SumOrder, runtime::PackedWeights&, bool,
                                 const BlockKernels<>&, const Threads&, int64_t, const Epilogue*);

}  // namespace tarry::cpu
