#include "cpu/ops/gemm/micro_kernels.h"

#include <bit>

#include "cpu/codegen/emit.h"
#include "cpu/ops/gemm/panel_reader.h"

namespace tarry::cpu::gemm {
namespace {

// With a panel's row and an element of `a`, they fill 15 of 16 registers or 29 of 32.
constexpr int kMostRows = 6;
// Decoding `b` takes registers too.
constexpr int kMostDecodingRows = 4;
// With fewer sums than this, each multiply-add would wait for the one before.
constexpr int kSumsInFlight = 4;

Reg i32(int64_t value) { return integer(value, "i32"); }

class TileEmitter {
 public:
  TileEmitter(RoutineEmitter& e, const TileKind& kind, int rows)
      : e_(e),
        kind_(kind),
        rows_(rows),
        vectors_(kind.vectors),
        chains_(kind.multiplier == Multiplier::Floats && rows * vectors_ < kSumsInFlight ? 2 : 1),
        element_(kind.multiplier <= Multiplier::BFloat16s ? "float" : "i32"),
        b_(e, kind.packing, kind.vectors),
        a_offset_(e.variable(integer(0))),
        column_sums_(e.variable(e.reread(offsetof(TileCall, column_sums), "ptr"))) {
    for (int r = 0; r < rows; ++r) {
      const Reg start = e.op("mul", e.number(offsetof(TileCall, a_row)), integer(r));
      a_rows_.push_back(e.opaque(b_.past(e.pointer(offsetof(TileCall, a)), start)));
    }
    for (int i = 0; i < chains_ * rows * vectors_; ++i) sums_.push_back(e.variable(zero(element_)));
  }

  void emit() {
    b_.for_panels([&](const Reg& memory) {
      memory_ = memory;
      e_.set(a_offset_, integer(0));
      kind_.scales_groups ? sum_scaled_groups() : sum_in_registers();
    });
  }

 private:
  Reg zero(std::string_view element) const { return {"zeroinitializer", element, e_.lanes}; }
  const Writer::Variable& sum(int r, int v, int chain = 0) const {
    return sums_[(chain * rows_ + r) * vectors_ + v];
  }
  Reg accumulates() { return e_.reread(offsetof(TileCall, accumulates), "i64"); }

  // Gives `body` each sum's row, vector and place in memory.
  void for_sums(const std::function<void(int, int, const Reg&)>& body) {
    const Reg stride = e_.reread(offsetof(TileCall, sums_row), "i64");
    Reg row = memory_;
    for (int r = 0; r < rows_; ++r, row = b_.past(row, stride)) {
      for (int v = 0; v < vectors_; ++v)
        body(r, v, b_.past(row, int64_t{v} * e_.target.vector_bytes));
    }
  }

  void sum_in_registers() {
    for (const Writer::Variable& each : sums_) e_.set(each, zero(element_));
    b_.for_groups([&](const Reg&) {
      if (kind_.multiplier == Multiplier::Floats) b_.load_decoding();
      steps();
    });
    const auto add_to_sum = [&](int r, int v, const Reg& x) {
      e_.set(sum(r, v), e_.op(element_ == "float" ? "fadd" : "add", e_.get(sum(r, v)), x));
    };
    if (chains_ > 1)
      for_sums([&](int r, int v, const Reg&) { add_to_sum(r, v, e_.get(sum(r, v, 1))); });
    e_.when(e_.compare("icmp ne", accumulates(), integer(0)), [&] {
      for_sums(
          [&](int r, int v, const Reg& at) { add_to_sum(r, v, e_.load(at, element_, e_.lanes)); });
    });
    for_sums([&](int r, int v, const Reg& at) { e_.store(at, e_.get(sum(r, v))); });
  }

  // The registers hold a group's integer sums, so the totals of floats stay in memory.
  void sum_scaled_groups() {
    e_.when(e_.compare("icmp eq", accumulates(), integer(0)),
            [&] { for_sums([&](int, int, const Reg& at) { e_.store(at, zero("float")); }); });
    b_.for_groups([&](const Reg& group) {
      start_from_zero_points(group);
      steps();
      std::vector<Reg> scales;
      for (int v = 0; v < vectors_; ++v) scales.push_back(b_.scales(v));
      for_sums([&](int r, int v, const Reg& at) {
        const Reg part = e_.cast("sitofp", e_.get(sum(r, v)), "float");
        e_.store(at, e_.intrinsic("fmuladd", {part, scales[v], e_.vector(at)}));
      });
    });
  }

  void write_column_sums() {
    const Reg padding = e_.cast("trunc", e_.reread(offsetof(TileCall, padding_sum), "i64"), "i32");
    const bool is_shorts = kind_.multiplier == Multiplier::Shorts;
    const Reg ones = e_.splat(i32(is_shorts ? 0x00010001 : 0x01010101), e_.lanes);
    for (int v = 0; v < vectors_; ++v)
      e_.set(sum(0, v), e_.splat(e_.op("sub", i32(0), padding), e_.lanes));
    b_.preview_steps(kVectorStep, [&] {
      for (int v = 0; v < vectors_; ++v) {
        std::vector<Reg> parts{b_.bytes(0, v), b_.bytes(1, v)};
        // Two nibbles still fit in a byte.
        if (kind_.packing == Packing::U4) parts = {e_.op("add", parts[0], parts[1])};
        for (const Reg& bytes : parts) {
          const Reg b = is_shorts ? joined(e_.op("add", split(every_other_byte(bytes, 0), "i16", 2),
                                                 split(every_other_byte(bytes, 1), "i16", 2)))
                                  : bytes;
          e_.set(sum(0, v), dot(e_.get(sum(0, v)), ones, b));
        }
      }
    });
    for (int v = 0; v < vectors_; ++v) e_.store(column_sums_at(v), e_.get(sum(0, v)));
  }

  Reg column_sums_at(int v) {
    return b_.past(e_.get(column_sums_), int64_t{v} * e_.target.vector_bytes);
  }

  // The sum of (a - za) (b - zb) is that of a b, less za times that of b, less zb times that of
  // (a - za). The terms can be far larger than their total, so they must cancel as integers.
  void start_from_zero_points(const Reg& group) {
    const Reg writes = e_.reread(offsetof(TileCall, writes_column_sums), "i64");
    e_.when(e_.compare("icmp ne", writes, integer(0)), [&] { write_column_sums(); });
    const Reg stride = e_.reread(offsetof(TileCall, group_sums_row), "i64");
    Reg place = e_.advance(e_.reread(offsetof(TileCall, group_sums), "ptr"), "i32", group);
    std::vector<Reg> totals;
    for (int r = 0; r < rows_; ++r, place = b_.past(place, stride)) {
      totals.push_back(e_.splat(e_.load(place, "i32", 1), e_.lanes));
      for (int v = 0; v < vectors_; ++v) e_.set(sum(r, v), totals[r]);
    }
    e_.when(b_.has(offsetof(TileCall, zeros)), [&] {
      const Reg offset = e_.cast("trunc", e_.reread(offsetof(TileCall, offset), "i64"), "i32");
      for (int v = 0; v < vectors_; ++v) {
        const Reg factor =
            e_.op("sub", e_.op("sub", i32(0), offset), e_.cast("fptosi", b_.zeros(v), "i32"));
        for (int r = 0; r < rows_; ++r) e_.set(sum(r, v), e_.op("mul", totals[r], factor));
      }
    });
    const Reg row_zeros = e_.reread(offsetof(TileCall, row_zeros), "ptr");
    for (int r = 0; r < rows_; ++r) {
      const Reg za = e_.splat(e_.load(b_.past(row_zeros, r * kWordBytes), "i32", 1), e_.lanes);
      for (int v = 0; v < vectors_; ++v) {
        const Reg term = e_.op("mul", za, e_.load(column_sums_at(v), "i32", e_.lanes));
        e_.set(sum(r, v), e_.op("sub", e_.get(sum(r, v)), term));
      }
    }
    e_.set(column_sums_, column_sums_at(vectors_));
  }

  void steps() {
    b_.for_steps(kVectorStep, [&] {
      step();
      const Reg next = integer(kVectorStep * kind_.a_element_bytes());
      e_.set(a_offset_, e_.opaque(e_.op("add", e_.get(a_offset_), next)));
    });
  }

  // Word `word` of the step in row `r` of `a`, in every lane.
  Reg a_word(int r, int word) {
    const Reg place = b_.past(b_.past(a_rows_[r], e_.get(a_offset_)), word * kWordBytes);
    return e_.splat(e_.load(place, kind_.multiplier == Multiplier::Floats ? "float" : "i32", 1),
                    e_.lanes);
  }

  // Multiplies one word from each row of `a` by one row of `b`.
  void multiply(int word, const std::function<Reg(int v)>& b_of) {
    std::vector<Reg> right;
    for (int v = 0; v < vectors_; ++v) right.push_back(b_of(v));
    for (int r = 0; r < rows_; ++r) {
      const Reg left = a_word(r, word);
      for (int v = 0; v < vectors_; ++v) {
        const Writer::Variable& total = sum(r, v, word % chains_);
        e_.set(total, dot(e_.get(total), left, right[v]));
      }
    }
    e_.keep_order();
  }

  void step() {
    const auto words = static_cast<int>(kVectorStep * kind_.a_element_bytes() / kWordBytes);
    for (int w = 0; w < words; ++w) {
      multiply(w, [&](int v) {
        switch (kind_.multiplier) {
          case Multiplier::Floats: return b_.floats(w, v);
          case Multiplier::BFloat16s: return b_.words(w, v);
          case Multiplier::Shorts: return every_other_byte(b_.bytes(w / 2, v), w % 2);
          default: return b_.bytes(w, v);
        }
      });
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
    switch (kind_.multiplier) {
      case Multiplier::Floats: return e_.intrinsic("fmuladd", {a, b, total});
      case Multiplier::BFloat16s:
        return e_.call(concat("llvm.x86.avx512bf16.dpbf16ps.", bits), total,
                       {total, split(a, "bfloat", 2), split(b, "bfloat", 2)});
      case Multiplier::Bytes:
        return e_.call(concat("llvm.x86.avx512.vpdpbusd.", bits), total,
                       {total, split(a, "i8", 4), split(b, "i8", 4)});
      case Multiplier::Nibbles: {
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
  const TileKind& kind_;
  int rows_;
  int vectors_;
  int chains_;  // independent sums for each element of the tile
  std::string_view element_;
  PanelReader b_;
  Writer::Variable a_offset_;     // within a row, in bytes
  Writer::Variable column_sums_;  // those of the current group
  std::vector<Reg> a_rows_;
  std::vector<Writer::Variable> sums_;
  Reg memory_;  // where the current panel's sums go
};

}  // namespace

int64_t TileKind::step() const {
  return is_amx(multiplier) ? kAmxRows * kWordBytes / a_element_bytes() : kVectorStep;
}

int64_t TileKind::a_element_bytes() const {
  switch (multiplier) {
    case Multiplier::Floats: return 4;
    case Multiplier::BFloat16s:
    case Multiplier::AmxBFloat16:
    case Multiplier::Shorts: return 2;
    default: return 1;
  }
}

int64_t TileKind::most_rows() const {
  if (is_amx(multiplier)) return int64_t{2} * kAmxRows;
  const bool decodes = multiplier == Multiplier::Floats && packing != Packing::F32;
  return decodes ? kMostDecodingRows : kMostRows;
}

void MicroKernels::emit(RoutineEmitter& e) {
  const bool amx = is_amx(kind.multiplier);
  heights_ = amx ? std::array{kAmxRows, 2 * kAmxRows, 0, 0} : std::array{1, 2, 4, kMostRows};
  for (size_t i = 0; i <= variant_for(kind.most_rows()); ++i) {
    const int rows = heights_[i];
    e.define(concat("gemm_tile", rows), variants_[i],
             [&] { amx ? emit_amx_tiles(e, kind, rows) : TileEmitter(e, kind, rows).emit(); });
  }
  if (!amx) return;
  e.define("amx_configure", configure_, [&] { emit_amx_configuration(e); });
  e.define("amx_release", release_, [&] { emit_amx_release(e); });
}

void Expander::emit(RoutineEmitter& e) {
  const int per_word = kind_.to == Packing::F32 ? 1 : 2;
  e.define("gemm_expand", run, [&] {
    PanelReader b(e, kind_.from, kind_.vectors);
    const auto word = [&](int k, int v) {
      if (per_word == 1) return b.floats(k, v);
      const Reg low =
          e.cast("zext", emit_sum_as(e, ir::DType::BF16, b.floats(k, v), e.target), "i32");
      const Reg high =
          e.cast("zext", emit_sum_as(e, ir::DType::BF16, b.floats(k + 1, v), e.target), "i32");
      return e.op("or", low, e.op("shl", high, i32(16)));
    };
    b.for_panels([&](const Reg& start) {
      const Writer::Variable to = e.variable(start);
      b.for_groups([&](const Reg&) {
        b.load_decoding();
        b.for_steps(kVectorStep, [&] {
          for (int k = 0; k < kVectorStep; k += per_word) {
            for (int v = 0; v < kind_.vectors; ++v) {
              e.store(e.get(to), word(k, v));
              e.set(to, b.past(e.get(to), e.target.vector_bytes));
            }
          }
        });
      });
    });
  });
}

}  // namespace tarry::cpu::gemm
