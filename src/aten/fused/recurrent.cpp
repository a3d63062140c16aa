#include "aten/fused/recurrent.h"

#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <limits>

#include "aten/device/device.h"
#include "aten/fused/recurrent_steps.h"
#include "aten/record/recorder.h"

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

// Packed sequences are padded only if that makes them at most so many times as large.
constexpr int64_t kMaxPadding = 4;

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
    context->saved_data["is_traced"] = !is_bare(inputs);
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
        (context->saved_data["is_traced"].toBool() || std::ranges::all_of(grads, is_bare));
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
    return x.defined() && (net.is_traced ? !x._fw_grad(0).defined() : is_bare(x) && on_device(x)) &&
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
  if (net.input.dim() != (net.packing ? 2 : 3) ||
      net.first.size() != (net.cell == Cell::Lstm ? 2 : 1) || net.first[0].dim() != 3 ||
      std::ssize(net.weights) != count * each) {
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
      sizes.push_back(i < directions(net) * each ? net.input.sym_size(-1)
                                                 : width * directions(net));
    if (i % each == 1) sizes.push_back(width);
    if (!has_sizes(net.weights[i], sizes)) return false;
  }
  const c10::SymInt batch =
      net.packing ? net.packing->batch() : net.input.sym_size(net.batch_first ? 0 : 1);
  return std::ranges::all_of(
      net.first, [&](const Tensor& state) { return has_sizes(state, {count, batch, width}); });
}

// Inputs that shut every gate but the second, which keeps the memory. No gate then has a slope.
Tensor idle_inputs(const Tensor& like, int64_t width) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Tensor row = at::full({like.size(1)}, -kInfinity, like.dtype());
  row.slice(0, width, 2 * width).fill_(kInfinity);
  return row.to(like.device());
}

variable_list run_direction(const Network& net, const Tensor& x, int64_t number) {
  const Tensor* const w = &net.weights[number * weights_each(net)];
  const bool adds_apart = net.has_biases && net.cell == Cell::Gru;
  const bool reverse = number % directions(net) == 1;
  const Tensor bias = !net.has_biases ? Tensor() : adds_apart ? w[2] : w[2] + w[3];
  const Tensor inputs = at::linear(x, w[0], bias);
  const auto recur = [&](const Tensor& steps, bool backwards) {
    return Recurrence::apply(steps, net.first[0][number], net.first.back()[number], w[1],
                             adds_apart ? std::optional(w[3]) : std::nullopt,
                             static_cast<int64_t>(net.cell), backwards);
  };
  if (!net.packing) return recur(inputs, reverse);
  const Packing& packing = *net.packing;
  const Tensor places = packing.places(x.device(), reverse);
  const Tensor idle =
      idle_inputs(inputs, w[1].size(1)).expand({packing.steps() * packing.batch(), -1});
  const variable_list padded = recur(idle.index_copy(0, places, inputs), false);
  return {padded[0].index_select(0, places), padded[0].index_select(0, packing.ends(x.device())),
          padded[2]};
}

variable_list run(const Network& net) {
  const Tensor steps = net.batch_first ? net.input.transpose(0, 1) : net.input;
  Tensor x = steps.flatten(0, -2);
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
  if (!net.packing)
    x = at::_unsafe_view_symint(x, {steps.sym_size(0), steps.sym_size(1), x.sym_size(1)});
  variable_list results{net.batch_first ? x.transpose(0, 1) : x};
  for (const variable_list& states : last) results.push_back(at::stack(states));
  return results;
}

variable_list listed(const Tensor& state) { return {state}; }
variable_list listed(at::TensorList states) { return states.vec(); }

// The kernels of one kind of layer, whose state is a tensor or a list.
template <Cell kCell, class State, class Results>
struct Kernels {
  using Plain = Results(const Tensor&, State, at::TensorList, bool, int64_t, double, bool, bool,
                        bool);
  using Packed = Results(const Tensor&, const Tensor&, State, at::TensorList, bool, int64_t, double,
                         bool, bool);

  template <Plain* composite>
  static Results plain(const Tensor& input, State first, at::TensorList weights, bool has_biases,
                       int64_t layers, double dropout, bool train, bool bidirectional,
                       bool batch_first) {
    const variable_list results =
        recurrent::try_run({kCell, input, listed(first), weights.vec(), has_biases, layers, dropout,
                            train, bidirectional, batch_first});
    if (!results.empty()) return as_tuple(results);
    return composite(input, first, weights, has_biases, layers, dropout, train, bidirectional,
                     batch_first);
  }

  template <Packed* composite>
  static Results packed(const Tensor& data, const Tensor& given_batch_sizes, State first,
                        at::TensorList weights, bool has_biases, int64_t layers, double dropout,
                        bool train, bool bidirectional) {
    const Tensor batch_sizes = given_batch_sizes.cpu();
    const auto packing = Packing::of_packed(data, batch_sizes);
    if (packing && packing->steps() * packing->batch() <= kMaxPadding * data.size(0)) {
      const variable_list results =
          recurrent::try_run({kCell, data, listed(first), weights.vec(), has_biases, layers,
                              dropout, train, bidirectional, false, false, packing});
      if (!results.empty()) return as_tuple(results);
    }
    return composite(data, batch_sizes, first, weights, has_biases, layers, dropout, train,
                     bidirectional);
  }

  static Results as_tuple(const variable_list& x) {
    if constexpr (kCell == Cell::Lstm) {
      return {x[0], x[1], x[2]};
    } else {
      return {x[0], x[1]};
    }
  }

  template <Plain* of_plain, Packed* of_packed>
  static void add(torch::Library& library, const std::string& name) {
    library.impl((name + ".input").c_str(), &plain<of_plain>);
    library.impl((name + ".data").c_str(), &packed<of_packed>);
  }
};

template <Cell kCell>
using OfOneState = Kernels<kCell, const Tensor&, std::tuple<Tensor, Tensor>>;
using OfLstm = Kernels<Cell::Lstm, at::TensorList, std::tuple<Tensor, Tensor, Tensor>>;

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
    namespace native = at::native;
    OfLstm::add<native::lstm, native::lstm>(library, "lstm");
    OfOneState<Cell::Gru>::add<native::gru, native::gru>(library, "gru");
    OfOneState<Cell::Tanh>::add<native::rnn_tanh, native::rnn_tanh>(library, "rnn_tanh");
    OfOneState<Cell::Relu>::add<native::rnn_relu, native::rnn_relu>(library, "rnn_relu");
  }
}

}  // namespace tarry::aten
