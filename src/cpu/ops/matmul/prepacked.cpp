// The copy is whole panels, one after another, whatever the number of rows. A task takes all its
// rows past a strip of them, and fetches the next strip meanwhile.
#include "cpu/ops/matmul/prepacked.h"

#include "cpu/ops/matmul/packed_copy.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

constexpr int64_t kNarrowestStrip = 32;

// The columns, in as many strips as give each member of a team the same load, if there are enough.
class Strips {
 public:
  Strips(int64_t columns, const TileKernels& tiles, int64_t team)
      : columns_(columns),
        unit_(round_up(kNarrowestStrip, tiles.width)),
        count(ceil_div(columns, unit_)) {
    const int64_t even = round_up(count, team);
    if (count >= 8 * team || even == count || 8 * columns < 5 * even * unit_) return;
    count = even;
    unit_ = tiles.lanes;
  }

  int64_t start(int64_t i) const { return part_start(columns_, unit_, i, count); }

 private:
  int64_t columns_;
  int64_t unit_;

 public:
  int64_t count;
};

}  // namespace

template <class T>
bool multiply_prepacked(const Product<T>& p, Summation order, runtime::PackedWeights& packed_b,
                        bool is_recent, const BlockKernels<>& kernels, const Threads& threads,
                        int64_t team) {
  const TileKernels& tiles = *kernels.tiles;
  if (!is_worth_prepacking(p, tiles)) return false;
  const int64_t width = tiles.width;
  const Strips strips(p.n, tiles, threads.count());
  // The one that starts at column `j`, of a strip that ends at `end`.
  const auto panel = [&](T* memory, int64_t j, int64_t end) {
    return Panels<T>(tiles, memory + j * p.k, p.k, std::min(width, end - j));
  };
  const PackedCopy<T> kept(&packed_b, PackedFormat::Panels, p.b.data,
                           {{p.k, p.n, p.b.row, p.b.column, width, strips.count}},
                           p.k * round_up(p.n, tiles.lanes), [&](T* memory) {
                             run_tasks(threads, team, strips.count, [&](int64_t i) {
                               const int64_t end = strips.start(i + 1);
                               for (int64_t j = strips.start(i); j < end; j += width)
                                 panel(memory, j, end).pack(*kernels.transposer, p.b.from(0, j));
                             });
                           });
  if (kept.data() == nullptr) return false;

  const bool is_cached =
      is_recent && std::cmp_less(p.k * p.n * sizeof(T), team * 3 * cache_block_bytes() / 2);
  const auto lookahead = [&](int64_t strip, int64_t k) {
    const int64_t j = strips.start(strip);
    const int64_t columns = strips.start(strip + 1) - j;
    if (is_cached || columns < tiles.lanes) return Prefetcher();
    const int64_t row = panel(kept.data(), j, j + columns).panel(0).row;
    return Prefetcher(Matrix<const T>{kept.data() + j * p.k + k * row, p.k * row, 1},
                      ceil_div(columns, width), std::min(order.depth, p.k - k) * row);
  };
  const bool adds_bias_after = order.bias_is_last && order.depth < p.k;
  const int64_t bands =
      p.m >= team * kTileRows && strips.count < 8 * team ? splits_per_job(strips.count, team) : 1;
  run_tasks(threads, team, bands * strips.count, [&](int64_t task) {
    const int64_t strip = task % strips.count;
    const int64_t first = strips.start(strip);
    const int64_t end = strips.start(strip + 1);
    const int64_t top = part_start(p.m, kTileRows, task / strips.count, bands);
    const int64_t bottom = part_start(p.m, kTileRows, task / strips.count + 1, bands);
    for (int64_t k = 0; k < p.k; k += order.depth) {
      const int64_t depth = std::min(order.depth, p.k - k);
      const Matrix<const T> addend =
          k > 0 ? p.c.read() : (adds_bias_after ? Matrix<const T>() : p.bias);
      Prefetcher prefetch = k + depth < p.k ? lookahead(strip, k + depth) : lookahead(strip + 1, 0);
      prefetch.keep_up_with(tiles, bottom - top);
      for (int64_t i = top; i < bottom; i += kTileRows) {
        for (int64_t j = first; j < end; j += width) {
          const int64_t columns = std::min(width, end - j);
          const Matrix<const T> b{kept.data() + j * p.k, (columns + tiles.lanes - 1) & -tiles.lanes,
                                  1};
          run_tile(tiles, p.a.from(i, k), b.from(k, 0), addend.from(i, j), p.c.from(i, j),
                   std::min(kTileRows, bottom - i), columns, depth, prefetch.next(depth),
                   j == first ? p.a.at(i + kTileRows, k) : nullptr);
        }
      }
    }
    if (adds_bias_after)
      add_rows(p.bias.from(top, first), bottom - top, end - first, p.c.from(top, first));
  });
  return true;
}

template bool multiply_prepacked(const Product<float>&, Summation, runtime::PackedWeights&, bool,
                                 const BlockKernels<>&, const Threads&, int64_t);
template bool multiply_prepacked(const Product<double>&, Summation, runtime::PackedWeights&, bool,
                                 const BlockKernels<>&, const Threads&, int64_t);

}  // namespace tarry::cpu
