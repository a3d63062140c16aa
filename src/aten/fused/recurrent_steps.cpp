#include "aten/fused/recurrent_steps.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tanh.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <span>

#include "aten/device/device.h"
#include "aten/record/recorder.h"

namespace tarry::aten::recurrent {
namespace {

using at::Tensor;
using torch::jit::Stack;

// A signature lasts, so sequences of every length are recorded as the same few.
constexpr int64_t kStepsPerPiece = 16;

// Both ops take these, then any more sequences, and give sequences and then a state.
enum Place : uint8_t { kCell, kReverse, kWeight, kBias, kInputs, kHidden, kMemory, kShared };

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

Stack pop_arguments(const c10::OperatorHandle& op, Stack& stack) {
  return torch::jit::pop(stack, op.schema().arguments().size());
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const Stack given = pop_arguments(op, *stack);
  const auto x = tensors_of(given);
  const Layer<Tensor> layer{static_cast<Cell>(given[kCell].toInt()), given[kReverse].toBool(),
                            x(kWeight), x(kBias)};
  const State<Tensor> state{x(kHidden), x(kMemory)};
  const auto push = [&](std::initializer_list<Tensor> results) {
    for (const Tensor& result : results)
      stack->emplace_back(result.defined() ? result.contiguous() : result);
  };
  if (given.size() == kShared) {
    const auto f = forward(Ops::Many, layer, x(kInputs), state);
    // No two results may share memory.
    return push({f.outputs, f.products, f.memories, f.last.hidden, f.last.memory.clone()});
  }
  const auto b =
      backward(Ops::Many, layer, x(kInputs), {x(kShared), x(kShared + 1), x(kShared + 2), state});
  push({b.inputs, b.products, b.first.hidden, b.first.memory});
}

void give_shapes(const c10::OperatorHandle& op, Stack* stack) {
  const Stack given = pop_arguments(op, *stack);
  const auto x = tensors_of(given);
  const auto like = [&](Place rows, Place columns) {
    return x(kInputs).new_empty_symint({x(rows).sym_size(0), x(columns).sym_size(1)});
  };
  if (given.size() == kShared) {
    torch::jit::push(*stack, like(kInputs, kHidden), like(kInputs, kInputs),
                     like(kInputs, kHidden));
  } else {
    const bool is_gru = static_cast<Cell>(given[kCell].toInt()) == Cell::Gru;
    torch::jit::push(*stack, is_gru ? like(kInputs, kInputs) : Tensor(), like(kInputs, kInputs));
  }
  torch::jit::push(*stack, like(kHidden, kHidden), like(kHidden, kHidden));
}

void record_in_pieces(const c10::OperatorHandle& op, Stack* stack) {
  const Stack given = pop_arguments(op, *stack);
  const auto x = tensors_of(given);
  const int64_t total = x(kInputs).size(0);
  const int64_t rows = kStepsPerPiece * x(kHidden).size(0);
  const int64_t count = (total - 1) / rows + 1;
  const bool descends = given[kReverse].toBool() == (given.size() == kShared);
  std::vector sequences(op.schema().returns().size() - 2, std::vector<Tensor>(count));
  Stack state{given[kHidden], given[kMemory]};
  for (int64_t n = 0; n < count; ++n) {
    const int64_t i = descends ? count - 1 - n : n;
    Stack call = given;
    for (int a = kInputs; a < std::ssize(call); ++a) {
      call[a] = a == kHidden || a == kMemory
                    ? state[a - kHidden]
                    : x(a).narrow(0, i * rows, std::min(rows, total - i * rows));
    }
    record(op, &call);
    state = torch::jit::pop(call, 2);
    for (size_t s = 0; s < sequences.size(); ++s) sequences[s][i] = call[s].toTensor();
  }
  for (const std::vector<Tensor>& pieces : sequences)
    stack->emplace_back(count > 1 && pieces[0].defined() ? at::cat(pieces) : pieces[0]);
  stack->insert(stack->end(), state.begin(), state.end());
}

}  // namespace

Forward<Tensor> forward(Ops ops, const Layer<Tensor>& layer, const Tensor& inputs,
                        const State<Tensor>& first) {
  if (ops == Ops::Many) return Stepper<Tensors>(layer, inputs, first.hidden.size(0)).forward(first);
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("tarry::recur", "");
  Stack stack = shared_arguments(layer, inputs, first);
  op.callBoxed(stack);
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
  op.callBoxed(stack);
  const auto x = tensors_of(stack);
  return {x(0), x(1), {x(2), x(3)}};
}

void define_ops() {
  static auto* const ours =
      new torch::Library(torch::Library::FRAGMENT, "tarry", std::nullopt, __FILE__, __LINE__);
  const std::string shared =
      "(int cell, bool reverse, Tensor weight, Tensor? bias, Tensor inputs, Tensor hidden, "
      "Tensor memory";
  ours->def(("recur" + shared + ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)").c_str());
  ours->def(("recur_backward" + shared +
             ", Tensor outputs, Tensor products, Tensor memories) -> (Tensor, Tensor, Tensor, "
             "Tensor)")
                .c_str());
  using torch::CppFunction;
  for (const char* name : {"recur", "recur_backward"}) {
    ours->impl(name, c10::DispatchKey::CPU, CppFunction::makeFromBoxedFunction<&run_on_host>());
    ours->impl(name, c10::DispatchKey::Meta, CppFunction::makeFromBoxedFunction<&give_shapes>());
    ours->impl(name, kKey, CppFunction::makeFromBoxedFunction<&record_in_pieces>());
  }
}

}  // namespace tarry::aten::recurrent
