// Generates the tiles. Where two threads share a core, every instruction beside the arithmetic
// slows a tile. So a full tile of a row-major or column-major `a` has code of its own, in which
// finding an element of `a` costs next to nothing.
#include "cpu/ops/matmul/tiles.h"

#include <bit>
#include <cstddef>

namespace tarry::cpu {
namespace {

// Of `a`. A Strided or Indexed tile may have fewer rows than its code. The spare rows then repeat
// the last real one, and store the same sums to the same place.
enum class Layout : uint8_t { Strided, Indexed, RowMajor, ColumnMajor };

constexpr int kLineBytes = 64;
// Steps of depth in one iteration. Full tiles need no register for their addresses at each step.
constexpr int kUnroll = 2;
constexpr int kFullTileUnroll = 4;

class TileEmitter {
 public:
  TileEmitter(RoutineEmitter& e, int rows, int vectors, Layout layout)
      : e_(e),
        rows_(rows),
        vectors_(vectors),
        layout_(layout),
        is_full_(layout == Layout::RowMajor || layout == Layout::ColumnMajor),
        element_bytes_(size_of(e.dtype)),
        depth_(e.number(offsetof(Tile, depth))),
        sums_(e.zeros(rows * vectors)),
        b_(e.variable(e.pointer(offsetof(Tile, b)))),
        a_offset_(e.variable(integer(0))) {}

  void emit() {
    // The result is needed only at the end, by when it has arrived.
    for (const Reg& row : row_starts(offsetof(Tile, c), offsetof(Tile, c_row))) {
      for (int bytes = 0; bytes < vectors_ * e_.target.vector_bytes; bytes += kLineBytes)
        e_.prefetch(past(row, integer(bytes)));
    }
    find_a();
    const int unroll = is_full_ ? kFullTileUnroll : kUnroll;
    const Reg whole = e_.op("and", depth_, integer(-unroll));
    steps(integer(0), whole, unroll);
    steps(whole, depth_, 1);
    finish();
  }

 private:
  Reg past(const Reg& base, const Reg& bytes) { return e_.advance(base, "i8", bytes); }
  Reg bytes_of(size_t stride) { return e_.op("mul", e_.number(stride), integer(element_bytes_)); }

  std::vector<Reg> row_numbers() {
    return e_.clamped(rows_, is_full_ ? integer(rows_) : e_.reread(offsetof(Tile, rows), "i64"));
  }
  std::vector<Reg> row_starts(size_t base, size_t stride) {
    std::vector<Reg> places = row_numbers();
    const Reg first = e_.reread(base, "ptr");
    const Reg apart = e_.reread(stride, "i64");
    for (Reg& place : places) place = e_.at(first, place, apart);
    return places;
  }

  void find_a() {
    if (layout_ == Layout::ColumnMajor) return;
    const Reg a = e_.pointer(offsetof(Tile, a));
    for (const Reg& row : row_numbers()) {
      a_rows_.push_back(
          e_.opaque(layout_ == Layout::Indexed
                        ? e_.at(a, e_.entry(e_.pointer(offsetof(Tile, row_offsets)), row))
                        : e_.at(a, row, e_.number(offsetof(Tile, a_row)))));
    }
  }

  // A stride in bytes, times 0 to `count`. An x86 address can scale a register by 2 or 4 for free,
  // but not by 3, so that multiple gets a register of its own.
  std::vector<Reg> multiples(size_t stride, int count) {
    const Reg unit = e_.opaque(bytes_of(stride));
    std::vector<Reg> all;
    for (int i = 0; i <= count; ++i) {
      const Reg multiple = e_.op("mul", unit, integer(i));
      all.push_back(i == 3 ? e_.opaque(multiple) : multiple);
    }
    return all;
  }

  // The loop's counter is a byte offset, so that it can be used in addresses as it is: into a row
  // of `a`, or into an indexed tile's table of offsets.
  int64_t counter_unit() const {
    return layout_ == Layout::Indexed ? int64_t{sizeof(int64_t)} : element_bytes_;
  }

  // The steps of depth from `first` to `end`, whose number is a multiple of `unroll`.
  void steps(const Reg& first, const Reg& end, int unroll) {
    const int64_t unit = counter_unit();
    e_.when(e_.compare("icmp slt", first, end), [&] {
      const Reg limit = e_.op("mul", end, integer(unit));
      const std::vector<Reg> b_steps = multiples(offsetof(Tile, b_row), unroll);
      const std::vector<Reg> a_steps = multiples(offsetof(Tile, a_step), unroll);
      const Writer::Variable counter = e_.variable(e_.op("mul", first, integer(unit)));
      const Writer::Variable a_column =
          e_.variable(past(e_.pointer(offsetof(Tile, a)), e_.op("mul", first, a_steps[1])));
      e_.repeat([&] {
        const Reg at = e_.get(counter);
        if (unroll > 1) emit_prefetches(at, unroll);
        for (int u = 0; u < unroll; ++u) {
          const std::vector<Reg> a =
              a_addresses(e_.op("add", at, integer(u * unit)), a_column, a_steps[u]);
          step(a, past(e_.get(b_), b_steps[u]));
          if (layout_ == Layout::Strided)
            e_.set(a_offset_, e_.opaque(e_.op("add", e_.get(a_offset_), a_steps[1])));
        }
        e_.set(b_, e_.opaque(past(e_.get(b_), b_steps[unroll])));
        if (layout_ == Layout::ColumnMajor)
          e_.set(a_column, e_.opaque(past(e_.get(a_column), a_steps[unroll])));
        e_.set(counter, e_.opaque(e_.op("add", at, integer(unroll * unit))));
        return e_.compare("icmp slt", e_.get(counter), limit);
      });
    });
  }

  // Each row's element for one step. A column-major `a` has it `further` bytes past `column`.
  std::vector<Reg> a_addresses(const Reg& counter, const Writer::Variable& column,
                               const Reg& further) {
    const Reg offset = layout_ == Layout::Indexed ? indexed_offset(counter) : Reg();
    const auto of_row = [&](int r) {
      switch (layout_) {
        case Layout::ColumnMajor: return e_.at(past(e_.get(column), further), integer(r));
        case Layout::RowMajor: return past(a_rows_[r], counter);
        case Layout::Indexed: return e_.at(a_rows_[r], offset);
        default: return past(a_rows_[r], e_.get(a_offset_));
      }
    };
    std::vector<Reg> addresses;
    for (int r = 0; r < rows_; ++r) addresses.push_back(of_row(r));
    return addresses;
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

  void emit_prefetches(const Reg& counter, int unroll) {
    // The next tile's rows usually start just after this one's last.
    if (layout_ == Layout::Indexed)
      e_.prefetch(past(e_.at(a_rows_.back(), indexed_offset(counter)), integer(kLineBytes)));
    prefetch_for_later_tiles(counter, unroll);
    if (layout_ == Layout::RowMajor) prefetch_next_a(counter);
  }

  void prefetch_for_later_tiles(const Reg& counter, int unroll) {
    const Reg start = e_.reread(offsetof(Tile, prefetch.start), "ptr");
    e_.when(e_.is_set(start), [&] {
      const Reg rate = e_.reread(offsetof(Tile, prefetch.rate), "i64");
      const Reg first = past(start, e_.op("mul", e_.op("mul", counter, rate),
                                          integer(Prefetch::kBytesPerStep / counter_unit())));
      const auto fetch_lines = [&](int64_t from, int64_t to) {
        for (int64_t i = from; i < to; ++i) e_.prefetch(past(first, integer(kLineBytes * i)), 2);
      };
      const int64_t lines = unroll * Prefetch::kBytesPerStep / kLineBytes;
      fetch_lines(0, lines);
      e_.when(e_.compare("icmp ne", rate, integer(1)),
              [&] { fetch_lines(lines, Prefetch::kFastRate * lines); });
    });
  }

  // Each iteration fetches a line from two of the next tile's rows: rows 0 and 1, then 2 and 3, and
  // so on in rotation. With vectors narrower than a line, they go only as far as L2. Those tiles
  // reread their own rows of `a` so often that they cannot afford to have them evicted from L1.
  void prefetch_next_a(const Reg& counter) {
    const Reg next = e_.reread(offsetof(Tile, next_a), "ptr");
    e_.when(e_.is_set(next), [&] {
      const Reg stride = e_.reread(offsetof(Tile, a_row), "i64");
      const int iteration_bits =
          std::countr_zero(static_cast<uint64_t>(kFullTileUnroll * element_bytes_));
      // 2 * (iteration % 4)
      const Reg pair =
          e_.op("and", e_.op("lshr", counter, integer(iteration_bits - 1)), integer(6));
      const Reg row = e_.at(past(next, counter), pair, stride);
      for (const Reg& line : {row, e_.at(row, stride)})
        e_.prefetch(line, e_.target.vector_bytes < kLineBytes ? 2 : 1);
    });
  }

  Reg vector_of(const Reg& row, int v) { return e_.at(row, integer(int64_t{v} * e_.lanes)); }

  // The addend may be `c` itself, and rows may repeat, so all of it is loaded before any store.
  void finish() {
    const Reg last = e_.op("sub", e_.reread(offsetof(Tile, columns), "i64"),
                           integer(int64_t{vectors_ - 1} * e_.lanes));
    e_.when(e_.is_set(e_.reread(offsetof(Tile, addend), "ptr")), [&] {
      const std::vector<Reg> rows = row_starts(offsetof(Tile, addend), offsetof(Tile, addend_row));
      for_sums(last, [&](int r, int v, const Reg& mask) {
        const Writer::Variable& sum = sums_[r * vectors_ + v];
        e_.set(sum, e_.op("fadd", e_.get(sum), e_.vector(vector_of(rows[r], v), mask)));
      });
    });
    const std::vector<Reg> rows = row_starts(offsetof(Tile, c), offsetof(Tile, c_row));
    for_sums(last, [&](int r, int v, const Reg& mask) {
      e_.store(vector_of(rows[r], v), e_.get(sums_[r * vectors_ + v]), mask);
    });
  }

  // Gives `body` each sum's row, vector and mask. The last vector of a row has `last` lanes.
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
  bool is_full_;
  int64_t element_bytes_;
  Reg depth_;
  std::vector<Writer::Variable> sums_;
  Writer::Variable b_;
  Writer::Variable a_offset_;  // within a row of `a`, in bytes, if its layout is Strided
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
  const Layout layout = indexed_ ? Layout::Indexed : Layout::Strided;
  for (int v = 0; v < widest; ++v) define(general_.at(v), name, kTileRows, v + 1, layout);
  for (int i = 0; i < std::ssize(short_); ++i) define(short_[i], name, 2 * i + 2, widest, layout);
  if (indexed_) return;
  for (int v = 0; v < widest; ++v)
    define(row_major_.at(v), "row_major_tile", kTileRows, v + 1, Layout::RowMajor);
  define(column_major_, "column_major_tile", kTileRows, widest, Layout::ColumnMajor);
}

}  // namespace tarry::cpu
