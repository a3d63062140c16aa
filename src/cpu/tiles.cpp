#include "cpu/tiles.h"

#include <bit>
#include <cstddef>

namespace tarry::cpu {
namespace {

// Rows past the last repeat it, so a short tile needs no code of its own.
void emit_tile(RoutineEmitter& e, int rows, int vectors, bool indexed) {
  const Reg a = e.pointer(offsetof(Tile, a));
  const Reg a_row = e.number(offsetof(Tile, a_row));
  const Reg a_step = e.number(offsetof(Tile, a_step));
  const Reg b = e.pointer(offsetof(Tile, b));
  const Reg b_row = e.number(offsetof(Tile, b_row));
  const Reg depth = e.number(offsetof(Tile, depth));
  const Reg row_offsets = e.pointer(offsetof(Tile, row_offsets));
  const Reg step_offsets = e.pointer(offsetof(Tile, step_offsets));
  const auto starts = [&](size_t base, size_t stride) {
    std::vector<Reg> places = e.clamped(rows, e.number(offsetof(Tile, rows)));
    for (Reg& place : places) place = e.at(e.pointer(base), place, e.number(stride));
    return places;
  };
  const auto place = [&](const std::vector<Reg>& in, int i) {
    return e.at(in[i / vectors], integer(int64_t{i % vectors} * e.lanes));
  };
  std::vector<Reg> a_rows = e.clamped(rows, e.number(offsetof(Tile, rows)));
  for (Reg& row : a_rows) row = indexed ? e.at(a, e.entry(row_offsets, row)) : e.at(a, row, a_row);
  const std::vector<Reg> outputs = starts(offsetof(Tile, c), offsetof(Tile, c_row));
  for (int i = 0; i < rows * vectors; ++i) {
    if (i % vectors * e.target.vector_bytes % 64 == 0) e.prefetch(place(outputs, i));
  }
  const std::vector<Writer::Variable> sums = e.zeros(rows * vectors);
  const auto along = [&](const Reg& k) {
    return indexed ? e.entry(step_offsets, k) : e.op("mul", k, a_step);
  };
  const auto step = [&](const Reg& k) {
    const Reg offset = along(k);
    const Reg b_start = e.at(b, k, b_row);
    std::vector<Reg> right;
    for (int v = 0; v < vectors; ++v) right.push_back(e.vector(place({b_start}, v)));
    for (int r = 0; r < rows; ++r) {
      const Reg left = e.broadcast(e.at(a_rows[r], offset));
      for (int v = 0; v < vectors; ++v) e.accumulate(sums[r * vectors + v], left, right[v]);
    }
  };

  const Reg next_rows = e.at(a, integer(rows), a_row);
  // Narrow tiles read `a` so often that they cannot lose it from a set of the first cache.
  const int level = e.target.vector_bytes < 64 ? 2 : 1;
  const Reg pairs = e.op("and", depth, integer(-2));
  e.loop(integer(0), pairs, 2, [&](const Reg& k) {
    // The next tile's rows of `a`, a different one each time, or the line after the last row's.
    const Reg turn = e.op("and", e.op("lshr", k, integer(1)), integer(7));
    e.prefetch(indexed ? e.at(e.at(a_rows.back(), along(k)), integer(64 / size_of(e.dtype)))
                       : e.at(e.at(next_rows, along(k)), turn, a_row),
               indexed ? 1 : level);
    e.prefetch(e.advance(e.pointer(offsetof(Tile, ahead)), "[32 x i8]", k), 2);
    step(k);
    step(e.op("add", k, integer(1)));
  });
  e.when(e.compare("icmp ne", pairs, depth), [&] { step(pairs); });

  // Every load precedes every store, since the addend may be `c` and rows may repeat.
  const std::vector<Reg> addends = starts(offsetof(Tile, addend), offsetof(Tile, addend_row));
  const Reg last =
      e.op("sub", e.number(offsetof(Tile, columns)), integer(int64_t{vectors - 1} * e.lanes));
  const Reg last_mask = e.first_lanes(last);
  const auto is_last = [&](int i) { return i % vectors == vectors - 1; };
  std::vector<Reg> results;
  for (int i = 0; i < rows * vectors; ++i) {
    const Reg addend = e.vector(place(addends, i), is_last(i) ? last_mask : Reg());
    results.push_back(e.op("fadd", e.get(sums[i]), addend));
  }
  const std::vector<Reg> targets = starts(offsetof(Tile, c), offsetof(Tile, c_row));
  for (int i = 0; i < rows * vectors; ++i) {
    if (!is_last(i)) e.store(place(targets, i), results[i]);
  }
  e.with_mask(last, [&](const Reg& mask) {
    for (int i = vectors - 1; i < rows * vectors; i += vectors)
      e.store(place(targets, i), results[i], mask);
  });
}

}  // namespace

void Tiles::emit(RoutineEmitter& e) {
  // The sums, one row of `b` and one element of `a` must fit the registers.
  const int widest = (e.target.vector_registers - 1) / static_cast<int>(kTileRows + 1);
  width = int64_t{widest} * e.lanes;
  lane_bits_ = std::countr_zero(static_cast<unsigned>(e.lanes));
  const auto define = [&](Function& slot, int rows, int vectors) {
    e.define(concat(indexed_ ? "indexed_tile" : "tile", rows, 'x', vectors), slot,
             [&] { emit_tile(e, rows, vectors, indexed_); });
  };
  for (int v = 0; v < widest; ++v) define(by_vectors_.at(v), kTileRows, v + 1);
  for (int i = 0; i < std::ssize(short_); ++i) define(short_[i], 2 * i + 2, widest);
}

}  // namespace tarry::cpu
