// The fused optimizers. Each is one op on the tape, and one pass over each parameter's memory.
#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

// One parameter with its gradient and state, which are the same element of the leading lists.
class Parameter {
 public:
  // The gradient's scale is argument `scale_at`, and the flag that skips the step follows it.
  Parameter(Call& call, const std::vector<std::vector<Expr>>& lists, size_t element, int scale_at)
      : call_(call), lists_(lists), element_(element) {
    const Expr& self = lists[0][element];
    require(self && is_float(self.dtype()));
    order_ = ir::memory_order(
        call.arguments().values[0].toListRef()[element].toTensor().strides().vec());
    dtype = math_type(self.dtype());
    if (call.has(scale_at + 1)) skips_ = eq(call.tensor(scale_at + 1).reshape({}), 1);
    grad = get(1);
    if (call.has(scale_at)) grad = grad / call.tensor(scale_at).reshape({}).to(dtype);
    set(1, grad);
  }

  Expr get(int list) const {
    const Expr& x = lists_[list].at(element_);
    require(x && x.type() == lists_[0][element_].type());
    return x.permute(order_).widen();
  }

  void set(int list, const Expr& value) const {
    const Expr kept = skips_ ? where(skips_, get(list), value) : value;
    call_.update(list, element_, kept.to(lists_[0][element_].dtype()).permute(ir::inverse(order_)));
  }

  DType dtype;
  Expr grad;

 private:
  Call& call_;
  const std::vector<std::vector<Expr>>& lists_;
  size_t element_;
  Dims order_;
  Expr skips_;
};

std::vector<std::vector<Expr>> lists_of(Call& call, int count) {
  std::vector<std::vector<Expr>> lists;
  for (int i = 0; i < count; ++i) lists.push_back(call.tensors(i));
  return lists;
}

// The host computes with a number. A tensor is computed with where it is.
Expr setting(Call& call, int i, DType dtype = DType::F64) {
  return call.is_scalar(i) ? call.number(i, DType::F64)
                           : call.tensor(i).reshape({}).to(accurate_type(dtype));
}

// 1 - beta ^ step. In floats, the subtraction would leave few digits.
Expr bias_correction(const Expr& beta, const Expr& step) {
  return step.dtype() == DType::F64 ? 1 - pow(beta, step)
                                    : -expm1(step * log(beta).to(step.dtype()));
}

// A decay of zero must leave alone even an infinite weight's gradient.
Expr decayed(const Expr& grad, const Expr& weight, const Expr& decay) {
  return where(eq(decay, 0), grad, fma(weight, decay, grad));
}

void adam(Call& call, bool decoupled) {
  const auto lists = lists_of(call, 6);
  const Expr beta1 = setting(call, 7);
  const Expr beta2 = setting(call, 8);
  const Expr decay = setting(call, 9);
  for (size_t i = 0; i < lists[0].size(); ++i) {
    const Parameter p(call, lists, i, 13);
    const auto narrow = [&](const Expr& x) { return x.to(p.dtype); };
    require(bool(lists[5].at(i)));
    const Expr rate = setting(call, 6, p.dtype);
    const Expr step = lists[5][i].reshape({}).to(accurate_type(p.dtype));
    Expr grad = call[12].toBool() ? -p.grad : p.grad;
    if (!decoupled) grad = decayed(grad, p.get(0), narrow(decay));
    const Expr first = fma(narrow(1 - beta1), grad - p.get(2), p.get(2));
    Expr second = p.get(3) * narrow(beta2) + narrow(1 - beta2) * grad * grad;
    p.set(2, first);
    p.set(3, second);
    if (call[11].toBool()) p.set(4, second = maximum(p.get(4), second));
    const Expr scale =
        sqrt(second) / narrow(sqrt(bias_correction(beta2, step))) + narrow(setting(call, 10));
    const Expr weight = decoupled ? p.get(0) * narrow(1 - rate * decay.to(rate.dtype())) : p.get(0);
    p.set(0, weight - narrow(rate.to(step.dtype()) / bias_correction(beta1, step)) * first / scale);
  }
}

void sgd(Call& call) {
  const auto lists = lists_of(call, 3);
  for (size_t i = 0; i < lists[0].size(); ++i) {
    const Parameter p(call, lists, i, 10);
    const auto given = [&](int at) { return setting(call, at, p.dtype).to(p.dtype); };
    Expr grad = decayed(call[8].toBool() ? -p.grad : p.grad, p.get(0), given(3));
    if (!lists[2].empty()) {
      call.require_nonzero(4, DType::F64);
      const Expr velocity = call[9].toBool() ? grad : p.get(2) * given(4) + grad * (1 - given(6));
      p.set(2, velocity);
      grad = call[7].toBool() ? fma(velocity, given(4), grad) : velocity;
    }
    p.set(0, fma(grad, -given(5), p.get(0)));
  }
}

}  // namespace

void add_optimizers(Rules& rules) {
  for (const std::string overload : {"", ".tensor_lr"}) {
    rules.add("_fused_adam_" + overload, [](Call& call) { adam(call, false); });
    rules.add("_fused_adamw_" + overload, [](Call& call) { adam(call, true); });
    rules.add("_fused_sgd_" + overload, sgd);
  }
}

}  // namespace tarry::aten
