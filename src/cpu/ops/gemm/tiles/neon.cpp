// The multiplications of a vector tile on Arm. A broadcast there takes a slot in the pipes that
// multiply. So each row of A is loaded as a vector, and an instruction names one of its lanes, or
// for the matrix instructions takes it whole. Six such vectors, 24 accumulators and two vectors of
// B fill the registers.
#include "cpu/codegen/emit.h"
#include "cpu/ops/gemm/tiles/vector_tile.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu::gemm {
namespace {

using enum Instruction;

constexpr int kVectorBytes = 16;
// One instruction loads this many adjacent vectors.
constexpr int kLoadedTogether = 2;

class NeonTile final : public VectorTile {
 public:
  using VectorTile::VectorTile;

 private:
  // A vector of A for each row, or for each pair of rows.
  using Rows = std::vector<Reg>;

  int together() const { return kernel_.rows_at_once(); }
  int k_in_vector() const { return kVectorBytes / size_of(kernel_.a) / together(); }
  // How much of K one instruction takes.
  int k_at_once() const { return is(Fma) || is(Smlal) ? 1 : 4 * together() / size_of(kernel_.a); }

  void multiply(int k) override {
    const int lanes = k * size_of(kernel_.a) * together() / size_of(e_.dtype);
    if (shape_.a != Addressing::Contiguous || k < k_in_vector()) {
      for (int i = 0; i < k; ++i) multiply_element(i);
    } else {
      for (int first = 0; first < k; first += k_in_vector())
        multiply_vectors(load_rows(first / k_in_vector() * e_.lanes), first);
    }
    a_.finish_step(lanes);
  }

  void sum_columns(int k) override {
    const Reg ones = e_.splat(integer(is(Smlal) ? 0x00010001 : 0x01010101, "i32"), e_.lanes);
    for (int first = 0; first < k; first += k_in_vector()) multiply_vectors({ones}, first);
  }

  // A matrix instruction's accumulator has two columns of one row, and then those of the next row.
  void swap_layout(int rows) override {
    for (int r = 0; r < rows && together() > 1; r += 2) {
      for (int v = 0; v < vectors_; ++v) {
        const Reg second = e_.get(sum(r + 1, v));
        const Reg first = e_.in_order(e_.get(sum(r, v)));
        // In this order, the low halves can be joined in place.
        e_.set(sum(r + 1, v), e_.in_order(e_.shuffle(first, second, {2, 3, 6, 7})));
        e_.set(sum(r, v), e_.in_order(e_.shuffle(first, e_.in_order(second), {0, 1, 4, 5})));
      }
    }
  }

  Rows load_rows(int lane) {
    const std::vector<Reg> places = a_.addresses(lane);
    Rows rows;
    for (int r = 0; r < rows_; r += together()) {
      // LLVM names a lane in `bfdot` only if it cannot see the vector as anything but bfloat16.
      rows.push_back(
          is(Bfdot) ? e_.intrinsic("arithmetic.fence", {e_.load(places[r], "bfloat", 2 * e_.lanes)})
                    : e_.opaque(e_.load(places[r], element_, e_.lanes)));
    }
    return rows;
  }

  // For floats that are not adjacent along K. Each goes into the first lane of a register.
  void multiply_element(int k) {
    std::vector<Reg> b;
    for (int v = 0; v < vectors_; ++v) b.push_back(b_.floats(k, v));
    const std::vector<Reg> places = a_.addresses(k);
    for (int r = 0; r < rows_; ++r) {
      const Reg x = e_.load(places[r], element_, 1);
      const Reg a = e_.opaque(e_.assign(element_, e_.lanes, "insertelement ", zero(element_).type(),
                                        " poison, ", x.typed(), ", i32 0"));
      for (int v = 0; v < vectors_; ++v) accumulate(sum(r, v, k % chains_), b[v], a, 0);
    }
    e_.keep_order();
  }

  // Multiplies vectors of A by the same range of K in B, which starts at `first` within the step.
  void multiply_vectors(const Rows& a, int first) {
    // All the parts of a lane of B come in turn, so that it is loaded once.
    const int k_in_lane = std::min(kernel_.kr, k_in_vector());
    const bool decodes = k_in_lane > k_at_once();
    for (int lane = 0; lane < k_in_vector(); lane += k_in_lane) {
      for (int v = 0; v < vectors_ * together(); ++v) {
        for (int k = lane; k < lane + k_in_lane;) {
          for (const Reg& b : b_vectors(first + k, v)) {
            for (int i = 0; i < std::ssize(a); ++i) {
              accumulate(sum(i * together() + v % together(), v / together(), k % chains_), b, a[i],
                         k / k_at_once());
            }
            k += k_at_once();
          }
        }
        if (decodes || (v + 1) % kLoadedTogether == 0) e_.keep_order();
      }
    }
  }

  // B's operands for the next instructions along K, from `k` on: as many as are decoded together.
  std::vector<Reg> b_vectors(int k, int v) {
    if (is(Fma)) return {b_.floats(k, v)};
    if (is_float(kernel_.a)) return {b_.lanes(k / k_at_once(), v)};
    if (!is(Smlal)) return {b_.bytes(k / k_at_once(), v)};
    std::vector<int> by_k;
    for (int i = 0; i < kVectorBytes; ++i) by_k.push_back(i % 4 * 4 + i / 4);
    const Reg bytes = e_.reinterpret(b_.bytes(k / 4, v), "i8", kVectorBytes);
    const Reg sorted = e_.opaque(e_.shuffle(bytes, bytes, by_k));
    std::vector<Reg> parts;
    for (const int half : {0, 8}) {
      const Reg shorts = e_.opaque(e_.cast("sext", e_.shuffle(sorted, sorted, half, 8), "i16"));
      for (const int quarter : {0, 4}) parts.push_back(e_.shuffle(shorts, shorts, quarter, 4));
    }
    return parts;
  }

  // Lane `lane` in every lane, where a lane is this many of the elements of `x`.
  Reg repeated(const Reg& x, int lane, int elements = 1) {
    std::vector<int> picks;
    for (int i = 0; i < e_.lanes * elements; ++i) picks.push_back(lane * elements + i % elements);
    return e_.shuffle(x, x, picks);
  }

  // total += b times lane `lane` of `a`
  void accumulate(const Writer::Variable& total, const Reg& b, const Reg& a, int lane) {
    const Reg old = e_.get(total);
    const auto call = [&](std::string_view name, std::string_view element, const Reg& x,
                          const Reg& y) {
      const int count = kVectorBytes / size_of(kernel_.a);
      const Reg left = e_.reinterpret(x, element, count);
      return e_.call(concat("llvm.aarch64.neon.", name), old,
                     {old, left, e_.reinterpret(y, element, count)});
    };
    const auto product = [&] {
      switch (kernel_.instruction) {
        case Bfmmla: return call("bfmmla", "bfloat", a, b);
        case Smmla: return call("smmla.v4i32.v16i8", "i8", a, b);
        case Bfdot: return call("bfdot.v4f32.v8bf16", "bfloat", b, repeated(a, lane, 2));
        case Sdot: return call("sdot.v4i32.v16i8", "i8", b, repeated(a, lane));
        case Smlal: {
          constexpr std::array kStagedOrder{0, 2, 1, 3, 4, 6, 5, 7};
          const Reg factor = repeated(e_.reinterpret(a, "i16", 8), kStagedOrder.at(lane));
          return e_.op("add", old, e_.call("llvm.aarch64.neon.smull.v4i32", old, {b, factor}));
        }
        default: return e_.intrinsic("fma", {b, repeated(a, lane), old});
      }
    };
    e_.set(total, e_.opaque(product()));
  }
};

}  // namespace

void emit_neon_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape) {
  NeonTile(e, kernel, shape).emit();
}

}  // namespace tarry::cpu::gemm
