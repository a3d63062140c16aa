// Matrix products, blocked for the caches after Goto and van de Geijn (TOMS 2008).
//
// A tile (tiles.h) reads `a` with any strides, but needs contiguous rows of `b`. So in general a
// thread packs a block of `b` into panels that stay in its L2 cache, and takes slabs of `a` past
// them. Packing a large `b` does not pay if few rows of `a` use it, so there are four other ways:
//   `a` is a few vectors:                         matrix-vector products read `b` as it lies;
//   `b` is row-major, and `a` is one slab:        tiles read `b` as it lies, some rows at a time;
//   `b` is column-major, and `a` has few rows:    the transposed product, which packs `a` instead;
//   `b` is weights that do not change:            it is packed once (prepacked.h).
#include "cpu/ops/matmul/matmul.h"

#include <algorithm>

#include "cpu/ops/gemm/gemv.h"
#include "cpu/ops/matmul/prepacked.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

// Up to this many rows of `a`, packing `b` is a noticeable share of the product.
constexpr int64_t kFewRows = 256;
// Of a block. A tile's rows of `a` must stay in L1 while it goes across the block's panels.
constexpr int64_t kMaxDepth = 1024;

// For tiles that read `b` as it lies. A task's rows of `b` are at most this long, so that the band
// in use stays in the cache.
constexpr int64_t kMaxUnpackedColumns = 1024;
// A matrix with fewer panels than this is divided among threads by vectors, for even loads.
constexpr int64_t kPanelsToBalance = 8;
// Rows that are a multiple of this apart compete for a few cache sets, however small the matrix.
constexpr int64_t kAliasingBytes = 512;
// The rows of `b` in a band that comes from the cache, where sums can stay longer in registers.
constexpr int64_t kCachedBandRows = 4 * kPrefetchRows;

// Matrix-vector products wait for memory. Reading the matrix costs as much as this many vectors.
constexpr int64_t kGemvReadCost = 3;
// Above this many rows, tiles that read a row-major `b` as it lies beat matrix-vector products,
// since they keep their sums in registers.
constexpr int64_t kMaxRowMajorGemvRows = 2;

// The depth of the blocks of a `b` of this size. They are shallower if that lets one span more of
// the columns.
template <class T>
int64_t block_depth(int64_t depth, int64_t columns, const TileKernels& tiles) {
  const int64_t elements = cache_block_bytes() / sizeof(T);
  return even_part_size(depth, std::clamp(elements / columns, kMaxDepth / 2, kMaxDepth),
                        tiles.lanes);
}

// Copies a slab of a column-major `a`, of which each column is on cache lines of its own. In the
// copy each tile's rows are one contiguous column-major matrix, and those are `stride` apart.
template <class T>
void pack_slab(Matrix<const T> a, int64_t rows, int64_t depth, T* to, int64_t stride) {
  constexpr int64_t kLine = kCacheLineBytes / sizeof(T);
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

// The general method. Blocks of depth are taken one after another. For each, the rows are divided
// into bands, the columns into blocks, and a band's rows into slabs. A task is one slab against one
// block. Consecutive tasks have the same block, which a thread packs only when it changes.
template <class T>
class BlockedProduct {
 public:
  // If `transposes`, it computes b' @ a' into a buffer, and transposes that into the result.
  BlockedProduct(const Batch<T>& batch, const Routine::Frame& frame, const BlockKernels<>& kernels,
                 int64_t team, bool transposes, int64_t depth)
      : batch_(batch),
        frame_(frame),
        kernels_(kernels),
        team_(team),
        transposes_(transposes),
        depth_(depth) {
    const Product<T>& p = batch.first;
    const int64_t m = transposes ? p.n : p.m;
    const int64_t n = transposes ? p.m : p.n;
    const int64_t width = kernels.tiles->width;
    // Threads that divide the rows all pack the same `b`, and those that divide the columns all
    // read the same `a`. So they divide the longer side.
    const int64_t parts = splits_per_job(batch.count, team);
    const bool divides_columns = n > m && n >= parts * width;
    // With few rows the next block is prefetched, and needs half of the room.
    const int64_t elements = cache_block_bytes() / sizeof(T);
    const int64_t most_columns = elements / depth_ / (m <= kFewRows ? 2 : 1);
    blocks_ = ceil_div(n, std::max(most_columns / width, int64_t{1}) * width);
    if (divides_columns) blocks_ = std::min(round_up(blocks_, parts), ceil_div(n, width));
    block_columns_ = ceil_div(ceil_div(n, width), blocks_) * width;
    bands_ = divides_columns ? 1 : parts;
    slabs_ = ceil_div(m, bands_ * kSlabRows);
    if (!transposes) return;
    sums_stride_ = conflict_free_stride<T>(n);
    if (depth_ < p.k) all_sums_ = workspace_.take<T>(batch.count * m * sums_stride_);
  }

  void run(const Threads& threads) const {
    for (int64_t k = 0; k < batch_.first.k; k += depth_) {
      run_team(threads, team_, batch_.count * bands_ * blocks_ * slabs_,
               [this, k](Tasks& tasks) { take_tasks(tasks, k); });
    }
  }

 private:
  // One block of `b`, for one band of one product in the batch.
  struct Block {
    int64_t number = -1;
    int64_t product = 0;
    int64_t band = 0;
    int64_t first_column = 0;
    bool has_next = false;  // to its right
    Product<T> p{};         // cut down to the block's columns and depth
  };

  Block block_at(int64_t number, int64_t k) const {
    const int64_t product = number / (bands_ * blocks_);
    Product<T> p = batch_.in(frame_, product);
    if (transposes_) {
      p = {
          p.b.transposed(), p.a.transposed(), p.bias.transposed(), p.c.transposed(), p.n, p.m, p.k};
    }
    const int64_t across = number % blocks_;
    const int64_t j = part_start(p.n, kernels_.tiles->width, across, blocks_);
    p = p.part(0, p.m, j, part_start(p.n, kernels_.tiles->width, across + 1, blocks_) - j);
    p = {p.a.from(0, k), p.b.from(k, 0), p.bias, p.c, p.m, p.n, std::min(depth_, p.k - k)};
    return {number, product, number / blocks_ % bands_, j, across + 1 < blocks_, p};
  }

  void take_tasks(Tasks& tasks, int64_t k) const {
    const bool is_last = k + depth_ >= batch_.first.k;
    Workspace workspace;
    T* const packed_b = workspace.take<T>(depth_ * block_columns_);
    T* const packed_a = workspace.take<T>(kSlabRows / kTileRows * packed_tile_size());
    T* const slab_sums = workspace.take<T>(kSlabRows * sums_stride_);
    Block block;
    const Product<T>& p = block.p;
    Prefetcher next_block;
    for (int64_t task = tasks.next(); task >= 0; task = tasks.next()) {
      const bool is_new_block = task / slabs_ != block.number;
      if (is_new_block) block = block_at(task / slabs_, k);
      const Panels<T> panels(*kernels_.tiles, packed_b, p.k, p.n);
      if (is_new_block) {
        panels.pack(*kernels_.transposer, p.b);
        if (p.m <= kFewRows && block.has_next) next_block = {p.b.from(0, p.n), p.k, p.n};
      }
      const int64_t slab = block.band * slabs_ + task % slabs_;
      const int64_t unit = transposes_ ? kSlabRows : kTileRows;
      const int64_t i = part_start(p.m, unit, slab, bands_ * slabs_);
      const Product<T> rows =
          p.part(i, part_start(p.m, unit, slab + 1, bands_ * slabs_) - i, 0, p.n);
      if (!transposes_) {
        multiply_slab(rows, panels, k == 0 ? rows.bias : rows.c.read(), rows.c, packed_a,
                      next_block);
        if (is_last && frame_.epilogue != nullptr)
          frame_.epilogue->run(block.product * p.m + i, rows.m, block.first_column, rows.n);
        continue;
      }
      Matrix<T> sums{all_sums_ ? all_sums_ : slab_sums, sums_stride_, 1};
      if (all_sums_) sums = sums.from(block.product * p.m + i, block.first_column);
      multiply_slab(rows, panels, k == 0 ? Matrix<const T>() : sums.read(), sums, packed_a,
                    next_block);
      if (!is_last) continue;
      kernels_.transposer->transpose(sums.read(), rows.m, rows.n, rows.c.transposed());
      add_rows(rows.bias.transposed(), rows.n, rows.m, rows.c.transposed());
      if (frame_.epilogue != nullptr)
        frame_.epilogue->run(block.product * batch_.first.m + block.first_column, rows.n, i,
                             rows.m);
    }
  }

  int64_t packed_tile_size() const { return conflict_free_stride<T>(depth_ * kTileRows); }

  // sums = slab.a @ panels + addend
  void multiply_slab(const Product<T>& slab, const Panels<T>& panels, Matrix<const T> addend,
                     Matrix<T> sums, T* packed_a, Prefetcher& prefetcher) const {
    const bool packs_a = slab.a.row == 1 && slab.a.column > kSlabRows && slab.m > kTileRows;
    const int64_t tile_size = packed_tile_size();
    if (packs_a) pack_slab(slab.a, slab.m, slab.k, packed_a, tile_size);
    for (int64_t i = 0; i < slab.m; i += kTileRows) {
      const Matrix<const T> a =
          packs_a ? Matrix<const T>{packed_a + i / kTileRows * tile_size, 1, kTileRows}
                  : slab.a.from(i, 0);
      panels.multiply(a, addend.from(i, 0), sums.from(i, 0), std::min(kTileRows, slab.m - i),
                      slab.n, slab.k, &prefetcher);
    }
  }

  const Batch<T>& batch_;
  const Routine::Frame& frame_;
  const BlockKernels<>& kernels_;
  int64_t team_;
  bool transposes_;
  int64_t depth_;  // of a block
  int64_t block_columns_;
  int64_t bands_;   // in a product
  int64_t blocks_;  // in a band
  int64_t slabs_;   // in a band
  // Only for a transposed product. Its sums need room for all rows if they outlast a block of
  // depth.
  int64_t sums_stride_ = 0;
  Workspace workspace_;
  T* all_sums_ = nullptr;
};

// For a row-major `b`, which is taken a band of rows at a time, so that memory is read in order.
// Tiles read a band as it lies if at most two of them do, or if all of `b` stays in the cache.
// Otherwise the band is packed first. So are the last columns, if they do not fill a vector.
template <class T>
void multiply_in_bands(const Product<T>& p, const BlockKernels<>& kernels) {
  const TileKernels& tiles = *kernels.tiles;
  const bool stays_in_l2 = std::cmp_less(p.k * p.n * sizeof(T), 2 * cache_block_bytes()) &&
                           p.b.row * sizeof(T) % kAliasingBytes != 0;
  const int64_t unpacked = p.m <= 2 * kTileRows || stays_in_l2 ? p.n & -tiles.lanes : 0;
  const int64_t band = unpacked > 0 && !stays_in_l2 ? kPrefetchRows : kCachedBandRows;
  Workspace workspace;
  T* const memory = workspace.take<T>(band * round_up(p.n - unpacked, tiles.lanes));
  const int64_t width = unpacked > 0 ? even_part_size(unpacked, tiles.width, tiles.lanes) : 0;
  for (int64_t k = 0; k < p.k; k += band) {
    const int64_t depth = std::min(band, p.k - k);
    const Matrix<const T> addend = k == 0 ? p.bias : p.c.read();
    for (int64_t j = 0; j < unpacked; j += width) {
      const int64_t columns = std::min(width, unpacked - j);
      for (int64_t d = 0; d < depth && !stays_in_l2; ++d) {
        for (int64_t x = 0; x < columns; x += kCacheLineBytes / sizeof(T))
          __builtin_prefetch(p.b.at(k + band + d, j + x), 0, 2);
      }
      for (int64_t i = 0; i < p.m; i += kTileRows) {
        run_tile(tiles, p.a.from(i, k), p.b.from(k, j), addend.from(i, j), p.c.from(i, j),
                 std::min(kTileRows, p.m - i), columns, depth);
      }
    }
    if (unpacked == p.n) continue;
    const Panels<T> rest(tiles, memory, depth, p.n - unpacked);
    Prefetcher next_band(p.b.from(k + depth, unpacked), band, p.n - unpacked);
    rest.pack(*kernels.transposer, p.b.from(k, unpacked));
    rest.multiply(p.a.from(0, k), addend.from(0, unpacked), p.c.from(0, unpacked), p.m,
                  p.n - unpacked, depth, &next_band);
  }
}

template <class T>
void multiply_unpacked(const Batch<T>& batch, const Routine::Frame& frame,
                       const BlockKernels<>& kernels, const Threads& threads, int64_t team) {
  const Product<T>& p = batch.first;
  const int64_t width = kernels.tiles->width;
  const int64_t parts =
      std::min(round_up(ceil_div(p.n, kMaxUnpackedColumns), splits_per_job(batch.count, team)),
               ceil_div(p.n, width));
  const int64_t unit = p.n < kPanelsToBalance * width ? kernels.tiles->lanes : width;
  run_tasks(threads, team, batch.count * parts, [&](int64_t task) {
    const int64_t j = part_start(p.n, unit, task % parts, parts);
    const int64_t columns = part_start(p.n, unit, task % parts + 1, parts) - j;
    multiply_in_bands(batch.in(frame, task / parts).part(0, p.m, j, columns), kernels);
  });
}

// Picks among the methods that use tiles.
template <class T>
void multiply(const Batch<T>& batch, bool shares_b, const Routine::Frame& frame,
              const BlockKernels<>& kernels, const Threads& threads) {
  const Product<T>& p = batch.first;
  const TileKernels& tiles = *kernels.tiles;
  const int64_t multiply_adds = batch.count * std::max(p.m, kTileRows) * p.n * p.k / tiles.lanes;
  const int64_t team = team_for(threads, multiply_adds / kMultiplyAddsPerWork);
  const bool packing_is_shared = shares_b && batch.count == 1 && is_worth_prepacking(p, tiles);
  if (p.b.column == 1 && p.m <= kSlabRows && !packing_is_shared)
    return multiply_unpacked(batch, frame, kernels, threads, team);

  // The transposed product packs `a` and transposes the result. Each must be at most half of `b`.
  const bool b_is_column_major = p.b.row == 1 && p.b.column != 1;
  const bool transposes = b_is_column_major && p.m <= kFewRows && 2 * p.m <= std::min(p.n, p.k);
  const SumOrder order{block_depth<T>(p.k, transposes ? p.m : p.n, tiles), transposes};
  // If that product is deep and fills its vectors, it is as quick as one with a packed copy.
  const bool needs_no_copy =
      !shares_b && transposes && p.k > kMaxDepth / 2 && p.m % tiles.lanes == 0;
  runtime::PackedWeights* const cache = frame.weights->second_copies();
  if (!needs_no_copy && batch.count == 1 && cache != nullptr &&
      multiply_prepacked(batch.in(frame, 0), order, *cache, shares_b, kernels, threads, team,
                         frame.epilogue)) {
    return;
  }
  BlockedProduct<T>(batch, frame, kernels, team, transposes, order.block_depth).run(threads);
}

// Tasks divide `b` as it lies in memory. If it is column-major, each gets some columns of the
// result. If it is row-major, each gets some of the depth, and their sums are added afterwards.
template <class T>
void multiply_by_gemv(const Batch<T>& batch, const Routine::Frame& frame, const GemvKernels& gemv,
                      const Threads& threads) {
  const Product<T>& whole = batch.first;
  const bool is_column_major = whole.b.row == 1 && (whole.b.column != 1 || whole.n == 1);
  const int64_t lines = is_column_major ? whole.n : whole.k;
  const int64_t team =
      team_for(threads, batch.count * (whole.m + kGemvReadCost) * whole.n * whole.k / gemv.lanes);
  const int64_t parts = std::min(splits_per_job(batch.count, team), lines);
  // The first part of a product sums into the result, and each other into a buffer of its own.
  const int64_t size = conflict_free_stride<T>(whole.m * whole.n);
  Workspace workspace;
  T* const buffers = workspace.take<T>(is_column_major ? 0 : batch.count * (parts - 1) * size);
  const auto buffer_of = [&](int64_t product, int64_t part) {
    return buffers + (product * (parts - 1) + part - 1) * size;
  };
  run_tasks(threads, team, batch.count * parts, [&](int64_t task) {
    const Product<T> p = batch.in(frame, task / parts);
    const int64_t part = task % parts;
    const int64_t start = lines * part / parts;
    const int64_t count = lines * (part + 1) / parts - start;
    if (is_column_major) {
      const GemvKernels::Call call{p.b.at(0, start), p.b.column,       count, p.k, p.a.data,
                                   p.a.row,          p.c.at(0, start), p.n,   p.m};
      gemv.dot_rows(&call);
      return p.part(0, p.m, start, count).add(p.bias.from(0, start));
    }
    T* const sums = part == 0 ? p.c.data : buffer_of(task / parts, part);
    std::fill_n(sums, p.m * p.n, T(0));
    const GemvKernels::Call call{p.b.at(start, 0), p.b.row, count, p.n, p.a.at(0, start),
                                 p.a.row,          sums,    p.n,   p.m};
    gemv.sum_rows(&call);
    if (part == 0) p.add(p.bias);
  });
  if (is_column_major) return;
  for (int64_t i = 0; i < batch.count; ++i) {
    for (int64_t part = 1; part < parts; ++part)
      batch.in(frame, i).add({buffer_of(i, part), whole.n, 1});
  }
}

template <class T>
Routine prepare_gemv(const std::vector<ArrayType>& operands, KernelCache& kernels,
                     const Threads& threads) {
  const Batch<T> batch(operands);
  const int64_t partial_sums = splits_per_job(batch.count, threads.count()) * batch.count *
                               conflict_free_stride<T>(batch.first.m * batch.first.n);
  return {[batch, gemv = kernels.routines<GemvKernels>(operands[1].dtype), threads = &threads](
              const Routine::Frame& frame) { multiply_by_gemv(batch, frame, *gemv, *threads); },
          partial_sums * int64_t{sizeof(T)}};
}

bool uses_gemv(const ArrayType& a, const ArrayType& b, const Target& target) {
  const size_t row = a.shape.size() - 2;
  const int64_t lanes = target.vector_bytes / size_of(a.dtype);
  const bool b_is_row_major = b.strides.back() == 1;
  const bool b_is_column_major = b.strides[row] == 1;
  const int64_t most_rows = b_is_row_major ? kMaxRowMajorGemvRows : GemvKernels::max_vectors(lanes);
  const bool b_is_a_vector = b.shape.back() == 1 && b_is_column_major;
  return a.strides.back() == 1 && (b_is_row_major || b_is_column_major) &&
         (a.shape[row] <= most_rows || b_is_a_vector);
}

template <class T>
Routine prepare(const std::vector<ArrayType>& operands, bool shares_b, KernelCache& cache,
                const Threads& threads) {
  if (uses_gemv(operands[0], operands[1], cache.target()))
    return prepare_gemv<T>(operands, cache, threads);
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
  const bool bias_is_row_major =
      operands.size() == 2 || operands[2].strides.back() == 1 || operands[2].shape.back() == 1;
  return bias_is_row_major && is_float(operands[0].dtype) && !is_half(operands[0].dtype);
}

Routine prepare_matmul(const std::vector<ArrayType>& operands, bool shares_b, KernelCache& kernels,
                       const Threads& threads) {
  if (operands[0].dtype == ir::DType::F32)
    return prepare<float>(operands, shares_b, kernels, threads);
  return prepare<double>(operands, shares_b, kernels, threads);
}

}  // namespace tarry::cpu
