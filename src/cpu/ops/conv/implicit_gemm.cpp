#include "cpu/ops/conv/implicit_gemm.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/ops/matmul/packed_copy.h"
#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

// Rows whose sums are finished together: whole tiles, and whole vectors to transpose.
constexpr int64_t kSlabRows = 8 * kTileRows;
constexpr int64_t kMaxDepth = 1152;

template <class T>
struct Operand {
  Operand(const ImplicitGemm::Side& side, const T* data, const T* bias)
      : own(side.own),
        depth(side.depth),
        result(side.result),
        group(side.group),
        data(data),
        bias(bias) {}

  bool transposes(int64_t lanes) const {
    return own.is_regular() && depth.step == 1 && depth.run(0, depth.size) >= lanes;
  }
  bool copies(int64_t lanes) const { return own.step == 1 && own.run(0, own.size) >= lanes; }
  // In vector instructions, for each element that is packed.
  double packing_cost(int64_t lanes) const {
    return copies(lanes)       ? 4.0 / static_cast<double>(lanes)
           : transposes(lanes) ? 10.0 / static_cast<double>(lanes)
                               : 2;
  }

  Offsets own, depth, result;
  int64_t group;
  const T* data;
  const T* bias;
};

// One thread's part: `a` is indexed, and `b` is packed.
template <class T>
class Worker {
 public:
  // It takes `n` columns, from `j0` on.
  Worker(const Operand<T>& a, const Operand<T>& b, int64_t group, int64_t j0, int64_t n, T* c,
         const BlockKernels<IndexedTileKernels>& kernels)
      : a_(a),
        b_(b),
        group_(group),
        j0_(j0),
        n_(n),
        c_(c),
        kernels_(kernels),
        lanes_(kernels.tiles->lanes),
        width_(kernels.tiles->width) {
    const int64_t elements = cache_block_bytes() / sizeof(T);
    depth_ =
        even_part_size(a_.depth.size, std::clamp(elements / n, kMaxDepth / 2, kMaxDepth), lanes_);
    columns_ = even_part_size(n, elements / depth_, width_);
    steps_.resize(depth_);
    places_.resize(columns_);
  }

  // Writes its blocks of `b` in the order in which `run` reads them.
  void pack_all(T* to) {
    for_blocks([&](int64_t k0, int64_t k, int64_t j, int64_t count) {
      pack(k0, k, j, count, to);
      to += k * padded(count);
    });
  }

  // `packed` is what `pack_all` wrote, or null.
  void run(int64_t i0, int64_t m, const T* packed) {
    const Matrix<T> result = result_as_rows();
    const Matrix<const T> bias = Matrix<const T>{b_.bias, 0, 1}.from(0, group_ * b_.own.size);
    // Sums that outlast a block of depth are held for all rows.
    const bool holds_all = depth_ < a_.depth.size && result.data == nullptr;
    const int64_t stride = columns_ + lanes_;
    Workspace workspace;
    T* const own = workspace.take<T>(packed ? 0 : depth_ * columns_);
    T* const sums = workspace.take<T>((holds_all ? m : kSlabRows) * stride);
    for_blocks([&](int64_t k0, int64_t k, int64_t j, int64_t count) {
      const T* const panels = packed ? packed : own;
      if (packed) {
        packed += k * padded(count);
        prefetcher_ = {Matrix<const T>{packed, 0, 1}, 1, k * padded(count)};
        prefetcher_.keep_up_with(*kernels_.tiles, m);
      } else {
        pack(k0, k, j, count, own);
      }
      a_.depth.list(k0, k, steps_.data());
      b_.result.list(j, count, places_.data());
      for (int64_t i = 0; i < m; i += kSlabRows) {
        const int64_t rows = std::min(kSlabRows, m - i);
        if (result.data != nullptr) {
          const Matrix<T> slab = result.from(i0 + i, j);
          multiply(i0 + i, rows, panels, k, count, k0 == 0 ? bias.from(0, j) : slab.read(), slab);
          continue;
        }
        const Matrix<T> slab{sums + (holds_all ? i * stride : 0), stride, 1};
        multiply(i0 + i, rows, panels, k, count, k0 == 0 ? Matrix<const T>() : slab.read(), slab);
        if (k0 + k == a_.depth.size) store(slab, i0 + i, rows, j, count);
      }
    });
  }

 private:
  int64_t padded(int64_t count) const { return (count + lanes_ - 1) & -lanes_; }

  // It has data if tiles can write the result where it lies.
  Matrix<T> result_as_rows() const {
    if (!a_.result.is_regular() || !b_.result.is_regular() || b_.result.step != 1 || a_.bias)
      return {};
    return {c_ + a_.result.first() + b_.result.first(), a_.result.step, 1};
  }

  template <class Body>
  void for_blocks(const Body& body) const {
    for (int64_t j = j0_; j < j0_ + n_; j += columns_) {
      for (int64_t k0 = 0; k0 < a_.depth.size; k0 += depth_)
        body(k0, std::min(depth_, a_.depth.size - k0), j, std::min(columns_, j0_ + n_ - j));
    }
  }

  void multiply(int64_t i0, int64_t rows, const T* panels, int64_t k, int64_t n,
                Matrix<const T> addend, Matrix<T> sums) {
    a_.own.list(i0, rows, rows_.data());
    for (int64_t i = 0; i < rows; i += kTileRows) {
      for (int64_t j = 0; j < n; j += width_) {
        const int64_t columns = std::min(width_, n - j);
        const Tile call{a_.data + group_ * a_.group,
                        0,
                        0,
                        panels + j * k,
                        padded(columns),
                        addend.from(i, j).data,
                        addend.row,
                        sums.at(i, j),
                        sums.row,
                        std::min(kTileRows, rows - i),
                        columns,
                        k,
                        prefetcher_.next(k),
                        nullptr,
                        rows_.data() + i,
                        steps_.data()};
        kernels_.tiles->run(call);
      }
    }
  }

  // Panels of `width_` columns, the last padded with zeros to whole vectors.
  void pack(int64_t k0, int64_t k, int64_t j0, int64_t n, T* panels) {
    const T* const data = b_.data + group_ * b_.group;
    b_.depth.list(k0, k, steps_.data());
    b_.own.list(j0, n, places_.data());
    for (int64_t j = 0; j < n; j += width_) {
      const int64_t columns = std::min(width_, n - j);
      const Matrix<T> panel{panels + j * k, padded(columns), 1};
      const int64_t* const places = places_.data() + j;
      if (columns < panel.row) std::fill_n(panel.data, k * panel.row, T(0));
      if (b_.copies(lanes_)) {
        for (int64_t s = 0, length = 0; s < columns; s += length) {
          length = b_.own.run(j0 + j + s, j0 + j + columns);
          for (int64_t i = 0; i < k; ++i)
            std::memcpy(panel.at(i, s), data + steps_[i] + places[s], length * sizeof(T));
        }
      } else if (b_.transposes(lanes_)) {
        for (int64_t i = 0, length = 0; i < k; i += length) {
          length = b_.depth.run(k0 + i, k0 + k);
          kernels_.transposer->transpose<T>({data + steps_[i] + places[0], b_.own.step, 1}, columns,
                                            length, panel.from(i, 0));
        }
      } else {
        for (int64_t i = 0; i < k; ++i) {
          const T* const from = data + steps_[i];
          T* const to = panel.at(i, 0);
#pragma GCC unroll 4
          for (int64_t s = 0; s < columns; ++s) to[s] = from[places[s]];
        }
      }
    }
  }

  void add_bias(Matrix<T> sums, int64_t i0, int64_t rows, int64_t j0, int64_t n) const {
    for (int64_t i = 0; i < rows; ++i) {
      T* __restrict const row = sums.at(i, 0);
      if (a_.bias != nullptr) {
        const T bias = a_.bias[group_ * a_.own.size + i0 + i];
#pragma omp simd
        for (int64_t j = 0; j < n; ++j) row[j] += bias;
      } else {
        const T* const bias = b_.bias + group_ * b_.own.size + j0;
#pragma omp simd
        for (int64_t j = 0; j < n; ++j) row[j] += bias[j];
      }
    }
  }

  void store(Matrix<T> sums, int64_t i0, int64_t rows, int64_t j0, int64_t n) {
    if (a_.bias != nullptr || b_.bias != nullptr) add_bias(sums, i0, rows, j0, n);
    a_.result.list(i0, rows, rows_.data());
    if (b_.result.step == 1 && b_.result.run(0, b_.result.size) > 2) {
      for (int64_t j = 0, length = 0; j < n; j += length) {
        length = b_.result.run(j0 + j, j0 + n);
        for (int64_t i = 0; i < rows; ++i)
          std::memcpy(c_ + rows_[i] + places_[j], sums.at(i, j), length * sizeof(T));
      }
    } else if (a_.result.step == 1 && b_.result.is_regular()) {
      for (int64_t i = 0, length = 0; i < rows; i += length) {
        length = a_.result.run(i0 + i, i0 + rows);
        kernels_.transposer->transpose<T>({sums.at(i, 0), sums.row, 1}, length, n,
                                          {c_ + rows_[i] + places_[0], b_.result.step, 1});
      }
    } else {
      for (int64_t j = 0; j < n; ++j) {
        for (int64_t i = 0; i < rows; ++i) c_[rows_[i] + places_[j]] = *sums.at(i, j);
      }
    }
  }

  const Operand<T>& a_;
  const Operand<T>& b_;
  int64_t group_;
  int64_t j0_;
  int64_t n_;
  T* c_;
  const BlockKernels<IndexedTileKernels>& kernels_;
  int64_t lanes_;
  int64_t width_;
  int64_t depth_;  // of a block
  int64_t columns_;
  Prefetcher prefetcher_;
  std::array<int64_t, kSlabRows> rows_{};
  std::vector<int64_t> steps_;
  std::vector<int64_t> places_;
};

// How a team shares the result, and what each member then does for each step of depth.
struct Split {
  int64_t across = 1;
  int64_t down = 1;
  double cost = std::numeric_limits<double>::infinity();
};

template <class T>
Split best_split(const Operand<T>& a, const Operand<T>& b, int64_t team,
                 const BlockKernels<IndexedTileKernels>& kernels) {
  const int64_t lanes = kernels.tiles->lanes;
  Split best;
  for (int64_t across = 1; across <= team; ++across) {
    const int64_t down = team / across;
    const auto rows =
        static_cast<double>(ceil_div(ceil_div(a.own.size, kTileRows), down) * kTileRows);
    const auto vectors = static_cast<double>(ceil_div(ceil_div(b.own.size, lanes), across));
    // Each row of a tile costs half a vector more, for finding and loading its element.
    const double tiles =
        std::ceil(vectors * static_cast<double>(lanes) / static_cast<double>(kernels.tiles->width));
    const double cost =
        rows * (vectors + tiles / 2) + vectors * static_cast<double>(lanes) * b.packing_cost(lanes);
    if (cost < best.cost) best = {across, down, cost};
  }
  return best;
}

}  // namespace

template <class T>
void contract(const ImplicitGemm& shape, const T* x, const T* y, const T* bias, T* c,
              const BlockKernels<IndexedTileKernels>& kernels, const Threads& threads,
              runtime::PackedWeights* packed_y) {
  const Operand<T> first(shape.x, x, nullptr);
  const Operand<T> second(shape.y, y, bias);
  const int64_t work = shape.groups * first.own.size *
                       ceil_div(second.own.size, kernels.tiles->lanes) * first.depth.size;
  const int64_t team = team_for(threads, work / 4);
  const int64_t sharing = splits_per_job(shape.groups, team);
  const Split straight = best_split(first, second, sharing, kernels);
  const Split swapped = best_split(second, first, sharing, kernels);
  const bool swaps = swapped.cost < straight.cost;
  const Operand<T>& a = swaps ? second : first;
  const Operand<T>& b = swaps ? first : second;
  const Split& split = swaps ? swapped : straight;
  const int64_t lanes = kernels.tiles->lanes;
  const int64_t columns = round_up(b.own.size, lanes);
  // Gives `body` the worker for a share of the columns, and where its blocks lie in a kept copy.
  const auto with_worker = [&](int64_t group, int64_t u, const auto& body) {
    const int64_t j = part_start(b.own.size, lanes, u, split.across);
    const int64_t n = part_start(b.own.size, lanes, u + 1, split.across) - j;
    if (n == 0) return;
    Worker<T> worker(a, b, group, j, n, c + group * shape.result_group, kernels);
    body(worker, (group * columns + j) * b.depth.size);
  };
  const ImplicitGemm::Side& w = shape.y;
  const PackedCopy<T> kept(
      swaps ? nullptr : packed_y, PackedFormat::Blocks, y,
      {w.own.shape,
       w.own.strides,
       w.depth.shape,
       w.depth.strides,
       {w.own.offset, w.depth.offset, w.group, shape.groups, split.across, lanes}},
      shape.groups * columns * b.depth.size, [&](T* memory) {
        run_tasks(threads, team, shape.groups * split.across, [&](int64_t task) {
          with_worker(task / split.across, task % split.across,
                      [&](Worker<T>& worker, int64_t at) { worker.pack_all(memory + at); });
        });
      });
  run_tasks(threads, team, shape.groups * split.across * split.down, [&](int64_t task) {
    const int64_t v = task / split.across % split.down;
    const int64_t i = part_start(a.own.size, kTileRows, v, split.down);
    const int64_t m = part_start(a.own.size, kTileRows, v + 1, split.down) - i;
    if (m == 0) return;
    with_worker(task / (split.across * split.down), task % split.across,
                [&](Worker<T>& worker, int64_t at) {
                  worker.run(i, m, kept.data() ? kept.data() + at : nullptr);
                });
  });
}

template void contract(const ImplicitGemm&, const float*, const float*, const float*, float*,
                       const BlockKernels<IndexedTileKernels>&, const Threads&,
                       runtime::PackedWeights*);
template void contract(const ImplicitGemm&, const double*, const double*, const double*, double*,
                       const BlockKernels<IndexedTileKernels>&, const Threads&,
                       runtime::PackedWeights*);

}  // namespace tarry::cpu
