#include "cpu/ops/gemm/gemv.h"

#include <cstddef>

#include "cpu/codegen/emit.h"

namespace tarry::cpu {
namespace {

using GemvCall = GemvKernels::GemvCall;

// This many rows are read together, so that they share each load of `x` or `y`. They come from as
// many sections of the matrix, since the hardware prefetches a few long sequential reads best.
constexpr int kSections = 4;

class GemvEmitter {
 public:
  explicit GemvEmitter(RoutineEmitter& e)
      : e_(e),
        rows_(e.number(offsetof(GemvCall, rows))),
        columns_(e.number(offsetof(GemvCall, columns))) {}

  void dot_rows() {
    for_rows([&](const std::vector<Reg>& rows, const Reg& x, const Reg& y) {
      const std::vector<Writer::Variable> sums = e_.zeros(static_cast<int>(rows.size()));
      e_.for_vectors(columns_, [&](const Reg& j, const Reg& mask) {
        const Reg left = e_.vector(e_.at(x, j), mask);
        for (size_t r = 0; r < rows.size(); ++r)
          e_.accumulate(sums[r], left, widened(rows[r], j, mask));
      });
      for (size_t r = 0; r < rows.size(); ++r)
        e_.store(e_.at(y, rows[r]),
                 emit_horizontal(e_, ir::Prim::ReduceSum, e_.dtype, e_.get(sums[r])));
    });
  }

  void sum_rows() {
    for_rows([&](const std::vector<Reg>& rows, const Reg& x, const Reg& y) {
      std::vector<Reg> weights;
      for (const Reg& row : rows) weights.push_back(e_.broadcast(e_.at(x, row)));
      e_.for_vectors(columns_, [&](const Reg& j, const Reg& mask) {
        Reg sum = e_.op("fmul", weights[0], widened(rows[0], j, mask));
        for (size_t r = 1; r < rows.size(); ++r)
          sum = e_.intrinsic("fmuladd", {weights[r], widened(rows[r], j, mask), sum});
        e_.store(e_.at(y, j), e_.op("fadd", e_.vector(e_.at(y, j), mask), sum), mask);
      });
    });
  }

 private:
  using Body = std::function<void(const std::vector<Reg>& rows, const Reg& x, const Reg& y)>;

  // Gives `body` one row from each section at a time, and then the rows left over one by one.
  void for_rows(const Body& body) {
    const auto for_each_vector = [&](const std::vector<Reg>& rows) {
      e_.loop(integer(0), e_.number(offsetof(GemvCall, count)), 1, [&](const Reg& v) {
        body(rows,
             e_.at(e_.pointer(offsetof(GemvCall, x)), v, e_.number(offsetof(GemvCall, x_row))),
             e_.at(e_.pointer(offsetof(GemvCall, y)), v, e_.number(offsetof(GemvCall, y_row))));
      });
    };
    const Reg length = e_.op("udiv", rows_, integer(kSections));
    e_.loop(integer(0), length, 1, [&](const Reg& i) {
      std::vector<Reg> rows;
      for (int r = 0; r < kSections; ++r)
        rows.push_back(e_.op("add", i, e_.op("mul", length, integer(r))));
      for_each_vector(rows);
    });
    e_.loop(e_.op("mul", length, integer(kSections)), rows_, 1,
            [&](const Reg& i) { for_each_vector({i}); });
  }

  Reg widened(const Reg& row, const Reg& column, const Reg& mask) {
    const std::string_view element = element_of(e_.stored);
    const Reg start = e_.advance(e_.pointer(offsetof(GemvCall, matrix)), element,
                                 e_.op("mul", row, e_.number(offsetof(GemvCall, matrix_row))));
    const Reg x = e_.load(e_.advance(start, element, column), element, e_.lanes, mask);
    return emit_pointwise(e_, ir::Prim::Convert, e_.stored, e_.dtype, {x}, e_.target);
  }

  RoutineEmitter& e_;
  Reg rows_;
  Reg columns_;
};

}  // namespace

void GemvKernels::emit(RoutineEmitter& e) {
  e.define("gemv_dot_rows", dot_rows, [&] { GemvEmitter(e).dot_rows(); });
  e.define("gemv_sum_rows", sum_rows, [&] { GemvEmitter(e).sum_rows(); });
}

}  // namespace tarry::cpu
