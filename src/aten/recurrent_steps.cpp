#include "aten/recurrent_steps.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tanh.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <span>

#include "aten/recorder.h"

namespace tarry::aten::recurrent {
namespace {

using at::Tensor;
using torch::jit::Stack;

struct Tensors {
  using Array = Tensor;

  class Sheet {
   public:
    explicit Sheet(int64_t steps) : steps_(steps) {}

    Tensor put(int64_t t, const std::vector<Tensor>& parts) {
      return steps_[t] = parts.size() == 1 ? parts[0] : at::cat(parts, 1);
    }
    Tensor whole() const { return at::cat(steps_); }

   private:
    std::vector<Tensor> steps_;
  };

  static Tensor product(const Tensor& a, const Tensor& b, const Tensor& addend) {
    return addend.defined() ? at::addmm(addend, a, b) : a.mm(b);
  }
  static Tensor sigmoid(const Tensor& x) { return x.sigmoid(); }
  static Tensor relu(const Tensor& x) { return x.relu(); }
  static Tensor zeros_like(const Tensor& x) { return at::zeros_like(x); }
};

// The arguments that the two ops start with.
Stack shared_arguments(const Layer<Tensor>& layer, const Tensor& inputs,
                       const State<Tensor>& state) {
  return {static_cast<int64_t>(layer.cell),
          layer.reverse,
          layer.weight,
          layer.bias.defined() ? c10::IValue(layer.bias) : c10::IValue(),
          inputs,
          state.hidden,
          state.memory};
}

// Tensor `i` of a stack, which is undefined for None.
auto tensors_of(std::span<const c10::IValue> values) {
  return [values](int i) { return values[i].isNone() ? Tensor() : values[i].toTensor(); };
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const Stack given = torch::jit::pop(*stack, count);
  const auto x = tensors_of(given);
  const Layer<Tensor> layer{static_cast<Cell>(given[0].toInt()), given[1].toBool(), x(2), x(3)};
  const auto push = [&](std::initializer_list<Tensor> results) {
    for (const Tensor& result : results)
      stack->emplace_back(result.defined() ? result.contiguous() : result);
  };
  if (op.schema().name() == "tarry::recur") {
    const auto f = forward(Ops::Many, layer, x(4), {x(5), x(6)});
    // No two results may share memory.
    return push({f.outputs, f.products, f.memories, f.last.hidden, f.last.memory.clone()});
  }
  const auto b = backward(Ops::Many, layer, x(4), {x(7), x(8), x(9), {x(5), x(6)}});
  push({b.inputs, b.products, b.first.hidden, b.first.memory});
}

}  // namespace

Forward<Tensor> forward(Ops ops, const Layer<Tensor>& layer, const Tensor& inputs,
                        const State<Tensor>& first) {
  if (ops == Ops::Many) return Stepper<Tensors>(layer, inputs, first.hidden.size(0)).forward(first);
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("tarry::recur", "");
  Stack stack = shared_arguments(layer, inputs, first);
  record(op, &stack);
  const auto x = tensors_of(stack);
  return {x(0), x(1), x(2), {x(3), x(4)}};
}

Backward<Tensor> backward(Ops ops, const Layer<Tensor>& layer, const Tensor& inputs,
                          const Forward<Tensor>& given) {
  if (ops == Ops::Many)
    return Stepper<Tensors>(layer, inputs, given.last.hidden.size(0)).backward(given);
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("tarry::recur_backward", "");
  Stack stack = shared_arguments(layer, inputs, given.last);
  stack.insert(stack.end(), {given.outputs, given.products, given.memories});
  record(op, &stack);
  const auto x = tensors_of(stack);
  return {x(0), x(1), {x(2), x(3)}};
}

void define_ops() {
  static auto* const ours =
      new torch::Library(torch::Library::FRAGMENT, "tarry", std::nullopt, __FILE__, __LINE__);
  const std::string shared =
      "(int cell, bool reverse, Tensor weight, Tensor? bias, Tensor inputs, Tensor hidden, "
      "Tensor memory";
  for (const std::string& schema :
       {"recur" + shared + ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        "recur_backward" + shared +
            ", Tensor outputs, Tensor products, Tensor memories) -> (Tensor, Tensor, Tensor, "
            "Tensor)"}) {
    ours->def(schema.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace tarry::aten::recurrent
