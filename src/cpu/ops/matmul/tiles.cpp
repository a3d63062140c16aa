// Where two threads share a core, every instruction beside the arithmetic slows a tile. So whole
// tiles of a contiguous `a` have code of their own, whose addresses cost next to nothing.
#include "cpu/ops/matmul/tiles.h"

#include <bit>
#include <cstddef>

namespace tarry::cpu {
namespace {

// How `a` lies. With the first two a tile may be short, and its rows past the last repeat that.
enum class Layout : uint8_t { Any, Indexed, Rows, Columns };

class TileEmitter {
 public:
  TileEmitter(RoutineEmitter& e, int rows, int vectors, Layout layout)
      : e_(e),
        rows_(rows),
        vectors_(vectors),
        layout_(layout),
        is_whole_(layout == Layout::Rows || layout == Layout::Columns),
        size_(size_of(e.dtype)),
        depth_(e.number(offsetof(Tile, depth))),
        sums_(e.zeros(rows * vectors)),
        b_(e.variable(e.pointer(offsetof(Tile, b)))),
        place_(e.variable(integer(0))) {}

  void emit() {
    for (const Reg& row : starts(offsetof(Tile, c), offsetof(Tile, c_row))) {
      for (int bytes = 0; bytes < vectors_ * e_.target.vector_bytes; bytes += 64)
        e_.prefetch(past(row, integer(bytes)));
    }
    find_a();
    const int unroll = is_whole_ ? 4 : 2;
    const Reg whole = e_.op("and", depth_, integer(-unroll));
    steps(integer(0), whole, unroll);
    steps(whole, depth_, 1);
    finish();
  }

 private:
  Reg past(const Reg& base, const Reg& bytes) { return e_.advance(base, "i8", bytes); }
  Reg bytes_of(size_t stride) { return e_.op("mul", e_.number(stride), integer(size_)); }

  std::vector<Reg> row_numbers() {
    return e_.clamped(rows_, is_whole_ ? integer(rows_) : e_.reread(offsetof(Tile, rows), "i64"));
  }
  std::vector<Reg> starts(size_t base, size_t stride) {
    std::vector<Reg> places = row_numbers();
    const Reg first = e_.reread(base, "ptr");
    const Reg apart = e_.reread(stride, "i64");
    for (Reg& place : places) place = e_.at(first, place, apart);
    return places;
  }

  void find_a() {
    if (layout_ == Layout::Columns) return;
    const Reg a = e_.pointer(offsetof(Tile, a));
    for (const Reg& row : row_numbers()) {
      a_rows_.push_back(
          e_.opaque(layout_ == Layout::Indexed
                        ? e_.at(a, e_.entry(e_.pointer(offsetof(Tile, row_offsets)), row))
                        : e_.at(a, row, e_.number(offsetof(Tile, a_row)))));
    }
  }

  // 0 to `count` times a stride. An address can scale a register by 2, but not by 3.
  std::vector<Reg> multiples(size_t stride, int count) {
    const Reg unit = e_.opaque(bytes_of(stride));
    std::vector<Reg> all;
    for (int i = 0; i <= count; ++i) {
      const Reg multiple = e_.op("mul", unit, integer(i));
      all.push_back(i == 3 ? e_.opaque(multiple) : multiple);
    }
    return all;
  }

  // The loop counts the bytes of a row of `a`, or of the table of offsets.
  void steps(const Reg& first, const Reg& end, int unroll) {
    const int64_t unit = layout_ == Layout::Indexed ? 8 : size_;
    e_.when(e_.compare("icmp slt", first, end), [&] {
      const Reg limit = e_.op("mul", end, integer(unit));
      const std::vector<Reg> b_steps = multiples(offsetof(Tile, b_row), unroll);
      const std::vector<Reg> a_steps = multiples(offsetof(Tile, a_step), unroll);
      const Writer::Variable done = e_.variable(e_.op("mul", first, integer(unit)));
      const Writer::Variable column =
          e_.variable(past(e_.pointer(offsetof(Tile, a)), e_.op("mul", first, a_steps[1])));
      e_.repeat([&] {
        const Reg at = e_.get(done);
        if (unroll > 1) fetch(at, unit, unroll);
        for (int u = 0; u < unroll; ++u) {
          std::vector<Reg> left;
          const Reg along = e_.op("add", at, integer(u * unit));
          const Reg offset = layout_ == Layout::Indexed ? indexed_offset(along) : Reg();
          for (int r = 0; r < rows_; ++r) {
            left.push_back(layout_ == Layout::Columns
                               ? e_.at(past(e_.get(column), a_steps[u]), integer(r))
                           : offset                  ? e_.at(a_rows_[r], offset)
                           : layout_ == Layout::Rows ? past(a_rows_[r], along)
                                                     : past(a_rows_[r], e_.get(place_)));
          }
          step(left, past(e_.get(b_), b_steps[u]));
          if (layout_ == Layout::Any)
            e_.set(place_, e_.opaque(e_.op("add", e_.get(place_), a_steps[1])));
        }
        e_.set(b_, e_.opaque(past(e_.get(b_), b_steps[unroll])));
        if (layout_ == Layout::Columns)
          e_.set(column, e_.opaque(past(e_.get(column), a_steps[unroll])));
        e_.set(done, e_.opaque(e_.op("add", at, integer(unroll * unit))));
        return e_.compare("icmp slt", e_.get(done), limit);
      });
    });
  }

  Reg indexed_offset(const Reg& bytes) {
    return e_.load(past(e_.pointer(offsetof(Tile, step_offsets)), bytes), "i64", 1);
  }

  void step(const std::vector<Reg>& a, const Reg& b) {
    std::vector<Reg> right;
    for (int v = 0; v < vectors_; ++v) right.push_back(e_.vector(vector_of(b, v)));
    for (int r = 0; r < rows_; ++r) {
      const Reg left = e_.broadcast(a[r]);
      for (int v = 0; v < vectors_; ++v) e_.accumulate(sums_[r * vectors_ + v], left, right[v]);
    }
  }

  void fetch(const Reg& at, int64_t unit, int unroll) {
    if (layout_ == Layout::Indexed)
      e_.prefetch(past(e_.at(a_rows_.back(), indexed_offset(at)), integer(64)));
    const Reg prefetch = e_.reread(offsetof(Tile, prefetch.start), "ptr");
    e_.when(e_.is_set(prefetch), [&] {
      const Reg rate = e_.reread(offsetof(Tile, prefetch.rate), "i64");
      const Reg line = past(prefetch, e_.op("mul", e_.op("mul", at, rate), integer(32 / unit)));
      const auto lines = [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; ++i) e_.prefetch(past(line, integer(64 * i)), 2);
      };
      lines(0, unroll / 2);
      e_.when(e_.compare("icmp ne", rate, integer(1)),
              [&] { lines(unroll / 2, Prefetch::kFastRate * unroll / 2); });
    });
    if (layout_ != Layout::Rows) return;
    const Reg next = e_.reread(offsetof(Tile, next_a), "ptr");
    e_.when(e_.is_set(next), [&] {
      // Two rows at a time, in turns. Narrow tiles read `a` so often that they cannot lose it
      // from a set of the first cache.
      const Reg stride = e_.reread(offsetof(Tile, a_row), "i64");
      const Reg turn = e_.op("and", e_.op("lshr", at, integer(size_ == 4 ? 3 : 4)), integer(6));
      const Reg row = e_.at(past(next, at), turn, stride);
      for (const Reg& line : {row, e_.at(row, stride)})
        e_.prefetch(line, e_.target.vector_bytes < 64 ? 2 : 1);
    });
  }

  Reg vector_of(const Reg& row, int v) { return e_.at(row, integer(int64_t{v} * e_.lanes)); }

  // Every load precedes every store, since the addend may be `c` and rows may repeat.
  void finish() {
    const Reg last = e_.op("sub", e_.reread(offsetof(Tile, columns), "i64"),
                           integer(int64_t{vectors_ - 1} * e_.lanes));
    e_.when(e_.is_set(e_.reread(offsetof(Tile, addend), "ptr")), [&] {
      const std::vector<Reg> rows = starts(offsetof(Tile, addend), offsetof(Tile, addend_row));
      for_sums(last, [&](int r, int v, const Reg& mask) {
        const Writer::Variable& sum = sums_[r * vectors_ + v];
        e_.set(sum, e_.op("fadd", e_.get(sum), e_.vector(vector_of(rows[r], v), mask)));
      });
    });
    const std::vector<Reg> rows = starts(offsetof(Tile, c), offsetof(Tile, c_row));
    for_sums(last, [&](int r, int v, const Reg& mask) {
      e_.store(vector_of(rows[r], v), e_.get(sums_[r * vectors_ + v]), mask);
    });
  }

  // The last vector of a row has `last` lanes.
  void for_sums(const Reg& last, const std::function<void(int, int, const Reg&)>& body) {
    for (int r = 0; r < rows_; ++r) {
      for (int v = 0; v + 1 < vectors_; ++v) body(r, v, {});
    }
    e_.with_mask(last, [&](const Reg& mask) {
      for (int r = 0; r < rows_; ++r) body(r, vectors_ - 1, mask);
    });
  }

  RoutineEmitter& e_;
  int rows_;
  int vectors_;
  Layout layout_;
  bool is_whole_;
  int64_t size_;
  Reg depth_;
  std::vector<Writer::Variable> sums_;
  Writer::Variable b_;
  Writer::Variable place_;  // within a row of `a`, in bytes, if its layout is Any
  std::vector<Reg> a_rows_;
};

}  // namespace

void TileKernels::emit(RoutineEmitter& e) {
  // The sums, one row of `b` and one element of `a` must fit the registers.
  const int widest = (e.target.vector_registers - 1) / static_cast<int>(kTileRows + 1);
  width = int64_t{widest} * e.lanes;
  width_bytes = int64_t{widest} * e.target.vector_bytes;
  lane_bits_ = std::countr_zero(static_cast<unsigned>(e.lanes));
  const auto define = [&](Function& slot, std::string_view name, int rows, int vectors,
                          Layout layout) {
    e.define(concat(name, rows, 'x', vectors), slot,
             [&] { TileEmitter(e, rows, vectors, layout).emit(); });
  };
  const std::string_view name = indexed_ ? "indexed_tile" : "tile";
  const Layout layout = indexed_ ? Layout::Indexed : Layout::Any;
  for (int v = 0; v < widest; ++v) define(general_.at(v), name, kTileRows, v + 1, layout);
  for (int i = 0; i < std::ssize(short_); ++i) define(short_[i], name, 2 * i + 2, widest, layout);
  if (indexed_) return;
  for (int v = 0; v < widest; ++v)
    define(row_major_.at(v), "tile_of_rows", kTileRows, v + 1, Layout::Rows);
  define(column_major_, "tile_of_columns", kTileRows, widest, Layout::Columns);
}

}  // namespace tarry::cpu
