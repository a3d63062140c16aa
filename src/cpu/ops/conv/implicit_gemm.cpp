// One operand, `a`, is read where it lies, by tiles that take tables of offsets. The other, `b`, is
// packed into panels a block at a time, as in an ordinary product. Either of x and y can be `b`,
// and the choice goes by estimated cost.
#include "cpu/ops/conv/implicit_gemm.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/ops/gemm/packed_copy.h"
#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

// Of a block: 3 x 3 taps of 128 channels, so that common layers divide into whole blocks.
constexpr int64_t kMaxDepth = 1152;

// The costs of packing, in vector instructions.
constexpr double kCopyCostPerVector = 4;
constexpr double kTransposeCostPerVector = 10;
constexpr double kGatherCostPerElement = 2;
// Each row of a tile costs this much beyond its arithmetic, to find and load its element of `a`.
constexpr double kRowCost = 0.5;
// A shorter stretch of the result is not worth a call to memcpy.
constexpr int64_t kMinCopiedStretch = 3;

template <class T>
struct Operand {
  Operand(const ImplicitGemm::Operand& axes, const T* data, const T* bias)
      : free(axes.free),
        depth(axes.depth),
        result(axes.result),
        group_stride(axes.group_stride),
        data(data),
        bias(bias) {}

  // The two quick ways to pack it. Failing both, its elements are gathered one by one.
  bool packs_by_copying(int64_t lanes) const {
    return free.stride == 1 && free.stretch_length() >= lanes;
  }
  bool packs_by_transposing(int64_t lanes) const {
    return free.is_regular() && depth.stride == 1 && depth.stretch_length() >= lanes;
  }

  double packing_cost_per_element(int64_t lanes) const {
    if (packs_by_copying(lanes)) return kCopyCostPerVector / static_cast<double>(lanes);
    if (packs_by_transposing(lanes)) return kTransposeCostPerVector / static_cast<double>(lanes);
    return kGatherCostPerElement;
  }

  Offsets free, depth, result;
  int64_t group_stride;
  const T* data;
  const T* bias;  // along its free index, or null
};

// A part of `b` that is packed as a whole, and stays in L2 while the rows of `a` go past it.
struct Block {
  int64_t k;
  int64_t depth;
  int64_t j;
  int64_t columns;
};

// Computes a range of one group's columns, on one thread.
template <class T>
class Worker {
 public:
  Worker(const Operand<T>& a, const Operand<T>& b, int64_t group, int64_t first_column,
         int64_t columns, T* c, const BlockKernels<IndexedTileKernels>& kernels)
      : a_(a),
        b_(b),
        group_(group),
        first_column_(first_column),
        end_column_(first_column + columns),
        c_(c),
        kernels_(kernels),
        lanes_(kernels.tiles->lanes),
        width_(kernels.tiles->width) {
    const int64_t elements = cache_block_bytes() / sizeof(T);
    block_depth_ = even_part_size(a_.depth.size,
                                  std::clamp(elements / columns, kMaxDepth / 2, kMaxDepth), lanes_);
    block_columns_ = even_part_size(columns, elements / block_depth_, width_);
    depth_offsets_.resize(block_depth_);
    column_offsets_.resize(block_columns_);
  }

  // Packs all its blocks, in the order in which `run` reads them.
  void pack_all(T* to) {
    for_blocks([&](const Block& block) {
      pack(block, to);
      to += packed_size(block);
    });
  }

  // `prepacked` is what `pack_all` wrote, or null.
  void run(int64_t first_row, int64_t row_count, const T* prepacked, const Epilogue* epilogue) {
    const Matrix<T> result = result_as_matrix();
    const Matrix<const T> bias = Matrix<const T>{b_.bias, 0, 1}.from(0, group_ * b_.free.size);
    // Sums that cannot go straight to the result wait in a buffer. It is one slab, unless they must
    // last from one block of depth to the next.
    const bool buffers_all_rows = block_depth_ < a_.depth.size && result.data == nullptr;
    const int64_t stride = block_columns_ + lanes_;
    Workspace workspace;
    T* const own_panels = workspace.take<T>(prepacked ? 0 : block_depth_ * block_columns_);
    T* const buffer = workspace.take<T>((buffers_all_rows ? row_count : kSlabRows) * stride);
    for_blocks([&](const Block& block) {
      const T* const panels = prepacked ? prepacked : own_panels;
      if (prepacked) {
        prepacked += packed_size(block);
        prefetcher_ = Prefetcher::of_range(prepacked, packed_size(block))
                          .keep_up_with(*kernels_.tiles, row_count);
      } else {
        pack(block, own_panels);
      }
      a_.depth.list(block.k, block.depth, depth_offsets_.data());
      b_.result.list(block.j, block.columns, column_offsets_.data());
      const bool is_first = block.k == 0;
      const bool is_last = block.k + block.depth == a_.depth.size;
      for (int64_t i = 0; i < row_count; i += kSlabRows) {
        const int64_t row = first_row + i;
        const int64_t rows = std::min(kSlabRows, row_count - i);
        if (result.data != nullptr) {
          const Matrix<T> sums = result.from(row, block.j);
          multiply(row, rows, panels, block, is_first ? bias.from(0, block.j) : sums.read(), sums);
          if (is_last && epilogue != nullptr) epilogue->run(row, rows, block.j, block.columns);
          continue;
        }
        const Matrix<T> sums{buffer + (buffers_all_rows ? i * stride : 0), stride, 1};
        multiply(row, rows, panels, block, is_first ? Matrix<const T>() : sums.read(), sums);
        if (is_last) store(sums, row, rows, block);
      }
    });
  }

 private:
  int64_t packed_size(const Block& block) const {
    return block.depth * whole_vectors(block.columns, lanes_);
  }

  // Has no data unless tiles can write the result where it lies.
  Matrix<T> result_as_matrix() const {
    if (!a_.result.is_regular() || !b_.result.is_regular() || b_.result.stride != 1 || a_.bias)
      return {};
    return {c_ + a_.result.first() + b_.result.first(), a_.result.stride, 1};
  }

  template <class Body>
  void for_blocks(const Body& body) const {
    for (int64_t j = first_column_; j < end_column_; j += block_columns_) {
      for (int64_t k = 0; k < a_.depth.size; k += block_depth_) {
        body(Block{k, std::min(block_depth_, a_.depth.size - k), j,
                   std::min(block_columns_, end_column_ - j)});
      }
    }
  }

  // `depth_offsets_` must be those of `a`.
  void multiply(int64_t first_row, int64_t rows, const T* panels, const Block block,
                Matrix<const T> addend, Matrix<T> sums) {
    a_.free.list(first_row, rows, row_offsets_.data());
    for (int64_t i = 0; i < rows; i += kTileRows) {
      for (int64_t j = 0; j < block.columns; j += width_) {
        const int64_t columns = std::min(width_, block.columns - j);
        kernels_.tiles->run({.a = a_.data + group_ * a_.group_stride,
                             .a_row = 0,
                             .a_step = 0,
                             .b = panels + j * block.depth,
                             .b_row = whole_vectors(columns, lanes_),
                             .addend = addend.from(i, j).data,
                             .addend_row = addend.row,
                             .c = sums.at(i, j),
                             .c_row = sums.row,
                             .rows = std::min(kTileRows, rows - i),
                             .columns = columns,
                             .depth = block.depth,
                             .prefetch = prefetcher_.next(block.depth),
                             .row_offsets = row_offsets_.data() + i,
                             .step_offsets = depth_offsets_.data()});
      }
    }
  }

  // Writes panels of `width_` columns, the last padded with zeros to whole vectors.
  void pack(const Block block, T* panels) {
    const T* const data = b_.data + group_ * b_.group_stride;
    b_.depth.list(block.k, block.depth, depth_offsets_.data());
    b_.free.list(block.j, block.columns, column_offsets_.data());
    for (int64_t j = 0; j < block.columns; j += width_) {
      const int64_t columns = std::min(width_, block.columns - j);
      const Matrix<T> panel{panels + j * block.depth, whole_vectors(columns, lanes_), 1};
      const int64_t* const offsets = column_offsets_.data() + j;
      if (columns < panel.row) std::fill_n(panel.data, block.depth * panel.row, T(0));
      if (b_.packs_by_copying(lanes_)) {
        for (int64_t s = 0, length = 0; s < columns; s += length) {
          length = b_.free.stretch(block.j + j + s, block.j + j + columns);
          for (int64_t k = 0; k < block.depth; ++k)
            std::memcpy(panel.at(k, s), data + depth_offsets_[k] + offsets[s], length * sizeof(T));
        }
      } else if (b_.packs_by_transposing(lanes_)) {
        for (int64_t k = 0, length = 0; k < block.depth; k += length) {
          length = b_.depth.stretch(block.k + k, block.k + block.depth);
          kernels_.transposer->transpose<T>(
              {data + depth_offsets_[k] + offsets[0], b_.free.stride, 1}, columns, length,
              panel.from(k, 0));
        }
      } else {
        for (int64_t k = 0; k < block.depth; ++k) {
          const T* const from = data + depth_offsets_[k];
          T* const to = panel.at(k, 0);
#pragma GCC unroll 4
          for (int64_t s = 0; s < columns; ++s) to[s] = from[offsets[s]];
        }
      }
    }
  }

  void add_bias(Matrix<T> sums, int64_t first_row, int64_t rows, const Block& block) const {
    const int64_t columns = block.columns;
    for (int64_t i = 0; i < rows; ++i) {
      T* __restrict const row = sums.at(i, 0);
      if (a_.bias != nullptr) {
        const T bias = a_.bias[group_ * a_.free.size + first_row + i];
#pragma omp simd
        for (int64_t j = 0; j < columns; ++j) row[j] += bias;
      } else {
        const T* const bias = b_.bias + group_ * b_.free.size + block.j;
#pragma omp simd
        for (int64_t j = 0; j < columns; ++j) row[j] += bias[j];
      }
    }
  }

  // Moves finished sums from the buffer to the result, whose offsets `column_offsets_` must hold.
  void store(Matrix<T> sums, int64_t first_row, int64_t rows, const Block block) {
    if (a_.bias != nullptr || b_.bias != nullptr) add_bias(sums, first_row, rows, block);
    a_.result.list(first_row, rows, row_offsets_.data());
    const auto target = [&](int64_t i, int64_t j) {
      return c_ + row_offsets_[i] + column_offsets_[j];
    };
    if (b_.result.stride == 1 && b_.result.stretch_length() >= kMinCopiedStretch) {
      for (int64_t j = 0, length = 0; j < block.columns; j += length) {
        length = b_.result.stretch(block.j + j, block.j + block.columns);
        for (int64_t i = 0; i < rows; ++i)
          std::memcpy(target(i, j), sums.at(i, j), length * sizeof(T));
      }
    } else if (a_.result.stride == 1 && b_.result.is_regular()) {
      for (int64_t i = 0, length = 0; i < rows; i += length) {
        length = a_.result.stretch(first_row + i, first_row + rows);
        kernels_.transposer->transpose<T>({sums.at(i, 0), sums.row, 1}, length, block.columns,
                                          {target(i, 0), b_.result.stride, 1});
      }
    } else {
      for (int64_t j = 0; j < block.columns; ++j) {
        for (int64_t i = 0; i < rows; ++i) *target(i, j) = *sums.at(i, j);
      }
    }
  }

  const Operand<T>& a_;
  const Operand<T>& b_;
  int64_t group_;
  int64_t first_column_;
  int64_t end_column_;
  T* c_;
  const BlockKernels<IndexedTileKernels>& kernels_;
  int64_t lanes_;
  int64_t width_;
  int64_t block_depth_;
  int64_t block_columns_;
  Prefetcher prefetcher_;
  // For the current slab and block. Each is refilled for whichever array is being addressed.
  std::array<int64_t, kSlabRows> row_offsets_{};
  std::vector<int64_t> depth_offsets_;
  std::vector<int64_t> column_offsets_;
};

// How one group's result is divided among tasks.
struct Split {
  int64_t column_parts = 1;
  int64_t row_parts = 1;
  double cost = std::numeric_limits<double>::infinity();  // of one task, for each step of depth
};

// Tasks that have the same columns each pack them, which is what dividing the rows costs.
template <class T>
Split best_split(const Operand<T>& a, const Operand<T>& b, int64_t tasks,
                 const TileKernels& tiles) {
  Split best;
  for (int64_t column_parts = 1; column_parts <= tasks; ++column_parts) {
    const int64_t row_parts = tasks / column_parts;
    const auto rows =
        static_cast<double>(ceil_div(ceil_div(a.free.size, kTileRows), row_parts) * kTileRows);
    const auto vectors =
        static_cast<double>(ceil_div(ceil_div(b.free.size, tiles.lanes), column_parts));
    const double columns = vectors * static_cast<double>(tiles.lanes);
    const double panels = std::ceil(columns / static_cast<double>(tiles.width));
    const double cost =
        rows * (vectors + kRowCost * panels) + columns * b.packing_cost_per_element(tiles.lanes);
    if (cost < best.cost) best = {column_parts, row_parts, cost};
  }
  return best;
}

}  // namespace

template <class T>
void run_implicit_gemm(const ImplicitGemm& gemm, const T* x, const T* y, const T* bias, T* c,
                       const BlockKernels<IndexedTileKernels>& kernels, const Threads& threads,
                       runtime::PackedWeights* packed_y, const Epilogue* epilogue) {
  const int64_t lanes = kernels.tiles->lanes;
  const Operand<T> first(gemm.x, x, nullptr);
  const Operand<T> second(gemm.y, y, bias);
  const int64_t multiply_adds =
      gemm.groups * first.free.size * ceil_div(second.free.size, lanes) * first.depth.size;
  const int64_t team = team_for(threads, multiply_adds / kMultiplyAddsPerWork);
  const int64_t tasks_per_group = splits_per_job(gemm.groups, team);
  const Split packing_y = best_split(first, second, tasks_per_group, *kernels.tiles);
  const Split packing_x = best_split(second, first, tasks_per_group, *kernels.tiles);
  const bool packs_x = packing_x.cost < packing_y.cost;
  const Operand<T>& a = packs_x ? second : first;
  const Operand<T>& b = packs_x ? first : second;
  const Split& split = packs_x ? packing_x : packing_y;

  // Gives `body` the worker for a part of the columns, and where its blocks start in a packed copy.
  const int64_t padded_columns = round_up(b.free.size, lanes);
  const auto with_worker = [&](int64_t group, int64_t part, const auto& body) {
    const int64_t j = part_start(b.free.size, lanes, part, split.column_parts);
    const int64_t columns = part_start(b.free.size, lanes, part + 1, split.column_parts) - j;
    if (columns == 0) return;
    Worker<T> worker(a, b, group, j, columns, c + group * gemm.result_group_stride, kernels);
    body(worker, (group * padded_columns + j) * b.depth.size);
  };
  const auto pack_all = [&](T* memory) {
    run_tasks(threads, team, gemm.groups * split.column_parts, [&](int64_t task) {
      with_worker(task / split.column_parts, task % split.column_parts,
                  [&](Worker<T>& worker, int64_t start) { worker.pack_all(memory + start); });
    });
  };
  const ImplicitGemm::Operand& w = gemm.y;
  const PackedCopy<T> packed(
      packs_x ? nullptr : packed_y, PackedFormat::Blocks, y,
      {w.free.shape,
       w.free.strides,
       w.depth.shape,
       w.depth.strides,
       {w.free.offset, w.depth.offset, w.group_stride, gemm.groups, split.column_parts, lanes}},
      gemm.groups * padded_columns * b.depth.size, pack_all);

  const int64_t parts = split.column_parts * split.row_parts;
  run_tasks(threads, team, gemm.groups * parts, [&](int64_t task) {
    const int64_t row_part = task / split.column_parts % split.row_parts;
    const int64_t i = part_start(a.free.size, kTileRows, row_part, split.row_parts);
    const int64_t rows = part_start(a.free.size, kTileRows, row_part + 1, split.row_parts) - i;
    if (rows == 0) return;
    with_worker(task / parts, task % split.column_parts, [&](Worker<T>& worker, int64_t start) {
      worker.run(i, rows, packed.data() ? packed.data() + start : nullptr,
                 packs_x ? nullptr : epilogue);
    });
  });
}

template void run_implicit_gemm(const ImplicitGemm&, const float*, const float*, const float*,
                                float*, const BlockKernels<IndexedTileKernels>&, const Threads&,
                                runtime::PackedWeights*, const Epilogue*);
template void run_implicit_gemm(const ImplicitGemm&, const double*, const double*, const double*,
                                double*, const BlockKernels<IndexedTileKernels>&, const Threads&,
                                runtime::PackedWeights*, const Epilogue*);

}  // namespace tarry::cpu
