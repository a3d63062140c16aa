// Emits the micro-kernels whose accumulators are in vector registers. Each step along K loads a row
// of B's lanes, and multiplies it by one broadcast lane from each row of A.
#include <bit>

#include "cpu/codegen/emit.h"
#include "cpu/ops/gemm/panel_reader.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu::gemm {
namespace {

// With fewer accumulators than this, each multiply-add would wait for the one before.
constexpr int kAccumulatorsInFlight = 4;

Reg i32(int64_t value) { return integer(value, "i32"); }

// A tile of any shape may have fewer rows than its code. The spare rows then repeat the last real
// one, and store the same results to the same place.
Reg row_number(RoutineEmitter& e, const TileShape& shape, int r) {
  if (shape.a == Addressing::Contiguous || r == 0) return integer(r);
  const Reg last = e.op("sub", e.reread(offsetof(TileCall, rows), "i64"), integer(1));
  return e.intrinsic("smin", {integer(r), last});
}

// Walks along K through a tile's rows of A.
class RowReader {
 public:
  RowReader(RoutineEmitter& e, const TileShape& shape)
      : e_(e), addressing_(shape.a), position_(e.variable(integer(0))) {
    const Reg a = e.pointer(offsetof(TileCall, a));
    for (int r = 0; r < shape.rows; ++r) {
      const Reg row = row_number(e, shape, r);
      rows_.push_back(
          e.opaque(addressing_ == Addressing::Indexed
                       ? e.at(a, e.entry(e.pointer(offsetof(TileCall, row_offsets)), row))
                       : e.past(a, e.op("mul", row, e.number(offsetof(TileCall, a_row))))));
    }
  }

  void rewind() {
    e_.set(position_, addressing_ == Addressing::Indexed ? e_.number(offsetof(TileCall, k_offsets))
                                                         : integer(0));
  }

  // Where lane `lane` of the current step lies in each row. A step takes its lanes in order.
  std::vector<Reg> addresses(int lane) {
    const Reg position = e_.get(position_);
    const Reg index = addressing_ == Addressing::Indexed ? indexed(lane) : Reg();
    std::vector<Reg> all = rows_;
    for (Reg& row : all) {
      row = index ? e_.at(row, index)
                  : e_.at(e_.past(row, position),
                          integer(addressing_ == Addressing::Contiguous ? lane : 0));
    }
    if (addressing_ == Addressing::Strided) move(e_.number(offsetof(TileCall, a_step)));
    return all;
  }

  void finish_step(int lanes) {
    if (addressing_ == Addressing::Strided) return;
    move(integer(lanes * (addressing_ == Addressing::Indexed ? int64_t{sizeof(int64_t)}
                                                             : size_of(e_.dtype))));
  }

  // With vectors narrower than a cache line, the next tile's rows go only as far as L2. Such tiles
  // reread their own rows so often that they cannot afford to have them evicted from L1.
  void prefetch_next_tile() {
    if (addressing_ == Addressing::Indexed) {
      // The next tile's rows usually start just after this one's last.
      for (int lane = 0; lane < kUnrolledK; lane += 2)
        e_.prefetch(e_.past(e_.at(rows_.back(), indexed(lane)), kCacheLineBytes));
      return;
    }
    const Reg distance = e_.reread(offsetof(TileCall, next_a), "i64");
    e_.when(e_.compare("icmp ne", distance, integer(0)), [&] {
      const Reg ahead = e_.opaque(e_.op("add", e_.get(position_), distance));
      for (const Reg& row : rows_)
        e_.prefetch(e_.past(row, ahead), e_.target.vector_bytes < kCacheLineBytes ? 2 : 1);
    });
  }

 private:
  Reg indexed(int lane) {
    return e_.entry(e_.cast("inttoptr", e_.get(position_), "ptr"), integer(lane));
  }
  void move(const Reg& bytes) {
    e_.set(position_, e_.opaque(e_.op("add", e_.get(position_), bytes)));
  }

  RoutineEmitter& e_;
  Addressing addressing_;
  // In bytes from the start of a row, or if A is indexed, the address of an offset in its table.
  Writer::Variable position_;
  std::vector<Reg> rows_;
};

class TileEmitter {
 public:
  TileEmitter(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape)
      : e_(e),
        kernel_(kernel),
        shape_(shape),
        rows_(shape.rows),
        vectors_(shape.vectors),
        chains_(chains_for(kernel, rows_, vectors_ / shape.panels)),
        element_(element_of(kernel.accumulator())),
        a_(e, shape),
        b_(e, kernel, shape),
        column_sums_(e.variable(e.reread(offsetof(TileCall, column_sums), "ptr"))) {
    for (int i = 0; i < chains_ * rows_ * vectors_; ++i)
      accumulators_.push_back(e.variable(zero(element_)));
  }

  void emit() {
    b_.for_panels([&](const Reg& c) {
      c_ = c;
      a_.rewind();
      shape_.scales_groups ? sum_scaled_groups() : sum_in_registers();
    });
  }

 private:
  // Gets an accumulator's row and vector, its place in C, and the mask of its lanes that are in C.
  using Visit = std::function<void(int r, int v, const Reg& at, const Reg& mask)>;

  bool is(Instruction instruction) const { return kernel_.instruction == instruction; }
  Reg zero(std::string_view element) const { return {"zeroinitializer", element, e_.lanes}; }
  const Writer::Variable& sum(int r, int v, int chain = 0) const {
    return accumulators_[(chain * rows_ + r) * vectors_ + v];
  }
  Reg accumulates() { return e_.reread(offsetof(TileCall, accumulates), "i64"); }

  void for_accumulators(const Visit& visit, bool masks = true) {
    const Reg stride = e_.reread(offsetof(TileCall, c_row), "i64");
    std::vector<Reg> rows;
    for (int r = 0; r < rows_; ++r)
      rows.push_back(e_.past(c_, e_.op("mul", row_number(e_, shape_, r), stride)));
    const auto visit_vectors = [&](int first, int end, const Reg& mask) {
      for (int r = 0; r < rows_; ++r) {
        for (int v = first; v < end; ++v)
          visit(r, v, e_.at(rows[r], integer(int64_t{v} * e_.lanes)), mask);
      }
    };
    if (!masks || !kernel_.takes_any_shape()) return visit_vectors(0, vectors_, {});
    visit_vectors(0, vectors_ - 1, {});
    const Reg last = e_.op("sub", e_.reread(offsetof(TileCall, columns), "i64"),
                           integer(int64_t{vectors_ - 1} * e_.lanes));
    e_.with_mask(last, [&](const Reg& mask) { visit_vectors(vectors_ - 1, vectors_, mask); });
  }

  void sum_in_registers() {
    // C may be the result itself, in memory. It is needed only at the end, by when it has arrived.
    if (kernel_.takes_any_shape()) {
      const auto prefetch = [&](int, int v, const Reg& at, const Reg&) {
        if (int64_t{v} * e_.target.vector_bytes % kCacheLineBytes == 0) e_.prefetch(at);
      };
      for_accumulators(prefetch, false);
    }
    for (const Writer::Variable& each : accumulators_) e_.set(each, zero(element_));
    b_.for_groups(
        [&](const Reg&) { is(Instruction::Fma) ? b_.with_decoding([&] { steps(); }) : steps(); });
    const auto add_to_sum = [&](int r, int v, const Reg& x) {
      e_.set(sum(r, v), e_.op(element_ == "i32" ? "add" : "fadd", e_.get(sum(r, v)), x));
    };
    for (int v = 0; v < vectors_ && chains_ > 1; ++v) add_to_sum(0, v, e_.get(sum(0, v, 1)));
    // Rows may repeat, so all of C is loaded before any of it is stored.
    e_.when(e_.compare("icmp ne", accumulates(), integer(0)), [&] {
      for_accumulators([&](int r, int v, const Reg& at, const Reg& mask) {
        add_to_sum(r, v, e_.load(at, element_, e_.lanes, mask));
      });
    });
    for_accumulators([&](int r, int v, const Reg& at, const Reg& mask) {
      e_.store(at, e_.get(sum(r, v)), mask);
    });
  }

  // The registers hold a group's integer sums, so the totals of floats stay in memory.
  void sum_scaled_groups() {
    e_.when(e_.compare("icmp eq", accumulates(), integer(0)), [&] {
      for_accumulators([&](int, int, const Reg& at, const Reg&) { e_.store(at, zero("float")); });
    });
    b_.for_groups([&](const Reg& group) {
      start_from_zero_points(group);
      steps();
      std::vector<Reg> scales;
      for (int v = 0; v < vectors_; ++v) scales.push_back(b_.scales(v));
      for_accumulators([&](int r, int v, const Reg& at, const Reg&) {
        const Reg part = e_.cast("sitofp", e_.get(sum(r, v)), "float");
        e_.store(at, e_.intrinsic("fmuladd", {part, scales[v], e_.vector(at)}));
      });
    });
  }

  void write_column_sums() {
    const Reg padding = e_.cast("trunc", e_.reread(offsetof(TileCall, padding_sum), "i64"), "i32");
    const bool widens = is(Instruction::Pmaddwd);
    const Reg ones = e_.splat(i32(widens ? 0x00010001 : 0x01010101), e_.lanes);
    for (int v = 0; v < vectors_; ++v)
      e_.set(sum(0, v), e_.splat(e_.op("sub", i32(0), padding), e_.lanes));
    b_.preview_steps([&] {
      for (int v = 0; v < vectors_; ++v) {
        std::vector<Reg> parts{b_.bytes(0, v), b_.bytes(1, v)};
        // Two nibbles still fit in a byte.
        if (kernel_.b == Packing::U4) parts = {e_.op("add", parts[0], parts[1])};
        for (const Reg& bytes : parts) {
          const Reg b = widens ? joined(e_.op("add", split(every_other_byte(bytes, 0), "i16", 2),
                                              split(every_other_byte(bytes, 1), "i16", 2)))
                               : bytes;
          e_.set(sum(0, v), dot(e_.get(sum(0, v)), ones, b));
        }
      }
    });
    for (int v = 0; v < vectors_; ++v) e_.store(column_sums_at(v), e_.get(sum(0, v)));
  }

  Reg column_sums_at(int v) {
    return e_.past(e_.get(column_sums_), int64_t{v} * e_.target.vector_bytes);
  }

  // The sum of (a - za) (b - zb) is that of a b, less za times that of b, less zb times that of
  // (a - za). The terms can be far larger than their total, so they must cancel as integers.
  void start_from_zero_points(const Reg& group) {
    const Reg writes = e_.reread(offsetof(TileCall, writes_column_sums), "i64");
    e_.when(e_.compare("icmp ne", writes, integer(0)), [&] { write_column_sums(); });
    const Reg stride = e_.reread(offsetof(TileCall, group_sums_row), "i64");
    Reg place = e_.advance(e_.reread(offsetof(TileCall, group_sums), "ptr"), "i32", group);
    std::vector<Reg> totals;
    for (int r = 0; r < rows_; ++r, place = e_.past(place, stride)) {
      totals.push_back(e_.splat(e_.load(place, "i32", 1), e_.lanes));
      for (int v = 0; v < vectors_; ++v) e_.set(sum(r, v), totals[r]);
    }
    e_.when(b_.has(offsetof(TileCall, zeros)), [&] {
      const Reg offset = e_.cast("trunc", e_.reread(offsetof(TileCall, offset), "i64"), "i32");
      for (int v = 0; v < vectors_; ++v) {
        const Reg factor = e_.op("sub", e_.op("sub", i32(0), offset), b_.byte_zeros(v));
        for (int r = 0; r < rows_; ++r) e_.set(sum(r, v), e_.op("mul", totals[r], factor));
      }
    });
    const Reg row_zeros = e_.reread(offsetof(TileCall, row_zeros), "ptr");
    for (int r = 0; r < rows_; ++r) {
      const Reg za = e_.splat(e_.load(e_.past(row_zeros, r * kParameterBytes), "i32", 1), e_.lanes);
      for (int v = 0; v < vectors_; ++v) {
        const Reg term = e_.op("mul", za, e_.load(column_sums_at(v), "i32", e_.lanes));
        e_.set(sum(r, v), e_.op("sub", e_.get(sum(r, v)), term));
      }
    }
    e_.set(column_sums_, column_sums_at(vectors_));
  }

  void steps() {
    b_.for_steps([&](int count) {
      if (kernel_.takes_any_shape() && count > 1) a_.prefetch_next_tile();
      const int lanes = count * size_of(kernel_.a) / size_of(e_.dtype);
      for (int lane = 0; lane < lanes; ++lane) multiply(lane);
      a_.finish_step(lanes);
    });
  }

  // Multiplies one lane from each row of A by the same range of K in B.
  void multiply(int lane) {
    // Only several rows need all of B's vectors in registers at once.
    std::vector<Reg> b;
    for (int v = 0; v < vectors_ && rows_ > 1; ++v) b.push_back(b_vector(lane, v));
    const std::vector<Reg> places = a_.addresses(lane);
    for (int r = 0; r < rows_; ++r) {
      const Reg a =
          e_.splat(e_.load(places[r], is(Instruction::Fma) ? element_ : "i32", 1), e_.lanes);
      for (int v = 0; v < vectors_; ++v) {
        const Writer::Variable& total = sum(r, v, lane % chains_);
        e_.set(total, dot(e_.get(total), a, rows_ > 1 ? b[v] : b_vector(lane, v)));
      }
    }
    e_.keep_order();
  }

  Reg b_vector(int lane, int v) {
    switch (kernel_.instruction) {
      case Instruction::Fma: return b_.floats(lane, v);
      case Instruction::Dpbf16ps: return b_.lanes(lane, v);
      case Instruction::Pmaddwd: return every_other_byte(b_.bytes(lane / 2, v), lane % 2);
      default: return b_.bytes(lane, v);
    }
  }

  // Bytes `first` and `first` + 2 of each lane, sign-extended to fill it.
  Reg every_other_byte(const Reg& bytes, int first) {
    const Reg eight = integer(8, "i16");
    const Reg shorts = split(bytes, "i16", 2);
    return joined(e_.op("ashr", first == 0 ? e_.op("shl", shorts, eight) : shorts, eight));
  }

  Reg split(const Reg& x, std::string_view element, int parts) {
    return e_.reinterpret(x, element, e_.lanes * parts);
  }
  Reg joined(const Reg& x) { return e_.reinterpret(x, "i32", e_.lanes); }

  // An x86 instruction has an intrinsic for each width: of 16, 32 and 64 bytes.
  std::string x86(const std::array<std::string_view, 3>& names) const {
    return concat("llvm.x86.", names.at(std::countr_zero(static_cast<unsigned>(e_.lanes)) - 2));
  }

  Reg dot_shorts(const Reg& a, const Reg& b) {
    if (e_.target.is_x86) {
      return e_.call(x86({"sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"}), zero("i32"),
                     {split(a, "i16", 2), split(b, "i16", 2)});
    }
    const auto high = [&](const Reg& x) { return e_.op("ashr", x, i32(16)); };
    const auto low = [&](const Reg& x) { return high(e_.op("shl", x, i32(16))); };
    const Reg lows = e_.op("mul", low(a), low(b));
    return e_.op("add", lows, e_.op("mul", high(a), high(b)));
  }

  // `total`, plus the dot product of each lane of `a` with that of `b`.
  Reg dot(const Reg& total, const Reg& a, const Reg& b) {
    const int bits = 8 * e_.target.vector_bytes;
    switch (kernel_.instruction) {
      case Instruction::Fma: return e_.intrinsic("fmuladd", {a, b, total});
      case Instruction::Dpbf16ps:
        return e_.call(concat("llvm.x86.avx512bf16.dpbf16ps.", bits), total,
                       {total, split(a, "bfloat", 2), split(b, "bfloat", 2)});
      case Instruction::Vnni:
        return e_.call(concat("llvm.x86.avx512.vpdpbusd.", bits), total,
                       {total, split(a, "i8", 4), split(b, "i8", 4)});
      case Instruction::Pmaddubsw: {
        const Reg ones = e_.splat(integer(1, "i16"), 2 * e_.lanes);
        const Reg pairs =
            e_.call(x86({"ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"}),
                    ones, {split(a, "i8", 4), split(b, "i8", 4)});
        return e_.opaque(e_.op("add", total, dot_shorts(pairs, ones)));
      }
      default: return e_.opaque(e_.op("add", total, dot_shorts(a, b)));
    }
  }

  RoutineEmitter& e_;
  const KernelDescriptor& kernel_;
  const TileShape& shape_;
  int rows_;
  int vectors_;
  int chains_;  // independent accumulators for each element of the tile
  std::string_view element_;
  RowReader a_;
  PanelReader b_;
  Writer::Variable column_sums_;  // of the current group
  std::vector<Writer::Variable> accumulators_;
  Reg c_;  // the current panel's part
};

}  // namespace

// The other kernels hide the latency of a lone row by taking several panels.
int chains_for(const KernelDescriptor& kernel, int rows, int vectors_in_panel) {
  return kernel.takes_any_shape() && rows == 1 && vectors_in_panel < kAccumulatorsInFlight ? 2 : 1;
}

void emit_vector_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape) {
  TileEmitter(e, kernel, shape).emit();
}

}  // namespace tarry::cpu::gemm
