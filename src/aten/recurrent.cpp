#include "aten/recurrent.h"

#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>

#include "aten/device.h"
#include "aten/recorder.h"
#include "aten/recurrent_steps.h"

namespace tarry::aten {
namespace {

using at::Tensor;
using recurrent::Cell;
using recurrent::Network;
using recurrent::Ops;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Layer = recurrent::Layer<Tensor>;
using Forward = recurrent::Forward<Tensor>;

bool is_plain(const Tensor& x) { return !at::isTensorSubclassLike(x) && !x._fw_grad(0).defined(); }

// The hidden state from before each step.
Tensor earlier_states(const Layer& layer, const Tensor& first, const Tensor& outputs) {
  const Tensor all = layer.reverse ? at::cat({outputs, first}) : at::cat({first, outputs});
  return all.narrow_symint(0, layer.reverse ? first.sym_size(0) : 0, outputs.sym_size(0));
}

// One direction of one layer.
struct Recurrence : torch::autograd::Function<Recurrence> {
  static variable_list forward(AutogradContext* context, const Tensor& inputs, const Tensor& hidden,
                               const Tensor& memory, const Tensor& weight,
                               const std::optional<Tensor>& bias, int64_t cell, bool reverse) {
    const Layer layer{static_cast<Cell>(cell), reverse, weight, bias.value_or(Tensor())};
    const Forward f = recurrent::forward(Ops::One, layer, inputs, {hidden, memory});
    // The outputs are the caller's to overwrite.
    context->save_for_backward({inputs, hidden, memory, weight, layer.bias,
                                earlier_states(layer, hidden, f.outputs), f.products, f.memories});
    context->saved_data["cell"] = cell;
    context->saved_data["reverse"] = reverse;
    context->saved_data["is_traced"] = !is_plain(inputs);
    return {f.outputs, f.last.hidden, f.last.memory};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& inputs = saved[0];
    const Layer layer{static_cast<Cell>(context->saved_data["cell"].toInt()),
                      context->saved_data["reverse"].toBool(), saved[3], saved[4]};
    Tensor states = saved[5];
    Forward given{grads[0], saved[6], saved[7], {grads[1], grads[2]}};
    // A second derivative needs to know how those came about.
    if (at::GradMode::is_enabled()) {
      const Forward again = recurrent::forward(Ops::Many, layer, inputs, {saved[1], saved[2]});
      states = earlier_states(layer, saved[1], again.outputs);
      given = {given.outputs, again.products, again.memories, given.last};
    }
    const bool is_one_op =
        !at::GradMode::is_enabled() &&
        (context->saved_data["is_traced"].toBool() || std::ranges::all_of(grads, is_plain));
    const auto back = recurrent::backward(is_one_op ? Ops::One : Ops::Many, layer, inputs, given);
    return {layer.cell == Cell::Gru ? back.inputs : back.products,
            back.first.hidden,
            back.first.memory,
            context->needs_input_grad(3) ? back.products.t().mm(states) : Tensor(),
            layer.bias.defined() ? back.products.sum(0) : Tensor(),
            Tensor(),
            Tensor()};
  }
};

int64_t directions(const Network& net) { return net.bidirectional ? 2 : 1; }
int64_t weights_each(const Network& net) { return net.has_biases ? 4 : 2; }

bool has_usual_tensors(const Network& net) {
  const auto is_usual = [&](const Tensor& x) {
    return x.defined() &&
           (net.is_traced ? !x._fw_grad(0).defined() : is_plain(x) && on_device(x)) &&
           x.device() == net.input.device() && x.dtype() == net.input.dtype() && x.sym_numel() > 0;
  };
  return is_usual(net.input) && std::ranges::all_of(net.first, is_usual) &&
         std::ranges::all_of(net.weights, is_usual) &&
         !at::autocast::is_autocast_enabled(net.input.device().type()) &&
         (net.input.dtype() == at::kFloat || net.input.dtype() == at::kDouble);
}

bool has_usual_shapes(const Network& net) {
  const int64_t each = weights_each(net);
  const int64_t count = net.layers * directions(net);
  if (net.input.dim() != 3 || net.first.size() != (net.cell == Cell::Lstm ? 2 : 1) ||
      net.first[0].dim() != 3 || std::ssize(net.weights) != count * each) {
    return false;
  }
  const auto has_sizes = [](const Tensor& x, const std::vector<c10::SymInt>& sizes) {
    return std::ranges::equal(x.sym_sizes(), sizes, std::equal_to());
  };
  const c10::SymInt width = net.first[0].sym_size(2);
  const c10::SymInt gates = width * (net.cell == Cell::Lstm ? 4 : net.cell == Cell::Gru ? 3 : 1);
  for (int64_t i = 0; i < std::ssize(net.weights); ++i) {
    std::vector sizes{gates};
    if (i % each == 0)
      sizes.push_back(i < directions(net) * each ? net.input.sym_size(2) : width * directions(net));
    if (i % each == 1) sizes.push_back(width);
    if (!has_sizes(net.weights[i], sizes)) return false;
  }
  return std::ranges::all_of(net.first, [&](const Tensor& state) {
    return has_sizes(state, {count, net.input.sym_size(net.batch_first ? 0 : 1), width});
  });
}

variable_list run_direction(const Network& net, const Tensor& x, int64_t number) {
  const Tensor* const w = &net.weights[number * weights_each(net)];
  const bool adds_apart = net.has_biases && net.cell == Cell::Gru;
  const Tensor bias = !net.has_biases ? Tensor() : adds_apart ? w[2] : w[2] + w[3];
  return Recurrence::apply(at::linear(x, w[0], bias), net.first[0][number],
                           net.first.back()[number], w[1],
                           adds_apart ? std::optional(w[3]) : std::nullopt,
                           static_cast<int64_t>(net.cell), number % directions(net) == 1);
}

variable_list run(const Network& net) {
  const Tensor steps = net.batch_first ? net.input.transpose(0, 1) : net.input;
  Tensor x = steps.flatten(0, 1);
  std::vector<variable_list> last(net.first.size());
  for (int64_t layer = 0; layer < net.layers; ++layer) {
    if (layer > 0 && net.train && net.dropout != 0) x = at::dropout(x, net.dropout, true);
    variable_list outputs;
    for (int64_t d = 0; d < directions(net); ++d) {
      const variable_list results = run_direction(net, x, layer * directions(net) + d);
      outputs.push_back(results[0]);
      for (size_t i = 0; i < last.size(); ++i) last[i].push_back(results[i + 1]);
    }
    x = net.bidirectional ? at::cat(outputs, 1) : outputs[0];
  }
  x = at::_unsafe_view_symint(x, {steps.sym_size(0), steps.sym_size(1), x.sym_size(1)});
  variable_list results{net.batch_first ? x.transpose(0, 1) : x};
  for (const variable_list& states : last) results.push_back(at::stack(states));
  return results;
}

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& input, at::TensorList first,
                                        at::TensorList weights, bool has_biases, int64_t layers,
                                        double dropout, bool train, bool bidirectional,
                                        bool batch_first) {
  const variable_list results =
      recurrent::try_run({Cell::Lstm, input, first.vec(), weights.vec(), has_biases, layers,
                          dropout, train, bidirectional, batch_first});
  if (!results.empty()) return {results[0], results[1], results[2]};
  return at::native::lstm(input, first, weights, has_biases, layers, dropout, train, bidirectional,
                          batch_first);
}

using OfOneState = std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, at::TensorList, bool,
                                              int64_t, double, bool, bool, bool);

template <Cell kCell, OfOneState* composite>
std::tuple<Tensor, Tensor> of_one_state(const Tensor& input, const Tensor& first,
                                        at::TensorList weights, bool has_biases, int64_t layers,
                                        double dropout, bool train, bool bidirectional,
                                        bool batch_first) {
  const variable_list results = recurrent::try_run({kCell,
                                                    input,
                                                    {first},
                                                    weights.vec(),
                                                    has_biases,
                                                    layers,
                                                    dropout,
                                                    train,
                                                    bidirectional,
                                                    batch_first});
  if (!results.empty()) return {results[0], results[1]};
  return composite(input, first, weights, has_biases, layers, dropout, train, bidirectional,
                   batch_first);
}

}  // namespace

std::vector<Tensor> recurrent::try_run(const Network& network) {
  if (!has_usual_tensors(network) || !has_usual_shapes(network)) return {};
  const SiteScope one_line;
  return run(network);
}

void register_recurrent() {
  static auto* const libraries = new std::vector<torch::Library>;
  for (c10::DispatchKey key : {kKey, kAutogradKey}) {
    torch::Library& library =
        libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library.impl("lstm.input", &lstm);
    library.impl("gru.input", &of_one_state<Cell::Gru, at::native::gru>);
    library.impl("rnn_tanh.input", &of_one_state<Cell::Tanh, at::native::rnn_tanh>);
    library.impl("rnn_relu.input", &of_one_state<Cell::Relu, at::native::rnn_relu>);
  }
}

}  // namespace tarry::aten
