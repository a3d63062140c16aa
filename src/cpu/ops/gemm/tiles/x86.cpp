// The multiplications of a vector tile on x86. Each loads a row of B's lanes, and multiplies it by
// one broadcast lane from each row of A.
#include <bit>

#include "cpu/ops/gemm/tiles/vector_tile.h"

namespace tarry::cpu::gemm {
namespace {

class X86Tile final : public VectorTile {
 public:
  using VectorTile::VectorTile;

 private:
  void multiply(int k) override {
    const int lanes = k * size_of(kernel_.a) / size_of(e_.dtype);
    for (int lane = 0; lane < lanes; ++lane) multiply_lane(lane);
    a_.finish_step(lanes);
  }

  void sum_columns(int /*k*/) override {
    const bool widens = is(Instruction::Pmaddwd);
    const Reg ones = e_.splat(integer(widens ? 0x00010001 : 0x01010101, "i32"), e_.lanes);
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
  }

  // Multiplies one lane from each row of A by the same range of K in B.
  void multiply_lane(int lane) {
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
    return e_.call(x86({"sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"}), zero("i32"),
                   {split(a, "i16", 2), split(b, "i16", 2)});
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
};

}  // namespace

void emit_x86_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape) {
  X86Tile(e, kernel, shape).emit();
}

}  // namespace tarry::cpu::gemm
