#include "cpu/matmul_kernels.h"

#include <cstddef>

#include "cpu/emit.h"

namespace tarry::cpu {
namespace {

constexpr int kTileRows = MatmulKernels::kTileRows;

// In vectors. The sums, one row of `b` and one element of `a` must fit the registers.
int widest_tile(const Target& target) { return (target.vector_registers - 1) / (kTileRows + 1); }

class MatmulEmitter {
 public:
  MatmulEmitter(Writer& w, ir::DType dtype, int lanes)
      : w_(w), dtype_(dtype), element_(element_of(dtype)), lanes_(lanes) {}

  const std::vector<std::string>& names() const { return names_; }

  // Rows past the last repeat it, so a short tile needs no code of its own.
  void tile(int rows, int vectors, bool indexed) {
    begin(concat(indexed ? "indexed" : "tile", rows, 'x', vectors));
    const Reg a = pointer(offsetof(Tile, a));
    const Reg a_row = number(offsetof(Tile, a_row));
    const Reg a_step = number(offsetof(Tile, a_step));
    const Reg b = pointer(offsetof(Tile, b));
    const Reg b_row = number(offsetof(Tile, b_row));
    const std::vector<Reg> row = clamped_rows(rows, offsetof(Tile, rows));
    const Reg row_offsets = pointer(offsetof(Tile, row_offsets));
    const Reg step_offsets = pointer(offsetof(Tile, step_offsets));
    const auto entry = [&](const Reg& table, const Reg& i) {
      return w_.load(w_.advance(table, "i64", i), "i64", 1);
    };
    std::vector<Reg> a_rows;
    for (const Reg& r : row)
      a_rows.push_back(at(a, indexed ? entry(row_offsets, r) : w_.op("mul", r, a_row)));
    const std::vector<Reg> addends =
        starts(pointer(offsetof(Tile, addend)), number(offsetof(Tile, addend_row)), row);
    const std::vector<Reg> outputs =
        starts(pointer(offsetof(Tile, c)), number(offsetof(Tile, c_row)), row);
    for (const Reg& output : outputs) {
      for (int v = 0; v < vectors; ++v) prefetch(at(output, integer(v * lanes_)));
    }
    const std::vector<Writer::Variable> sums = zeros(rows * vectors);
    const Reg next_rows = at(a, w_.op("mul", a_row, integer(rows)));

    w_.loop(integer(0), number(offsetof(Tile, depth)), 1, [&](const Reg& k) {
      const Reg along = indexed ? entry(step_offsets, k) : w_.op("mul", k, a_step);
      // The next tile's rows of `a`, a different one each time, or the line after the last row's.
      prefetch(indexed
                   ? at(at(a_rows.back(), along), integer(64 / size_of(dtype_)))
                   : at(at(next_rows, along), w_.op("mul", w_.op("and", k, integer(7)), a_row)));
      std::vector<Reg> right;
      const Reg b_start = at(b, w_.op("mul", k, b_row));
      for (int v = 0; v < vectors; ++v) right.push_back(load(at(b_start, integer(v * lanes_))));
      for (int r = 0; r < rows; ++r) {
        const Reg left = w_.splat(w_.load(at(a_rows[r], along), element_, 1), lanes_);
        for (int v = 0; v < vectors; ++v) accumulate(sums[r * vectors + v], left, right[v]);
      }
    });

    // Every load precedes every store, since the addend may be `c` and rows may repeat.
    const Reg last =
        first_lanes(w_.op("sub", number(offsetof(Tile, columns)), integer((vectors - 1) * lanes_)));
    const auto mask = [&](int i) { return i % vectors == vectors - 1 ? last : Reg(); };
    const auto place = [&](const std::vector<Reg>& in, int i) {
      return at(in[i / vectors], integer(i % vectors * lanes_));
    };
    std::vector<Reg> results;
    for (int i = 0; i < rows * vectors; ++i)
      results.push_back(w_.op("fadd", w_.get(sums[i]), load(place(addends, i), mask(i))));
    for (int i = 0; i < rows * vectors; ++i) w_.store(place(outputs, i), results[i], mask(i));
    w_.end_function();
  }

  // Interleaving the two halves of a square's rows log2(lanes) times transposes it.
  void transpose() {
    begin("transpose");
    const Reg from_row = number(offsetof(Transposition, from_row));
    const Reg addend_row = number(offsetof(Transposition, addend_row));
    const Reg to_row = number(offsetof(Transposition, to_row));
    const Reg from = pointer(offsetof(Transposition, from));
    const Reg addend = pointer(offsetof(Transposition, addend));
    const Reg to = pointer(offsetof(Transposition, to));
    const Reg columns = number(offsetof(Transposition, columns));
    w_.loop(integer(0), number(offsetof(Transposition, rows)), lanes_, [&](const Reg& i) {
      w_.loop(integer(0), columns, lanes_, [&](const Reg& j) {
        const auto place = [&](const Reg& base, const Reg& stride, const Reg& row, int r,
                               const Reg& column) {
          return at(at(base, w_.op("mul", w_.op("add", row, integer(r)), stride)), column);
        };
        std::vector<Reg> square;
        for (int r = 0; r < lanes_; ++r) square.push_back(load(place(from, from_row, i, r, j)));
        for (int round = 1; round < lanes_; round *= 2) {
          std::vector<Reg> next;
          for (int r = 0; r < lanes_; ++r)
            next.push_back(interleave(square[r / 2], square[r / 2 + lanes_ / 2], r % 2));
          square = std::move(next);
        }
        for (int r = 0; r < lanes_; ++r) {
          const Reg sum = w_.op("fadd", square[r], load(place(addend, addend_row, j, r, i)));
          w_.store(place(to, to_row, j, r, i), sum);
        }
      });
    });
    w_.end_function();
  }

  void dots() {
    begin("dots");
    const Reg x = pointer(offsetof(Dots, x));
    const Reg depth = number(offsetof(Dots, depth));
    const std::vector<Reg> row = clamped_rows(MatmulKernels::kDotRows, offsetof(Dots, count));
    const Reg stride = number(offsetof(Dots, row));
    const std::vector<Reg> rows = starts(pointer(offsetof(Dots, rows)), stride, row);
    const Reg ahead = w_.op("mul", stride, integer(MatmulKernels::kDotRows));
    const std::vector<Writer::Variable> sums = zeros(MatmulKernels::kDotRows);
    w_.loop(integer(0), depth, lanes_, [&](const Reg& k) {
      const Reg mask = first_lanes(w_.op("sub", depth, k));
      const Reg left = load(at(x, k), mask);
      for (size_t r = 0; r < rows.size(); ++r) {
        prefetch(at(at(rows[r], k), ahead));
        accumulate(sums[r], left, load(at(rows[r], k), mask));
      }
    });
    const Reg out = pointer(offsetof(Dots, sums));
    for (size_t r = 0; r < rows.size(); ++r) {
      w_.store(at(out, row[r]), emit_horizontal(w_, ir::Prim::ReduceSum, dtype_, w_.get(sums[r])));
    }
    w_.end_function();
  }

 private:
  void begin(std::string_view name) {
    names_.push_back(concat("matmul_", name, '_', name_of(dtype_)));
    w_.begin_function(names_.back(), "ptr noalias %arguments");
  }

  Reg field(size_t offset, std::string_view element) {
    return w_.load(w_.advance({"%arguments", "ptr"}, "i8", integer(static_cast<int64_t>(offset))),
                   element, 1);
  }
  Reg pointer(size_t offset) { return field(offset, "ptr"); }
  Reg number(size_t offset) { return field(offset, "i64"); }

  Reg at(const Reg& base, const Reg& elements) { return w_.advance(base, element_, elements); }
  Reg load(const Reg& from, const Reg& mask = {}) { return w_.load(from, element_, lanes_, mask); }

  void prefetch(const Reg& address) {
    w_.call("llvm.prefetch.p0", {},
            {address, integer(0, "i32"), integer(3, "i32"), integer(1, "i32")});
  }

  Reg first_lanes(const Reg& count) {
    const Reg capped = w_.cast("trunc", w_.intrinsic("smin", {count, integer(lanes_)}), "i32");
    return w_.compare("icmp slt", Writer::lane_numbers(lanes_, "i32"), capped);
  }

  std::vector<Reg> clamped_rows(int count, size_t limit_field) {
    const Reg last = w_.op("sub", number(limit_field), integer(1));
    std::vector<Reg> rows;
    for (int r = 0; r < count; ++r) rows.push_back(w_.intrinsic("smin", {integer(r), last}));
    return rows;
  }

  std::vector<Reg> starts(const Reg& base, const Reg& stride, std::vector<Reg> rows) {
    for (Reg& row : rows) row = at(base, w_.op("mul", row, stride));
    return rows;
  }

  std::vector<Writer::Variable> zeros(int count) {
    std::vector<Writer::Variable> sums;
    for (int i = 0; i < count; ++i)
      sums.push_back(w_.variable(w_.splat(real(0, element_), lanes_)));
    return sums;
  }

  void accumulate(const Writer::Variable& sum, const Reg& a, const Reg& b) {
    w_.set(sum, w_.intrinsic("fmuladd", {a, b, w_.get(sum)}));
  }

  Reg interleave(const Reg& a, const Reg& b, int half) {
    std::vector<int> picks(lanes_);
    for (int i = 0; i < lanes_; ++i) picks[i] = half * lanes_ / 2 + i / 2 + i % 2 * lanes_;
    return w_.shuffle(a, b, picks);
  }

  Writer& w_;
  ir::DType dtype_;
  std::string_view element_;
  int lanes_;
  std::vector<std::string> names_;
};

}  // namespace

std::vector<std::string> emit_matmul_kernels(Writer& w, ir::DType dtype, bool indexed,
                                             const Target& target) {
  MatmulEmitter emitter(w, dtype, target.vector_bytes / size_of(dtype));
  for (int vectors = 1; vectors <= widest_tile(target); ++vectors)
    emitter.tile(kTileRows, vectors, indexed);
  emitter.transpose();
  if (indexed) return emitter.names();
  emitter.tile(1, widest_tile(target), false);
  emitter.dots();
  return emitter.names();
}

MatmulKernels bind_matmul_kernels(const Module& module, ir::DType dtype, const Target& target) {
  MatmulKernels kernels{.lanes = target.vector_bytes / size_of(dtype)};
  auto function = module.functions.begin();
  const auto next = [&]<class Function>(Function& slot) {
    if (function != module.functions.end()) slot = reinterpret_cast<Function>(*function++);
  };
  kernels.tiles.resize(widest_tile(target));
  for (auto& tile : kernels.tiles) next(tile);
  next(kernels.transpose);
  next(kernels.one_row);
  next(kernels.dots);
  kernels.code = module.code;
  return kernels;
}

}  // namespace tarry::cpu
