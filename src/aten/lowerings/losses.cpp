#include <ATen/core/Reduction.h>

#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

// The labels of a negative log likelihood as a column, and what each weighs.
struct Labels {
  Expr scores;
  Expr column;
  Expr counted;
  Expr weight;
  Dims shape;  // of one loss for each label

  Labels(Call& call, int scores_at) {
    const Expr given = call.tensor(scores_at);
    const Expr target = call.tensor(scores_at + 1);
    const Expr weights = call.tensor(scores_at + 2);
    const int64_t ignored = call[scores_at + 4].toInt();
    require(is_float(given.dtype()) && given.rank() == 2 &&
            target.type() == ir::Type{DType::I64, {given.size(0)}});
    require(!weights || weights.type() == ir::Type{given.dtype(), {given.size(1)}});
    scores = given.widen();
    shape = target.shape();
    column = target.along(0, 2);
    counted = ne(column, Expr(call.builder(), call.builder().integer(DType::I64, ignored)));
    check_all(~counted | ((column >= 0) & (column < static_cast<double>(given.size(1)))));
    weight = weights ? gather(weights.along(1, 2), 1, column).widen() : scores.constant(1);
  }
};

void nll_loss(Call& call) {
  const Labels labels(call, 0);
  const DType dtype = call.tensor(0).dtype();
  const int64_t reduction = call[3].toInt();
  const Expr losses =
      where(labels.counted, -gather(call.tensor(0), 1, labels.column).widen() * labels.weight, 0);
  if (reduction == at::Reduction::None) {
    call.result(losses.to(dtype).reshape(labels.shape));
    call.result(call.constant(dtype, 0));
    return;
  }
  require(!is_half(dtype));  // eager rounds their sum at every step
  const Expr total = sum(losses, {0});
  const Expr weight = sum(where(labels.counted, labels.weight, 0), {0});
  call.result((reduction == at::Reduction::Mean ? total / weight : total).to(dtype).reshape({}));
  call.result(weight.to(dtype).reshape({}));
}

// A comparison with the class, not a scatter, so that it fuses into the softmax's gradient.
void nll_loss_backward(Call& call) {
  const Labels labels(call, 1);
  const DType dtype = call.tensor(1).dtype();
  const int64_t reduction = call[4].toInt();
  const Expr given = call.tensor(0);
  require(given.type() ==
          ir::Type{dtype, reduction == at::Reduction::None ? labels.shape : Dims{}});
  require(call.tensor(6).type() == ir::Type{dtype, {}});
  Expr grad = -given.along(0, 2).widen();
  if (reduction == at::Reduction::Mean) grad = grad / call.tensor(6).widen();
  const int64_t classes = labels.scores.size(1);
  const DType narrow = classes <= highest(DType::I32) ? DType::I32 : DType::I64;
  const Expr hit = eq(iota(call.builder(), classes).to(narrow),
                      where(labels.counted, labels.column, -1).to(narrow));
  call.result(where(hit, grad * labels.weight, 0).to(dtype));
}

Expr difference(Call& call, int first) {
  const Expr a = call.tensor(first);
  require(is_float(a.dtype()) && !is_half(a.dtype()) && a.type() == call.tensor(first + 1).type());
  return a - call.tensor(first + 1);
}

void reduced_loss(Call& call, const Expr& losses) {
  const int64_t reduction = call[2].toInt();
  const Dims all = ir::all_dims(losses.rank());
  if (reduction == at::Reduction::None) {
    require(call.meta(0).is_contiguous());
    return call.result(losses);
  }
  call.result(
      (reduction == at::Reduction::Mean ? mean(losses, all) : sum(losses, all)).reshape({}));
}

// Quadratic up to a threshold, and linear past it. Huber's is the other times the threshold.
void robust_loss(Call& call, bool huber) {
  const Expr error = abs(difference(call, 0));
  const Expr edge = call.number(3, error.dtype());
  call.require_not_negative(3);
  call.require_nonzero(3, error.dtype());
  const Expr near = 0.5 * error * error;
  const Expr far = error - 0.5 * edge;
  reduced_loss(
      call, huber ? where(error < edge, near, edge * far) : where(error < edge, near / edge, far));
}

void smooth_l1_loss_backward(Call& call) {
  const Expr error = difference(call, 1);
  const Expr edge = call.number(4, error.dtype());
  call.require_not_negative(4);
  call.require_nonzero(4, error.dtype());
  const double terms =
      call[3].toInt() == at::Reduction::Mean ? static_cast<double>(error.numel()) : 1;
  call.result(minimum(maximum(error / edge, -1), 1) / terms * call.tensor(0).expand(error.shape()));
}

void mse_loss_backward(Call& call) {
  const Expr error = difference(call, 1);
  const double terms =
      call[3].toInt() == at::Reduction::Mean ? static_cast<double>(error.numel()) : 1;
  call.result(2 / terms * error * call.tensor(0).expand(error.shape()));
}

}  // namespace

void add_losses(Rules& rules) {
  rules.add("nll_loss_forward", nll_loss);
  rules.add("nll_loss_backward", nll_loss_backward);
  rules.add("mse_loss", [](Call& c) { reduced_loss(c, difference(c, 0) * difference(c, 0)); });
  rules.add("smooth_l1_loss", [](Call& c) { robust_loss(c, false); });
  rules.add("smooth_l1_loss_backward.grad_input", smooth_l1_loss_backward);
  rules.add("huber_loss", [](Call& c) { robust_loss(c, true); });
  rules.add("mse_loss_backward", mse_loss_backward);
}

}  // namespace tarry::aten
