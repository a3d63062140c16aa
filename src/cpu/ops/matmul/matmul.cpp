// Matrix products, blocked after Goto and van de Geijn (TOMS 2008).
//
// A tile broadcasts elements of `a`, which can have any strides, against vectors of `b`, which must
// be rows. So a thread packs a block of `b` into panels that stay in its L2 cache, and takes slabs
// of `a` past them. Three cases avoid packing a large `b` that few rows would use:
//   `a` is a few vectors:                      `b` is streamed past them;
//   `b` is transposed, and `a` has few rows:   the transposed product, which packs `a` instead;
//   `b` has rows, and `a` fills few tiles:     `b` is read in order, some rows at a time.
// Weights that do not change are packed once: see kept_matmul.h.
#include "cpu/ops/matmul/matmul.h"

#include <algorithm>

#include "cpu/ops/matmul/gemv.h"
#include "cpu/ops/matmul/prepacked.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

constexpr int64_t kFewRows = 256;

constexpr int64_t kMaxDepth = 1024;

// The depth of a block that is cut from this many columns.
template <class T>
int64_t block_depth(int64_t depth, int64_t columns, const TileKernels& tiles) {
  const int64_t elements = cache_block_bytes() / sizeof(T);
  return even_part_size(depth, std::clamp(elements / columns, kMaxDepth / 2, kMaxDepth),
                        tiles.lanes);
}

// Copies a slab of a transposed matrix so that each tile's part is contiguous, `stride` apart.
template <class T>
void pack_slab(Matrix<const T> a, int64_t rows, int64_t depth, T* to, int64_t stride) {
  constexpr int64_t kLine = 64 / sizeof(T);
  const int64_t whole = rows / kTileRows;
  for (int64_t k = 0; k < depth; ++k, to += kTileRows) {
    for (int64_t i = 0; i < rows + kLine - 1; i += kLine)
      __builtin_prefetch(a.at(i, k + kPrefetchRows), 0, 2);
    const T* const from = a.at(0, k);
    for (int64_t t = 0; t < whole; ++t)
      std::memcpy(to + t * stride, from + t * kTileRows, kTileRows * sizeof(T));
    for (int64_t i = whole * kTileRows; i < rows; ++i) to[whole * stride + i % kTileRows] = from[i];
  }
}

// Products with `b` packed. A task is one slab of rows against one block of `b`, and the blocks of
// depth are taken one after another.
template <class T>
class BlockedProduct {
 public:
  // If `swaps`, it computes the transposed products, and then turns them back.
  BlockedProduct(const Batch<T>& batch, const Routine::Frame& frame, const BlockKernels<>& kernels,
                 int64_t team, bool swaps, int64_t depth)
      : batch_(batch), frame_(frame), kernels_(kernels), team_(team), swaps_(swaps), depth_(depth) {
    const Product<T>& p = batch.first;
    const int64_t m = swaps ? p.n : p.m;
    const int64_t n = swaps ? p.m : p.n;
    const int64_t width = kernels.tiles->width;
    const int64_t elements = cache_block_bytes() / sizeof(T);
    // Threads that share columns each pack them, and those that share rows each read them.
    const int64_t parts = splits_per_job(batch.count, team);
    const bool by_columns = n > m && n >= parts * width;
    const int64_t most = elements / depth_ / (m <= kFewRows ? 2 : 1);
    blocks_ = ceil_div(n, std::max(most / width, int64_t{1}) * width);
    if (by_columns) blocks_ = std::min(round_up(blocks_, parts), ceil_div(n, width));
    columns_ = ceil_div(ceil_div(n, width), blocks_) * width;
    bands_ = by_columns ? 1 : parts;
    slabs_ = ceil_div(m, bands_ * kSlabRows);
    if (swaps)
      sums_ = workspace_.take<T>(depth_ < p.k ? batch.count * m * conflict_free_stride<T>(n) : 0);
  }

  void run(const Threads& threads) const {
    for (int64_t k = 0; k < batch_.first.k; k += depth_) {
      run_team(threads, team_, batch_.count * bands_ * blocks_ * slabs_,
               [this, k](Tasks& tasks) { work(tasks, k); });
    }
  }

 private:
  // One block of columns, and the depth from `k0` on.
  Product<T> block_of(int64_t block, int64_t k0) const {
    const int64_t index = block / (bands_ * blocks_);
    Product<T> p = batch_.in(frame_, index);
    if (swaps_) {
      p = {
          p.b.transposed(), p.a.transposed(), p.bias.transposed(), p.c.transposed(), p.n, p.m, p.k};
    }
    const auto [j, columns] = range(p.n, kernels_.tiles->width, block % blocks_, blocks_);
    p = p.part(0, p.m, j, columns);
    return {p.a.from(0, k0), p.b.from(k0, 0), p.bias, p.c, p.m, p.n, std::min(depth_, p.k - k0)};
  }

  static std::pair<int64_t, int64_t> range(int64_t total, int64_t unit, int64_t i, int64_t parts) {
    const int64_t start = part_start(total, unit, i, parts);
    return {start, part_start(total, unit, i + 1, parts) - start};
  }

  void work(Tasks& tasks, int64_t k0) const {
    const TileKernels& tiles = *kernels_.tiles;
    const bool is_last = k0 + depth_ >= batch_.first.k;
    Workspace workspace;
    T* const memory = workspace.take<T>(depth_ * columns_);
    const int64_t tile_size = conflict_free_stride<T>(depth_ * kTileRows);
    T* const copy = workspace.take<T>(kSlabRows / kTileRows * tile_size);
    const int64_t stride = conflict_free_stride<T>(swaps_ ? batch_.first.m : 0);
    const Matrix<T> own_sums{workspace.take<T>(kSlabRows * stride), stride, 1};
    int64_t packed = -1;
    Product<T> p{};
    Prefetcher prefetch;
    for (int64_t task = tasks.next(); task >= 0; task = tasks.next()) {
      const int64_t block = task / slabs_;
      if (block != packed) {
        p = block_of(packed = block, k0);
        Panels<T>(tiles, memory, p.k, p.n).pack(*kernels_.transposer, p.b);
        if (p.m <= kFewRows && block % blocks_ + 1 < blocks_)
          prefetch = {p.b.from(0, p.n), p.k, p.n};
      }
      const int64_t slab = block / blocks_ % bands_ * slabs_ + task % slabs_;
      const auto [i, rows] = range(p.m, swaps_ ? kSlabRows : kTileRows, slab, bands_ * slabs_);
      const Matrix<const T> a = p.a.from(i, 0);
      const bool copies = a.row == 1 && a.column > kSlabRows && rows > kTileRows;
      if (copies) pack_slab(a, rows, p.k, copy, tile_size);
      Matrix<T> sums = p.c.from(i, 0);
      if (swaps_) {
        const int64_t j = part_start(batch_.first.m, tiles.width, block % blocks_, blocks_);
        const int64_t row = block / (bands_ * blocks_) * p.m + i;
        sums = k0 == 0 && is_last ? own_sums : Matrix<T>{sums_, stride, 1}.from(row, j);
      }
      const Matrix<const T> bias = swaps_ ? Matrix<const T>() : p.bias.from(i, 0);
      const Matrix<const T> addend = k0 == 0 ? bias : sums.read();
      const Panels<T> panels(tiles, memory, p.k, p.n);
      for (int64_t r = 0; r < rows; r += kTileRows) {
        panels.multiply(
            copies ? Matrix<const T>{copy + r / kTileRows * tile_size, 1, kTileRows} : a.from(r, 0),
            addend.from(r, 0), sums.from(r, 0), std::min(kTileRows, rows - r), p.n, p.k, &prefetch);
      }
      if (!swaps_ || !is_last) continue;
      kernels_.transposer->transpose(sums.read(), rows, p.n, p.c.from(i, 0).transposed());
      add_rows(p.bias.from(i, 0).transposed(), p.n, rows, p.c.from(i, 0).transposed());
    }
  }

  const Batch<T>& batch_;
  const Routine::Frame& frame_;
  const BlockKernels<>& kernels_;
  int64_t team_;
  bool swaps_;
  int64_t depth_, columns_;
  int64_t bands_, blocks_, slabs_;  // each within the one before
  Workspace workspace_;
  T* sums_ = nullptr;
};

// Takes a few rows of `b` at a time, so that memory is read in order. Tiles read them where they
// lie if they do so at most twice, or from the cache. The last columns, which fill no vector, are
// always copied.
template <class T>
void multiply_in_bands(const Product<T>& p, const BlockKernels<>& kernels) {
  const TileKernels& tiles = *kernels.tiles;
  const bool is_cached = std::cmp_less(p.k * p.n * sizeof(T), 2 * cache_block_bytes()) &&
                         p.b.row * sizeof(T) % 512 != 0;
  const int64_t direct = p.m <= 2 * kTileRows || is_cached ? p.n & -tiles.lanes : 0;
  const int64_t band = direct > 0 && !is_cached ? kPrefetchRows : 4 * kPrefetchRows;
  Workspace workspace;
  T* const memory = workspace.take<T>(band * round_up(p.n - direct, tiles.lanes));
  const int64_t width = direct > 0 ? even_part_size(direct, tiles.width, tiles.lanes) : 0;
  for (int64_t k = 0; k < p.k; k += band) {
    const int64_t depth = std::min(band, p.k - k);
    const Matrix<const T> addend = k == 0 ? p.bias : p.c.read();
    for (int64_t j = 0; j < direct; j += width) {
      const int64_t columns = std::min(width, direct - j);
      for (int64_t d = 0; d < depth && !is_cached; ++d) {
        for (int64_t x = 0; x < columns; x += 64 / sizeof(T))
          __builtin_prefetch(p.b.at(k + band + d, j + x), 0, 2);
      }
      for (int64_t i = 0; i < p.m; i += kTileRows) {
        run_tile(tiles, p.a.from(i, k), p.b.from(k, j), addend.from(i, j), p.c.from(i, j),
                 std::min(kTileRows, p.m - i), columns, depth);
      }
    }
    if (direct == p.n) continue;
    const Panels<T> rest(tiles, memory, depth, p.n - direct);
    Prefetcher prefetch(p.b.from(k + depth, direct), band, p.n - direct);
    rest.pack(*kernels.transposer, p.b.from(k, direct));
    rest.multiply(p.a.from(0, k), addend.from(0, direct), p.c.from(0, direct), p.m, p.n - direct,
                  depth, &prefetch);
  }
}

template <class T>
void multiply(const Batch<T>& batch, bool shares_b, const Routine::Frame& frame,
              const BlockKernels<>& kernels, const Threads& threads) {
  const Product<T>& p = batch.first;
  const int64_t width = kernels.tiles->width;
  const int64_t work = batch.count * std::max(p.m, kTileRows) * p.n * p.k / kernels.tiles->lanes;
  const int64_t team = team_for(threads, work / 4);
  if (p.b.column != 1 || p.m > kSlabRows ||
      (shares_b && batch.count == 1 && is_worth_prepacking(p, *kernels.tiles))) {
    const bool swaps =
        p.b.row == 1 && p.b.column != 1 && p.m <= kFewRows && 2 * p.m <= std::min(p.n, p.k);
    const Summation order{block_depth<T>(p.k, swaps ? p.m : p.n, *kernels.tiles), swaps};
    // Swapped, a deep product that fills its vectors spends next to nothing on packing.
    const bool is_as_quick =
        !shares_b && swaps && p.k > kMaxDepth / 2 && p.m % kernels.tiles->lanes == 0;
    if (!is_as_quick && batch.count == 1 && frame.packed_weights != nullptr &&
        multiply_prepacked(batch.in(frame, 0), order, *frame.packed_weights, shares_b, kernels,
                           threads, team)) {
      return;
    }
    return BlockedProduct<T>(batch, frame, kernels, team, swaps, order.depth).run(threads);
  }
  const int64_t parts = std::min(
      round_up(ceil_div(p.n, kMaxDepth), splits_per_job(batch.count, team)), ceil_div(p.n, width));
  run_tasks(threads, team, batch.count * parts, [&](int64_t task) {
    const int64_t unit = p.n < 8 * width ? kernels.tiles->lanes : width;
    const int64_t j = part_start(p.n, unit, task % parts, parts);
    const int64_t columns = part_start(p.n, unit, task % parts + 1, parts) - j;
    multiply_in_bands(batch.in(frame, task / parts).part(0, p.m, j, columns), kernels);
  });
}

// Each task reads rows of `b` as it lies in memory. Where those are its depth, all but the first
// task of a product keep their sums apart.
template <class T, class Stored>
void stream(const Batch<T, Stored>& batch, const Routine::Frame& frame, const GemvKernels& gemv,
            const Threads& threads) {
  const Product<T, Stored>& whole = batch.first;
  const bool by_dots = whole.b.row == 1 && (whole.b.column != 1 || whole.n == 1);
  const int64_t rows = by_dots ? whole.n : whole.k;
  const int64_t team =
      team_for(threads, batch.count * (whole.m + 3) * whole.n * whole.k / gemv.lanes);
  const int64_t parts = std::min(splits_per_job(batch.count, team), rows);
  const int64_t size = conflict_free_stride<T>(whole.m * whole.n);
  Workspace workspace;
  T* const apart = workspace.take<T>(by_dots ? 0 : batch.count * (parts - 1) * size);
  const auto sums_of = [&](int64_t i, int64_t part) {
    return apart + (i * (parts - 1) + part - 1) * size;
  };
  run_tasks(threads, team, batch.count * parts, [&](int64_t task) {
    const Product<T, Stored> p = batch.in(frame, task / parts);
    const int64_t part = task % parts;
    const int64_t start = rows * part / parts;
    const int64_t count = rows * (part + 1) / parts - start;
    if (by_dots) {
      const GemvKernels::Call call{p.b.at(0, start), p.b.column,       count, p.k, p.a.data,
                                   p.a.row,          p.c.at(0, start), p.n,   p.m};
      gemv.dots(&call);
      return p.part(0, p.m, start, count).add(p.bias.from(0, start));
    }
    T* const sums = part == 0 ? p.c.data : sums_of(task / parts, part);
    std::fill_n(sums, p.m * p.n, T(0));
    const GemvKernels::Call call{p.b.at(start, 0), p.b.row, count, p.n, p.a.at(0, start),
                                 p.a.row,          sums,    p.n,   p.m};
    gemv.combine(&call);
    if (part == 0) p.add(p.bias);
  });
  for (int64_t i = 0; i < batch.count && !by_dots; ++i) {
    for (int64_t part = 1; part < parts; ++part)
      batch.in(frame, i).add({sums_of(i, part), whole.n, 1});
  }
}

template <class T, class Stored>
Routine prepare_gemv(const std::vector<ArrayType>& operands, KernelCache& kernels,
                     const Threads& threads) {
  const Batch<T, Stored> batch(operands);
  const int64_t partial_sums = splits_per_job(batch.count, threads.count()) * batch.count *
                               conflict_free_stride<T>(batch.first.m * batch.first.n);
  return {[batch, gemv = kernels.routines<GemvKernels>(operands[1].dtype), threads = &threads](
              const Routine::Frame& frame) { stream(batch, frame, *gemv, *threads); },
          partial_sums * int64_t{sizeof(T)}};
}

template <class T>
Routine prepare(const std::vector<ArrayType>& operands, bool shares_b, KernelCache& cache,
                const Threads& threads) {
  if (uses_gemv(operands[0], operands[1], cache.target()))
    return prepare_gemv<T, T>(operands, cache, threads);
  const ir::DType dtype = operands[0].dtype;
  const Batch<T> batch(operands);
  const BlockKernels<> kernels{cache.routines<TileKernels>(dtype),
                               cache.routines<Transposer>(dtype)};
  const int64_t transposed_sums =
      batch.count * batch.first.n * conflict_free_stride<T>(std::min(batch.first.m, kFewRows));
  return {[batch, shares_b, kernels, threads = &threads](const Routine::Frame& frame) {
            multiply(batch, shares_b, frame, kernels, *threads);
          },
          transposed_sums * int64_t{sizeof(T)}};
}

}  // namespace

bool has_own_matmul(const std::vector<ArrayType>& operands) {
  const bool bias_has_rows =
      operands.size() == 2 || operands[2].strides.back() == 1 || operands[2].shape.back() == 1;
  return bias_has_rows && !is_half(operands[0].dtype);
}

bool uses_gemv(const ArrayType& a, const ArrayType& b, const Target& target) {
  const size_t row = a.shape.size() - 2;
  const int64_t lanes = target.vector_bytes / size_of(math_type(a.dtype));
  const bool b_has_rows = b.strides.back() == 1;
  const bool b_has_columns = b.strides[row] == 1;
  // Tiles can read rows of floats in place, and then keep the sums in registers.
  const int64_t most = b_has_rows && !is_half(b.dtype) ? 2 : GemvKernels::max_vectors(lanes);
  return a.strides.back() == 1 && (b_has_rows || b_has_columns) &&
         (a.shape[row] <= most || (b.shape.back() == 1 && b_has_columns));
}

Routine prepare_matmul(const std::vector<ArrayType>& operands, bool shares_b, KernelCache& kernels,
                       const Threads& threads) {
  if (is_half(operands[1].dtype)) return prepare_gemv<float, uint16_t>(operands, kernels, threads);
  return (operands[0].dtype == ir::DType::F32 ? prepare<float> : prepare<double>)(operands,
                                                                                  shares_b, kernels,
                                                                                  threads);
}

}  // namespace tarry::cpu
