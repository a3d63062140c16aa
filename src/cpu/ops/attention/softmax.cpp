#include "cpu/ops/attention/softmax.h"

#include <cstddef>
#include <limits>

#include "cpu/codegen/emit.h"

namespace tarry::cpu {
namespace {

using ir::Prim;
using Rows = SoftmaxKernels::Rows;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The exponential of anything less is subnormal.
constexpr double kLeastFloatExponent = -87;
constexpr double kLeastDoubleExponent = -708;

class RowEmitter {
 public:
  RowEmitter(RoutineEmitter& e, const Reg& i)
      : e_(e),
        i_(i),
        scores_(row_of(offsetof(Rows, scores), offsetof(Rows, row))),
        logsumexp_(row_of(offsetof(Rows, logsumexp), offsetof(Rows, logsumexp_step))),
        visible_(e.intrinsic("smin", {e.op("add", e.number(offsetof(Rows, visible)), i),
                                      e.number(offsetof(Rows, columns))})),
        padded_(e.op("and", e.op("add", visible_, integer(e.lanes - 1)), integer(-e.lanes))),
        scale_(e.member(offsetof(Rows, scale), "double")) {
    if (e.dtype == ir::DType::F32) scale_ = e.cast("fptrunc", scale_, e.element);
    scale_ = e.splat(scale_, e.lanes);
  }

  void forward() {
    const Writer::Variable maxima = e_.variable(e_.constant(-kInfinity));
    for_scores([&](const Reg& j, const Reg& score) {
      e_.store(e_.at(scores_, j), score);
      e_.set(maxima, larger(score, e_.get(maxima)));
    });
    // A row whose scores are all masked gets weights of zero, as in eager.
    const Reg maximum =
        replacing(-kInfinity, 0, emit_horizontal(e_, Prim::ReduceMax, e_.dtype, e_.get(maxima)));
    const Reg shift = e_.splat(maximum, e_.lanes);
    const Writer::Variable sums = e_.variable(e_.constant(0));
    const std::string_view stored = element_of(e_.stored);
    const Reg weights = e_.advance(e_.pointer(offsetof(Rows, weights)), stored,
                                   e_.op("mul", i_, e_.number(offsetof(Rows, weights_row))));
    const auto store = [&](const Reg& j, const Reg& x) {
      e_.store(e_.advance(weights, stored, j),
               is_half(e_.stored) ? emit_sum_as(e_, e_.stored, x, e_.target) : x);
    };
    e_.loop(integer(0), padded_, e_.lanes, [&](const Reg& j) {
      const Reg weight = exp(e_.op("fsub", e_.vector(e_.at(scores_, j)), shift));
      store(j, weight);
      e_.set(sums, e_.op("fadd", e_.get(sums), weight));
    });
    for_hidden([&](const Reg& j) { store(j, e_.constant(0)); });
    const Reg total = emit_horizontal(e_, Prim::ReduceSum, e_.dtype, e_.get(sums));
    const Reg sum = replacing(0, 1, total);
    e_.store(reciprocal(), replacing(kInfinity, 0, e_.op("fdiv", real(1, e_.element), total)));
    e_.store(logsumexp_, e_.op("fadd", maximum, emit_math(e_, Prim::Log, {sum}, e_.target)));
  }

  void normalise() {
    const Reg factor = e_.broadcast(reciprocal());
    e_.for_vectors(e_.number(offsetof(Rows, columns)), [&](const Reg& j, const Reg& mask) {
      const Reg place = e_.at(scores_, j);
      e_.store(place, e_.op("fmul", e_.vector(place, mask), factor), mask);
    });
  }

  void backward() {
    const Reg gradients = row_of(offsetof(Rows, gradients), offsetof(Rows, row));
    const Reg logsumexp = e_.broadcast(logsumexp_);
    const Reg dot = e_.broadcast(e_.at(e_.pointer(offsetof(Rows, dots)), i_));
    for_scores([&](const Reg& j, const Reg& score) {
      const Reg weight = exp(e_.op("fsub", score, logsumexp));
      const Reg excess = e_.op("fsub", e_.vector(e_.at(gradients, j)), dot);
      e_.store(e_.at(scores_, j), weight);
      e_.store(e_.at(gradients, j), e_.op("fmul", e_.op("fmul", weight, excess), scale_));
    });
    for_hidden([&](const Reg& j) {
      for (const Reg& row : {scores_, gradients}) e_.store(e_.at(row, j), e_.constant(0));
    });
  }

 private:
  Reg row_of(size_t base, size_t stride) { return e_.at(e_.pointer(base), i_, e_.number(stride)); }
  Reg larger(const Reg& a, const Reg& b) { return e_.select(e_.compare("fcmp ogt", a, b), a, b); }

  Reg replacing(double unwanted, double instead, const Reg& x) {
    return e_.select(e_.compare("fcmp oeq", x, real(unwanted, e_.element)),
                     real(instead, e_.element), x);
  }

  // Gives zero for a subnormal, which would slow the next matmul many times on some processors.
  Reg exp(const Reg& x) {
    const Reg underflows = e_.compare(
        "fcmp olt", x,
        e_.constant(e_.dtype == ir::DType::F32 ? kLeastFloatExponent : kLeastDoubleExponent));
    const Reg y = emit_bounded_exp(e_, e_.select(underflows, e_.constant(0), x), e_.target);
    return e_.select(underflows, e_.constant(0), y);
  }

  // Gives `body` each vector of scores, scaled and masked. Lanes past the last visible score hold
  // minus infinity.
  void for_scores(const std::function<void(const Reg& j, const Reg& score)>& body) {
    const Reg mask = row_of(offsetof(Rows, mask), offsetof(Rows, mask_row));
    const Reg has_mask = e_.is_set(e_.pointer(offsetof(Rows, mask)));
    e_.for_vectors(visible_, [&](const Reg& j, const Reg& lanes) {
      const Writer::Variable score =
          e_.variable(e_.op("fmul", e_.vector(e_.at(scores_, j)), scale_));
      e_.when(has_mask, [&] {
        e_.set(score, e_.op("fadd", e_.get(score), e_.vector(e_.at(mask, j), lanes)));
      });
      body(j, lanes ? e_.select(lanes, e_.get(score), e_.constant(-kInfinity)) : e_.get(score));
    });
  }

  void for_hidden(const std::function<void(const Reg& j)>& body) {
    e_.loop(padded_, e_.number(offsetof(Rows, cleared)), e_.lanes, body);
  }
  Reg reciprocal() { return e_.at(e_.pointer(offsetof(Rows, reciprocals)), i_); }

  RoutineEmitter& e_;
  Reg i_;
  Reg scores_;
  Reg logsumexp_;
  Reg visible_;
  Reg padded_;
  Reg scale_;
};

}  // namespace

void SoftmaxKernels::emit(RoutineEmitter& e) {
  const auto each_row = [&](void (RowEmitter::*pass)()) {
    e.loop(integer(0), e.number(offsetof(Rows, rows)), 1, [&](const Reg& i) {
      RowEmitter row(e, i);
      (row.*pass)();
    });
  };
  e.define("softmax", forward, [&] { each_row(&RowEmitter::forward); });
  e.define("softmax_normalise", normalise, [&] { each_row(&RowEmitter::normalise); });
  e.define("softmax_backward", backward, [&] { each_row(&RowEmitter::backward); });
}

}  // namespace tarry::cpu
