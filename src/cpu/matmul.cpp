// Matrix products, blocked after Goto and van de Geijn (TOMS 2008).
//
// A tile broadcasts elements of `a`, which can have any strides, against vectors of `b`, which must
// be rows. So each task packs a block of `b` into panels that stay in its L2 cache, and streams
// `a` past them. Tasks own disjoint parts of the result, and share nothing. Three cases avoid
// packing a large `b` that few rows would use:
//   `a` is a few vectors:                      `b` is streamed past them;
//   `b` is transposed, and `a` has few rows:   the transposed product, which packs `a` instead;
//   `b` has rows, and `a` fills few tiles:     tiles read `b` where it lies, some rows at a time.
#include "cpu/matmul.h"

#include <algorithm>
#include <array>

#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/streams.h"

namespace tarry::cpu {
namespace {

constexpr int64_t kFewRows = 256;
constexpr int64_t kFewTiles = 4;
// Rows of a transposed `a` that are copied together, which makes whole cache lines.
constexpr int64_t kSlabRows = 8 * kTileRows;
constexpr int64_t kMostDepth = 1024;

// `b` is of `Stored`.
template <class T, class Stored = T>
struct Product {
  Matrix<const T> a;
  Matrix<const Stored> b;
  Matrix<const T> bias;  // has no data if there is none
  Matrix<T> c;
  int64_t m, n, k;

  Product part(int64_t i, int64_t rows, int64_t j, int64_t columns) const {
    return {a.from(i, 0), b.from(0, j), bias.from(i, j), c.from(i, j), rows, columns, k};
  }

  void add(Matrix<const T> addend) const { add_rows(addend, m, n, c); }
};

template <class T, class Stored = T>
struct Batch {
  Product<T, Stored> first;
  int64_t count = 1;
  std::array<int64_t, 3> strides{};

  explicit Batch(const std::vector<ArrayType>& operands) {
    const size_t row = operands[0].shape.size() - 2;
    const auto matrix = [&]<class U>(Matrix<U>& to, size_t i) {
      if (i >= operands.size()) return;
      const ArrayType& x = operands[i];
      to = {nullptr, x.strides[row], x.shape.back() == 1 ? 1 : x.strides.back()};
      strides[i] = x.strides[0];
    };
    const int64_t n = operands[1].shape.back();
    first = {
        .c = {nullptr, n, 1}, .m = operands[0].shape[row], .n = n, .k = operands[0].shape.back()};
    matrix(first.a, 0);
    matrix(first.b, 1);
    matrix(first.bias, 2);
    if (row > 0) count = operands[0].shape[0];
  }

  Product<T, Stored> in(const Routine::Frame& frame, int64_t i) const {
    Product<T, Stored> p = first;
    p.a.data = reinterpret_cast<const T*>(frame.operands[0]) + i * strides[0];
    p.b.data = reinterpret_cast<const Stored*>(frame.operands[1]) + i * strides[1];
    if (frame.operands.size() == 3)
      p.bias.data = reinterpret_cast<const T*>(frame.operands[2]) + i * strides[2];
    p.c.data = reinterpret_cast<T*>(frame.results[0]) + i * p.m * p.n;
    return p;
  }
};

// One thread's work on one part of the result.
template <class T>
class Worker {
 public:
  explicit Worker(const BlockKernels<>& kernels)
      : tiles_(*kernels.tiles), transposer_(*kernels.transposer) {}

  void unpacked(const Product<T>& p) const {
    const int64_t whole = p.n & -tiles_.lanes;
    for (int64_t k = 0; k < p.k; k += kStreams) {
      for (int64_t j = 0; j < whole; j += tiles_.width) {
        const int64_t columns = std::min(tiles_.width, whole - j);
        const int64_t depth = std::min(kStreams, p.k - k);
        for (int64_t d = 0; d < depth; ++d) {
          for (int64_t x = 0; x < columns; x += 64 / sizeof(T))
            __builtin_prefetch(p.b.at(k + kStreams + d, j + x), 0, 2);
        }
        for (int64_t i = 0; i < p.m; i += kTileRows) {
          run_tile(tiles_, p.a.from(i, k), p.b.from(k, j),
                   (k == 0 ? p.bias : p.c.read()).from(i, j), p.c.from(i, j),
                   std::min(kTileRows, p.m - i), columns, depth);
        }
      }
    }
    if (whole < p.n) packed(p.part(0, p.m, whole, p.n - whole));
  }

  void swapped(const Product<T>& p) const {
    Workspace workspace;
    const int64_t stride = spread<T>(p.m);
    const Matrix<T> sums{workspace.take<T>(p.n * stride), stride, 1};
    packed({p.b.transposed(), p.a.transposed(), {}, sums, p.n, p.m, p.k});
    transposer_.transpose(sums.read(), p.n, p.m, p.c);
    p.add(p.bias);
  }

  void packed(const Product<T>& p) const {
    const int64_t elements = block_bytes() / sizeof(T);
    const int64_t depth =
        even_part(p.k, std::clamp(elements / p.n, kMostDepth / 2, kMostDepth), tiles_.lanes);
    const int64_t columns = even_part(p.n, elements / depth, tiles_.width);
    const bool copies_a = p.a.row == 1 && p.a.column > kSlabRows && p.m > kTileRows;
    Workspace workspace;
    T* const memory = workspace.take<T>(depth * columns);
    const Matrix<T> slab{workspace.take<T>(copies_a ? depth * kSlabRows : 0), 1, kSlabRows};

    for (int64_t j = 0; j < p.n; j += columns) {
      for (int64_t k0 = 0; k0 < p.k; k0 += depth) {
        const int64_t k = std::min(depth, p.k - k0);
        const Panels<T> panels(tiles_, memory, k, std::min(columns, p.n - j));
        panels.fill(transposer_, p.b.from(k0, j));
        for (int64_t i = 0; i < p.m; i += kSlabRows) {
          const int64_t rows = std::min(kSlabRows, p.m - i);
          if (copies_a) copy_rows(p.a.from(i, k0).transposed(), k, rows, slab.transposed());
          panels.multiply(copies_a ? slab.read() : p.a.from(i, k0),
                          (k0 == 0 ? p.bias : p.c.read()).from(i, j), p.c.from(i, j), rows);
        }
      }
    }
  }

 private:
  const Tiles& tiles_;
  const Transposer& transposer_;
};

template <class T>
void multiply(const Batch<T>& batch, const Routine::Frame& frame, const BlockKernels<>& kernels,
              const Threads& threads) {
  const Product<T>& whole = batch.first;
  auto method = &Worker<T>::packed;
  int64_t column_unit = kernels.tiles->width;
  if (whole.b.row == 1 && whole.b.column != 1 && whole.m <= kFewRows &&
      2 * whole.m <= std::min(whole.n, whole.k)) {
    method = &Worker<T>::swapped;
    column_unit = kTileRows * 2;
  } else if (whole.b.column == 1 && whole.m <= kFewTiles * kTileRows) {
    method = &Worker<T>::unpacked;
  }

  // Columns are shared out first, since tasks that share columns each pack them.
  const int64_t work =
      batch.count * std::max(whole.m, kTileRows) * whole.n / kernels.tiles->lanes * whole.k;
  const int64_t team = team_for(threads, work / 4);
  const int64_t wanted = shares(batch.count, team);
  const int64_t units = ceil_div(whole.n, column_unit);
  const bool by_columns = units % wanted == 0 || units >= 4 * wanted || whole.m < 4 * kSlabRows;
  const int64_t across = by_columns ? std::min(wanted, units) : 1;
  const int64_t down = std::min(wanted / across, ceil_div(whole.m, kTileRows));
  run_tasks(threads, team, batch.count * across * down, [&](int64_t task) {
    const int64_t x = task % across;
    const int64_t y = task / across % down;
    const int64_t i = edge_of(whole.m, kTileRows, y, down);
    const int64_t j = edge_of(whole.n, column_unit, x, across);
    (Worker<T>(kernels).*method)(batch.in(frame, task / (across * down))
                                     .part(i, edge_of(whole.m, kTileRows, y + 1, down) - i, j,
                                           edge_of(whole.n, column_unit, x + 1, across) - j));
  });
}

// Each task reads rows of `b` as it lies in memory. Where those are its depth, all but the first
// task of a product keep their sums apart.
template <class T, class Stored>
void stream(const Batch<T, Stored>& batch, const Routine::Frame& frame, const Streams& streams,
            const Threads& threads) {
  const Product<T, Stored>& whole = batch.first;
  const bool by_dots = whole.b.row == 1 && (whole.b.column != 1 || whole.n == 1);
  const int64_t rows = by_dots ? whole.n : whole.k;
  const int64_t team =
      team_for(threads, batch.count * (whole.m + 3) * whole.n * whole.k / streams.lanes);
  const int64_t parts = std::min(shares(batch.count, team), rows);
  const int64_t size = spread<T>(whole.m * whole.n);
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
      const Streams::Call call{p.b.at(0, start), p.b.column,       count, p.k, p.a.data,
                               p.a.row,          p.c.at(0, start), p.n,   p.m};
      streams.dots(&call);
      return p.part(0, p.m, start, count).add(p.bias.from(0, start));
    }
    T* const sums = part == 0 ? p.c.data : sums_of(task / parts, part);
    std::fill_n(sums, p.m * p.n, T(0));
    const Streams::Call call{p.b.at(start, 0), p.b.row, count, p.n, p.a.at(0, start),
                             p.a.row,          sums,    p.n,   p.m};
    streams.combine(&call);
    if (part == 0) p.add(p.bias);
  });
  for (int64_t i = 0; i < batch.count && !by_dots; ++i) {
    for (int64_t part = 1; part < parts; ++part)
      batch.in(frame, i).add({sums_of(i, part), whole.n, 1});
  }
}

template <class T, class Stored>
Routine prepare_streamed(const std::vector<ArrayType>& operands, KernelCache& kernels,
                         const Threads& threads) {
  return {[batch = Batch<T, Stored>(operands),
           streams = kernels.routines<Streams>(operands[1].dtype), threads = &threads](
              const Routine::Frame& frame) { stream(batch, frame, *streams, *threads); }};
}

template <class T>
Routine prepare(const std::vector<ArrayType>& operands, KernelCache& cache,
                const Threads& threads) {
  if (streams_matmul(operands[0], operands[1], cache.target()))
    return prepare_streamed<T, T>(operands, cache, threads);
  const ir::DType dtype = operands[0].dtype;
  return {
      [batch = Batch<T>(operands),
       kernels = BlockKernels<>{cache.routines<Tiles>(dtype), cache.routines<Transposer>(dtype)},
       threads = &threads](const Routine::Frame& frame) {
        multiply(batch, frame, kernels, *threads);
      }};
}

}  // namespace

bool has_own_matmul(const std::vector<ArrayType>& operands) {
  const bool bias_has_rows =
      operands.size() == 2 || operands[2].strides.back() == 1 || operands[2].shape.back() == 1;
  return bias_has_rows && !is_half(operands[0].dtype);
}

bool streams_matmul(const ArrayType& a, const ArrayType& b, const Target& target) {
  const size_t row = a.shape.size() - 2;
  const int64_t lanes = target.vector_bytes / size_of(math_type(a.dtype));
  const bool b_has_rows = b.strides.back() == 1;
  const bool b_has_columns = b.strides[row] == 1;
  // Tiles can read rows of floats in place, and then keep the sums in registers.
  const int64_t most = b_has_rows && !is_half(b.dtype) ? 2 : Streams::most_vectors(lanes);
  return a.strides.back() == 1 && (b_has_rows || b_has_columns) &&
         (a.shape[row] <= most || (b.shape.back() == 1 && b_has_columns));
}

Routine prepare_matmul(const std::vector<ArrayType>& operands, KernelCache& kernels,
                       const Threads& threads) {
  if (is_half(operands[1].dtype))
    return prepare_streamed<float, uint16_t>(operands, kernels, threads);
  return (operands[0].dtype == ir::DType::F32 ? prepare<float> : prepare<double>)(operands, kernels,
                                                                                  threads);
}

}  // namespace tarry::cpu
