// Some steps of a recurrent layer, unrolled. See aten/fused/recurrent_steps.h for the two ops.
#include "aten/fused/recurrent_cells.h"
#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

struct Exprs {
  using Array = Expr;

  class Sheet {
   public:
    explicit Sheet(int64_t steps) : steps_(steps) {}

    Expr put(int64_t t, const std::vector<Expr>& parts) {
      ir::Builder& builder = parts[0].builder();
      const Dims& shape = parts[0].shape();
      const int64_t row = std::ssize(parts) * shape[1];
      if (!all_)
        all_ = {builder,
                builder.add(Prim::Undefined, {}, {parts[0].dtype(), {steps_ * shape[0], row}})};
      for (int64_t i = 0; i < std::ssize(parts); ++i) {
        all_ = {builder, builder.write(all_.id(), parts[i].id(),
                                       {shape, {row, 1}, t * shape[0] * row + i * shape[1]})};
      }
      return all_.narrow(0, t * shape[0], shape[0]);
    }
    Expr whole() const { return all_; }

   private:
    int64_t steps_;
    Expr all_;
  };

  static Expr product(const Expr& a, const Expr& b, const Expr& addend) {
    return matmul(a, b, addend);
  }
  static Expr sigmoid(const Expr& x) { return ir::sigmoid(x); }
  static Expr relu(const Expr& x) { return maximum(x, 0); }
  static Expr zeros_like(const Expr& x) { return x.constant(0).expand(x.shape()); }
};

recurrent::Stepper<Exprs> stepper_of(Call& call) {
  return {{static_cast<recurrent::Cell>(call[0].toInt()), call[1].toBool(), call.tensor(2),
           call.tensor(3)},
          call.tensor(4),
          call.tensor(5).size(0)};
}

void return_all(Call& call, std::initializer_list<Expr> values) {
  for (const Expr& value : values) value ? call.result(value) : call.undefined_result();
}

}  // namespace

void add_recurrent(Rules& rules) {
  rules.add("tarry::recur", [](Call& call) {
    const auto f = stepper_of(call).forward({call.tensor(5), call.tensor(6)});
    return_all(call, {f.outputs, f.products, f.memories, f.last.hidden, f.last.memory});
  });
  rules.add("tarry::recur_backward", [](Call& call) {
    const auto b = stepper_of(call).backward(
        {call.tensor(7), call.tensor(8), call.tensor(9), {call.tensor(5), call.tensor(6)}});
    return_all(call, {b.inputs, b.products, b.first.hidden, b.first.memory});
  });
}

}  // namespace tarry::aten
