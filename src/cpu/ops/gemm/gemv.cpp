#include "cpu/ops/gemm/gemv.h"

#include <cstddef>
#include <utility>

#include "cpu/codegen/emit.h"

namespace tarry::cpu {
namespace {

using GemvCall = GemvKernels::GemvCall;

// This many rows are read together, so that they share each load of `x` or `y`. They come from as
// many sections of the matrix, since the hardware prefetches a few long sequential reads best.
constexpr int kSections = 4;
// This many vectors share each load of the matrix. With the rows, they fill sixteen registers.
constexpr int kVectors = 3;

class GemvEmitter {
 public:
  explicit GemvEmitter(RoutineEmitter& e)
      : e_(e),
        rows_(e.number(offsetof(GemvCall, rows))),
        columns_(e.number(offsetof(GemvCall, columns))) {}

  void dot_rows() {
    for_rows([&](const Regs& rows, const Regs& xs, const Regs& ys) {
      const std::vector<Writer::Variable> sums =
          e_.zeros(static_cast<int>(xs.size() * rows.size()));
      e_.for_vectors(columns_, [&](const Reg& j, const Reg& mask) {
        Regs lefts;
        for (const Reg& x : xs) lefts.push_back(e_.vector(e_.at(x, j), mask));
        for (size_t r = 0; r < rows.size(); ++r) {
          const Reg right = widened(rows[r], j, mask);
          for (size_t v = 0; v < xs.size(); ++v)
            e_.accumulate(sums[v * rows.size() + r], lefts[v], right);
        }
      });
      for (size_t v = 0; v < ys.size(); ++v) {
        Regs own;
        for (size_t r = 0; r < rows.size(); ++r) own.push_back(e_.get(sums[v * rows.size() + r]));
        const Regs totals = totals_of(std::move(own));
        for (size_t r = 0; r < rows.size(); ++r) e_.store(e_.at(ys[v], rows[r]), totals[r]);
      }
    });
  }

  void sum_rows() {
    for_rows([&](const Regs& rows, const Regs& xs, const Regs& ys) {
      Regs weights;
      for (const Reg& row : rows) {
        for (const Reg& x : xs) weights.push_back(e_.broadcast(e_.at(x, row)));
      }
      e_.for_vectors(columns_, [&](const Reg& j, const Reg& mask) {
        Regs sums(xs.size());
        for (size_t r = 0; r < rows.size(); ++r) {
          const Reg right = widened(rows[r], j, mask);
          for (size_t v = 0; v < xs.size(); ++v) {
            const Reg& weight = weights[r * xs.size() + v];
            sums[v] = r == 0 ? e_.op("fmul", weight, right)
                             : e_.intrinsic("fmuladd", {weight, right, sums[v]});
          }
        }
        // A vector may repeat, so all are loaded before any is stored.
        for (size_t v = 0; v < ys.size(); ++v)
          sums[v] = e_.op("fadd", e_.vector(e_.at(ys[v], j), mask), sums[v]);
        for (size_t v = 0; v < ys.size(); ++v) e_.store(e_.at(ys[v], j), sums[v], mask);
      });
    });
  }

 private:
  using Regs = std::vector<Reg>;
  using Body = std::function<void(const Regs& rows, const Regs& xs, const Regs& ys)>;

  // The sum of each vector's lanes. Each round adds the halves of every sum, and so lets two
  // registers become one.
  Regs totals_of(Regs parts) {
    for (int width = e_.lanes; width > 1; width /= 2) {
      Regs next;
      for (size_t i = 0; i < parts.size(); i += 2) {
        const size_t count = std::min<size_t>(parts.size() - i, 2);
        const auto half = [&](int start) {
          std::vector<int> picks;
          for (int lane = 0; std::cmp_less(lane, count * parts[i].lanes); ++lane) {
            if (lane % width < width / 2) picks.push_back(lane + start);
          }
          const Reg& second = parts[i + count - 1];
          return picks.size() > 1 ? e_.shuffle(parts[i], second, picks)
                                  : lane_of(parts[i], picks[0]);
        };
        const Reg low = half(0);
        next.push_back(e_.op("fadd", low, half(width / 2)));
      }
      parts = std::move(next);
    }
    Regs totals;
    for (const Reg& part : parts) {
      for (int lane = 0; lane < part.lanes; ++lane) totals.push_back(lane_of(part, lane));
    }
    return totals;
  }

  Reg lane_of(const Reg& x, int lane) {
    return x.lanes == 1 ? x : e_.assign(x.element, 1, "extractelement ", x.typed(), ", i32 ", lane);
  }

  // Gives `body` the vectors `kVectors` at a time. If two are left, the last of them repeats.
  void for_vectors(const Regs& rows, const Body& body) {
    const Reg count = e_.number(offsetof(GemvCall, count));
    const Reg last = e_.op("sub", count, integer(1));
    const auto call = [&](const Reg& first, int vectors) {
      Regs xs;
      Regs ys;
      for (int i = 0; i < vectors; ++i) {
        const Reg v = e_.intrinsic("smin", {e_.op("add", first, integer(i)), last});
        xs.push_back(
            e_.at(e_.pointer(offsetof(GemvCall, x)), v, e_.number(offsetof(GemvCall, x_row))));
        ys.push_back(
            e_.at(e_.pointer(offsetof(GemvCall, y)), v, e_.number(offsetof(GemvCall, y_row))));
      }
      body(rows, xs, ys);
    };
    if (rows.size() == 1) return e_.loop(integer(0), count, 1, [&](const Reg& v) { call(v, 1); });
    e_.loop(integer(0), last, kVectors, [&](const Reg& v) { call(v, kVectors); });
    e_.when(e_.compare("icmp eq", e_.op("urem", count, integer(kVectors)), integer(1)),
            [&] { call(last, 1); });
  }

  // Gives `body` one row from each section at a time, and then the rows left over one by one.
  void for_rows(const Body& body) {
    const Reg length = e_.op("udiv", rows_, integer(kSections));
    e_.loop(integer(0), length, 1, [&](const Reg& i) {
      std::vector<Reg> rows;
      for (int r = 0; r < kSections; ++r)
        rows.push_back(e_.op("add", i, e_.op("mul", length, integer(r))));
      for_vectors(rows, body);
    });
    e_.loop(e_.op("mul", length, integer(kSections)), rows_, 1,
            [&](const Reg& i) { for_vectors({i}, body); });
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
