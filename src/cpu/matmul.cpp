// Matrix products, blocked after Goto and van de Geijn (TOMS 2008).
//
// A tile broadcasts elements of `a`, which can have any strides, against vectors of `b`, which must
// be rows. So each task packs a block of `b` into panels that stay in its L2 cache, and streams
// `a` past them. Tasks own disjoint parts of the result, and share nothing. Three cases avoid
// packing a large `b` that few rows would use:
//   `b` is transposed, and `a` has a row or two:  dot products;
//   `b` is transposed, and `a` has few rows:      the transposed product, which packs `a` instead;
//   `b` has rows, and `a` fits one tile:          `b` is read where it lies, a few rows at a time.
#include "cpu/matmul.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/blocks.h"
#include "cpu/parallel.h"

namespace tarry::cpu {
namespace {

constexpr int64_t kMostDotRows = 2;
constexpr int64_t kFewRows = 256;
// Rows of a `b` that is read in place, each a stream for the hardware prefetcher.
constexpr int64_t kStreams = 16;
// Rows of a transposed `a` that are copied together, which makes whole cache lines.
constexpr int64_t kSlabRows = 8 * kTileRows;
constexpr int64_t kMostDepth = 1024;

template <class T>
struct Product {
  Matrix<const T> a, b, bias;  // the bias has no data if there is none
  Matrix<T> c;
  int64_t m, n, k;

  Product part(int64_t i, int64_t rows, int64_t j, int64_t columns) const {
    return {a.from(i, 0),
            b.from(0, j),
            bias.data ? bias.from(i, j) : bias,
            c.from(i, j),
            rows,
            columns,
            k};
  }
};

// One thread's work on one part of the result.
template <class T>
class Worker {
 public:
  explicit Worker(const MatmulKernels& kernels)
      : kernels_(kernels), lanes_(kernels.lanes), width_(lanes_ * std::ssize(kernels.tiles)) {}

  void dots(const Product<T>& p) const {
    for (int64_t j = 0; j < p.n; j += MatmulKernels::kDotRows) {
      const int64_t count = std::min<int64_t>(MatmulKernels::kDotRows, p.n - j);
      for (int64_t i = 0; i < p.m; ++i) {
        const Dots call{p.a.at(i, 0), p.b.at(0, j), p.b.column, p.c.at(i, j), count, p.k};
        kernels_.dots(&call);
        for (int64_t d = 0; d < count && p.bias.data; ++d)
          *p.c.at(i, j + d) += *p.bias.at(i, j + d);
      }
    }
  }

  void streamed(const Product<T>& p) const {
    const int64_t whole = p.n / lanes_ * lanes_;
    for (int64_t k = 0; k < p.k; k += kStreams) {
      for (int64_t j = 0; j < whole; j += width_) {
        tile(p.part(0, p.m, j, std::min(width_, whole - j)), p.a.from(0, k), p.b.from(k, j),
             std::min(kStreams, p.k - k), k == 0);
      }
    }
    if (whole < p.n) packed(p.part(0, p.m, whole, p.n - whole));
  }

  void swapped(const Product<T>& p) const {
    const int64_t stride = ceil_div(p.m, lanes_) * lanes_;
    const runtime::BufferRef buffer = runtime::allocate(p.n * stride * sizeof(T));
    T* const sums = reinterpret_cast<T*>(buffer->data());
    packed({p.b.transposed(), p.a.transposed(), {}, {sums, stride, 1}, p.n, p.m, p.k});
    transpose<T>(kernels_, {sums, stride, 1}, p.n, p.m, p.bias, p.c);
  }

  void packed(const Product<T>& p) const {
    const int64_t elements = block_bytes() / sizeof(T);
    const int64_t depth =
        even_part(p.k, std::clamp(elements / p.n, kMostDepth / 2, kMostDepth), lanes_);
    const int64_t columns = even_part(p.n, elements / depth, width_);
    const bool copies_a = p.a.row == 1 && p.a.column > kSlabRows && p.m > kTileRows;
    const runtime::BufferRef buffer =
        runtime::allocate(depth * (columns + (copies_a ? kSlabRows : 0)) * sizeof(T));
    T* const panels = reinterpret_cast<T*>(buffer->data());
    T* const slab = panels + depth * columns;

    for (int64_t j0 = 0; j0 < p.n; j0 += columns) {
      const int64_t n = std::min(columns, p.n - j0);
      for (int64_t k0 = 0; k0 < p.k; k0 += depth) {
        const int64_t k = std::min(depth, p.k - k0);
        pack(p.b.from(k0, j0), k, n, panels);
        for (int64_t i = 0; i < p.m; i += kTileRows) {
          Matrix<const T> a = p.a.from(i, k0);
          if (copies_a) {
            if (i % kSlabRows == 0)
              copy_rows(a.transposed(), k, std::min(kSlabRows, p.m - i), {slab, kSlabRows, 1});
            a = {slab + i % kSlabRows, 1, kSlabRows};
          }
          for (int64_t j = 0; j < n; j += width_) {
            const Product<T> part =
                p.part(i, std::min(kTileRows, p.m - i), j0 + j, std::min(width_, n - j));
            tile(part, a, {panels + j * k, padded(part.n), 1}, k, k0 == 0);
          }
        }
      }
    }
  }

 private:
  int64_t padded(int64_t count) const { return (count + lanes_ - 1) & -lanes_; }

  void tile(const Product<T>& part, Matrix<const T> a, Matrix<const T> b, int64_t depth,
            bool first) const {
    Tile call{a.data,     a.row,       a.column,   b.data, b.row,  part.c.data,
              part.c.row, part.c.data, part.c.row, part.m, part.n, depth};
    if (first) {
      call.addend = part.bias.data ? static_cast<const void*>(part.bias.data) : kZeros.data();
      call.addend_row = part.bias.row;
    }
    (part.m == 1 && part.n == width_ ? kernels_.one_row
                                     : kernels_.tiles[(part.n - 1) / lanes_])(&call);
  }

  static void copy_rows(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) {
    for (int64_t i = 0; i < rows; ++i) {
      __builtin_prefetch(from.at(i + kStreams, 0));
      std::memcpy(to.at(i, 0), from.at(i, 0), columns * sizeof(T));
    }
  }

  // Panels of `width_` columns, the last padded with zeros to whole vectors.
  void pack(Matrix<const T> b, int64_t k, int64_t n, T* panels) const {
    // Rows are taken a few at a time across all the panels, so that memory is read in order.
    const int64_t band = b.column == 1 ? kStreams : k;
    for (int64_t i = 0; i < k; i += band) {
      for (int64_t j = 0; j < n; j += width_) {
        const int64_t rows = std::min(band, k - i);
        const int64_t columns = std::min(width_, n - j);
        const Matrix<T> panel{panels + j * k + i * padded(columns), padded(columns), 1};
        if (columns < panel.row) std::fill_n(panel.data, rows * panel.row, T(0));
        b.column == 1 ? copy_rows(b.from(i, j), rows, columns, panel)
                      : transpose<T>(kernels_, b.from(i, j).transposed(), columns, rows, {}, panel);
      }
    }
  }

  const MatmulKernels& kernels_;
  int64_t lanes_;
  int64_t width_;  // of the widest tile
};

template <class T>
void multiply(const Product<T>& whole, int64_t batches, const std::array<int64_t, 3>& batch_strides,
              const MatmulKernels& kernels, const Threads& threads) {
  const int64_t width = kernels.lanes * std::ssize(kernels.tiles);
  const bool b_transposed = whole.b.row == 1 && whole.b.column != 1;
  auto method = &Worker<T>::packed;
  int64_t column_unit = width;
  if (whole.b.row == 1 && whole.a.column == 1 && (whole.m <= kMostDotRows || whole.n == 1) &&
      (b_transposed || whole.n == 1)) {
    method = &Worker<T>::dots;
    column_unit = MatmulKernels::kDotRows;
  } else if (b_transposed && whole.m <= kFewRows && 2 * whole.m <= std::min(whole.n, whole.k)) {
    method = &Worker<T>::swapped;
    column_unit = kSlabRows;
  } else if (whole.b.column == 1 && whole.m <= kTileRows) {
    method = &Worker<T>::streamed;
  }

  // Columns are shared out first, since tasks that share columns each pack them.
  const int64_t work = batches * std::max(whole.m, kTileRows) * whole.n / kernels.lanes * whole.k;
  const int64_t team = std::min<int64_t>(task_count(threads, work / 4), threads.count());
  const int64_t wanted = batches % team == 0 || batches >= 4 * team ? 1 : team;
  const int64_t units = ceil_div(whole.n, column_unit);
  const bool by_columns = units % wanted == 0 || units >= 4 * wanted || whole.m < 4 * kSlabRows;
  const int64_t across = by_columns ? std::min(wanted, units) : 1;
  const int64_t down = std::min(wanted / across, ceil_div(whole.m, kTileRows));
  const auto run = [&](int64_t task) {
    const int64_t batch = task / (across * down);
    const int64_t x = task % across;
    const int64_t y = task / across % down;
    const int64_t i = edge_of(whole.m, kTileRows, y, down);
    const int64_t j = edge_of(whole.n, column_unit, x, across);
    Product<T> part = whole.part(i, edge_of(whole.m, kTileRows, y + 1, down) - i, j,
                                 edge_of(whole.n, column_unit, x + 1, across) - j);
    part.a.data += batch * batch_strides[0];
    part.b.data += batch * batch_strides[1];
    if (part.bias.data) part.bias.data += batch * batch_strides[2];
    part.c.data += batch * whole.m * whole.n;
    (Worker<T>(kernels).*method)(part);
  };
  const int64_t tasks = batches * across * down;
  if (team > 1) return run_tasks(threads, tasks, std::cref(run));
  for (int64_t task = 0; task < tasks; ++task) run(task);
}

template <class T>
Routine prepare(const std::vector<ArrayType>& operands,
                std::shared_ptr<const MatmulKernels> kernels, const Threads& threads) {
  const size_t row = operands[0].shape.size() - 2;
  const int64_t n = operands[1].shape.back();
  Product<T> shape{
      .c = {nullptr, n, 1}, .m = operands[0].shape[row], .n = n, .k = operands[0].shape.back()};
  std::array<int64_t, 3> batch_strides{};
  const std::array matrices{&shape.a, &shape.b, &shape.bias};
  for (size_t i = 0; i < operands.size(); ++i) {
    *matrices[i] = {nullptr, operands[i].strides[row],
                    operands[i].shape.back() == 1 ? 1 : operands[i].strides.back()};
    batch_strides[i] = operands[i].strides[0];
  }
  const int64_t batches = row == 0 ? 1 : operands[0].shape[0];
  return {[=, kernels = std::move(kernels), threads = &threads](const Routine::Frame& frame) {
    Product<T> product = shape;
    product.a.data = reinterpret_cast<const T*>(frame.operands[0]);
    product.b.data = reinterpret_cast<const T*>(frame.operands[1]);
    if (frame.operands.size() == 3)
      product.bias.data = reinterpret_cast<const T*>(frame.operands[2]);
    product.c.data = reinterpret_cast<T*>(frame.results[0]);
    multiply(product, batches, batch_strides, *kernels, *threads);
  }};
}

}  // namespace

bool has_own_matmul(const std::vector<ArrayType>& operands) {
  const bool bias_has_rows =
      operands.size() == 2 || operands[2].strides.back() == 1 || operands[2].shape.back() == 1;
  return bias_has_rows &&
         (operands[0].dtype == ir::DType::F32 || operands[0].dtype == ir::DType::F64);
}

Routine prepare_matmul(const std::vector<ArrayType>& operands,
                       std::shared_ptr<const MatmulKernels> kernels, const Threads& threads) {
  return operands[0].dtype == ir::DType::F32
             ? prepare<float>(operands, std::move(kernels), threads)
             : prepare<double>(operands, std::move(kernels), threads);
}

}  // namespace tarry::cpu
