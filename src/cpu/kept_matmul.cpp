// The copy is whole panels, one after another, whatever the number of rows. A task takes all its
// rows past a strip of them, and fetches the next strip meanwhile.
#include "cpu/kept_matmul.h"

#include "cpu/kept.h"
#include "cpu/parallel.h"

namespace tarry::cpu {
namespace {

// With more rows, or a smaller matrix, packing costs too little to spend memory on.
constexpr int64_t kMostRows = 384;
constexpr int64_t kFewestElements = 1 << 14;
constexpr int64_t kNarrowestStrip = 32;

}  // namespace

template <class T>
bool multiply_by_kept(const Product<T>& p, Summation order, runtime::Derivatives& of_b,
                      const BlockKernels<>& kernels, const Threads& threads, int64_t team) {
  const Tiles& tiles = *kernels.tiles;
  const int64_t width = tiles.width;
  const int64_t strip = round_up(kNarrowestStrip, width);
  const int64_t strips = ceil_div(p.n, strip);
  if (p.m > kMostRows || p.k * p.n < kFewestElements || strips < 2) return false;

  const auto panel = [&](T* memory, int64_t j) {
    return Panels<T>(tiles, memory + j * p.k, p.k, std::min(width, p.n - j));
  };
  const Kept<T> kept(&of_b, Form::Panels, p.b.data, {{p.k, p.n, p.b.row, p.b.column, width}},
                     p.k * round_up(p.n, tiles.lanes), [&](T* memory) {
                       run_tasks(threads, team, ceil_div(p.n, width), [&](int64_t i) {
                         panel(memory, i * width).fill(*kernels.transposer, p.b.from(0, i * width));
                       });
                     });
  if (kept.data() == nullptr) return false;

  const auto lookahead = [&](int64_t j, int64_t k) {
    if (j + strip > p.n) return Lookahead();
    return Lookahead(Matrix<const T>{kept.data() + j * p.k + k * width, p.k * width, 1},
                     strip / width, std::min(order.depth, p.k - k) * width);
  };
  const bool adds_bias_after = order.bias_is_last && order.depth < p.k;
  const int64_t bands = p.m >= team * kTileRows && strips < 8 * team ? shares(strips, team) : 1;
  run_tasks(threads, team, bands * strips, [&](int64_t task) {
    const int64_t first = task % strips * strip;
    const int64_t end = std::min(first + strip, p.n);
    const int64_t top = edge_of(p.m, kTileRows, task / strips, bands);
    const int64_t bottom = edge_of(p.m, kTileRows, task / strips + 1, bands);
    for (int64_t k = 0; k < p.k; k += order.depth) {
      const int64_t depth = std::min(order.depth, p.k - k);
      const Matrix<const T> addend =
          k > 0 ? p.c.read() : (adds_bias_after ? Matrix<const T>() : p.bias);
      Lookahead ahead = k + depth < p.k ? lookahead(first, k + depth) : lookahead(end, 0);
      ahead.keep_up_with(tiles, bottom - top);
      for (int64_t i = top; i < bottom; i += kTileRows) {
        for (int64_t j = first; j < end; j += width) {
          const int64_t columns = std::min(width, end - j);
          const Matrix<const T> b{kept.data() + j * p.k, (columns + tiles.lanes - 1) & -tiles.lanes,
                                  1};
          run_tile(tiles, p.a.from(i, k), b.from(k, 0), addend.from(i, j), p.c.from(i, j),
                   std::min(kTileRows, bottom - i), columns, depth, ahead.next(depth),
                   j == first ? p.a.at(i + kTileRows, k) : nullptr);
        }
      }
    }
    if (adds_bias_after)
      add_rows(p.bias.from(top, first), bottom - top, end - first, p.c.from(top, first));
  });
  return true;
}

template bool multiply_by_kept(const Product<float>&, Summation, runtime::Derivatives&,
                               const BlockKernels<>&, const Threads&, int64_t);
template bool multiply_by_kept(const Product<double>&, Summation, runtime::Derivatives&,
                               const BlockKernels<>&, const Threads&, int64_t);

}  // namespace tarry::cpu
