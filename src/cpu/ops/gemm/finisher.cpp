#include "cpu/ops/gemm/finisher.h"

#include <cstddef>

#include "cpu/codegen/emit.h"

namespace tarry::cpu::gemm {
namespace {

using FinishCall = Finisher::FinishCall;

class RowFinisher {
 public:
  RowFinisher(RoutineEmitter& e, Accumulators kind, const Reg& i)
      : e_(e),
        kind_(kind),
        stored_(element_of(e.stored)),
        c_(row_of(offsetof(FinishCall, c), i)),
        result_(row_of(offsetof(FinishCall, result), i)),
        bias_(row_of(offsetof(FinishCall, bias), i)) {
    if (kind == Accumulators::Floats) return;
    const auto term = [&](size_t member, std::string_view element) {
      const Reg bytes = e.op("add", e.op("mul", i, integer(sizeof(RowTerms))),
                             integer(static_cast<int64_t>(member)));
      const Reg place = e.advance(e.pointer(offsetof(FinishCall, row_terms)), "i8", bytes);
      return e.splat(e.load(place, element, 1), e.lanes);
    };
    scale_ = term(offsetof(RowTerms, scale), "float");
    zero_ = term(offsetof(RowTerms, zero), "i32");
    total_ = term(offsetof(RowTerms, total), "i32");
  }

  void emit() {
    e_.for_vectors(e_.number(offsetof(FinishCall, columns)), [&](const Reg& j, const Reg& mask) {
      const Reg value =
          ir::is_integer(e_.stored) ? exact_sum(j) : with_bias(scaled(j, mask), j, mask);
      e_.store(e_.advance(result_, stored_, j), value, mask);
    });
  }

 private:
  // Row `i` of the ByteMatrix at this offset in the call.
  Reg row_of(size_t matrix, const Reg& i) {
    const Reg stride = e_.number(matrix + offsetof(ByteMatrix<std::byte>, row));
    return e_.past(e_.pointer(matrix), e_.op("mul", i, stride));
  }
  // Panels, and the accumulators of integers, are padded to whole vectors and need no mask.
  Reg load(const Reg& row, const Reg& j, std::string_view element) {
    return e_.load(e_.advance(row, element, j), element, e_.lanes);
  }
  Reg of_column(size_t member, const Reg& j, std::string_view element) {
    return load(e_.pointer(member), j, element);
  }
  Reg has(size_t member) { return e_.is_set(e_.pointer(member)); }

  // The sum of (a - za) (b - zb) is that of a b, less za times that of b, less zb times that of
  // (a - za). The terms may wrap around, which does no harm to a total that fits.
  Reg exact_sum(const Reg& j) {
    const Reg correction =
        e_.op("mul", zero_, of_column(offsetof(FinishCall, column_sums), j, "i32"));
    const Writer::Variable sum = e_.variable(e_.op("sub", load(c_, j, "i32"), correction));
    const auto subtract = [&](const Reg& zero) {
      e_.set(sum, e_.op("sub", e_.get(sum), e_.op("mul", total_, zero)));
    };
    const Reg offset = e_.number(offsetof(FinishCall, offset));
    e_.when(e_.compare("icmp ne", offset, integer(0)),
            [&] { subtract(e_.cast("trunc", offset, "i32")); });
    e_.when(has(offsetof(FinishCall, zeros)), [&] {
      subtract(e_.cast("fptosi", of_column(offsetof(FinishCall, zeros), j, "float"), "i32"));
    });
    return e_.get(sum);
  }

  Reg scaled(const Reg& j, const Reg& mask) {
    if (kind_ == Accumulators::Floats) return e_.vector(e_.at(c_, j), mask);
    if (kind_ == Accumulators::ScaledGroups) return e_.op("fmul", load(c_, j, "float"), scale_);
    const Writer::Variable x =
        e_.variable(e_.op("fmul", e_.cast("sitofp", exact_sum(j), "float"), scale_));
    e_.when(has(offsetof(FinishCall, scales)), [&] {
      e_.set(x, e_.op("fmul", e_.get(x), of_column(offsetof(FinishCall, scales), j, "float")));
    });
    return e_.get(x);
  }

  Reg with_bias(const Reg& sum, const Reg& j, const Reg& mask) {
    const Writer::Variable x = e_.variable(sum);
    const auto add = [&](const Reg& bias) {
      e_.set(x,
             e_.op("fadd", sum,
                   emit_pointwise(e_, ir::Prim::Convert, e_.stored, e_.dtype, {bias}, e_.target)));
    };
    e_.when(has(offsetof(FinishCall, bias)), [&] {
      const Reg is_scalar = e_.number(offsetof(FinishCall, bias_is_scalar));
      e_.when(e_.compare("icmp eq", is_scalar, integer(0)),
              [&] { add(e_.load(e_.advance(bias_, stored_, j), stored_, e_.lanes, mask)); });
      e_.when(e_.compare("icmp ne", is_scalar, integer(0)),
              [&] { add(e_.splat(e_.load(bias_, stored_, 1), e_.lanes)); });
    });
    return is_half(e_.stored) ? emit_sum_as(e_, e_.stored, e_.get(x), e_.target) : e_.get(x);
  }

  RoutineEmitter& e_;
  Accumulators kind_;
  std::string_view stored_;
  Reg c_, result_, bias_;
  Reg scale_, zero_, total_;
};

}  // namespace

void Finisher::emit(RoutineEmitter& e) {
  e.define("gemm_finish", run, [&] {
    e.loop(integer(0), e.number(offsetof(FinishCall, rows)), 1,
           [&](const Reg& i) { RowFinisher(e, kind_, i).emit(); });
  });
}

}  // namespace tarry::cpu::gemm
