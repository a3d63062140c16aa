// nn.LSTM, nn.GRU and nn.RNN. PyTorch's composites record some thirty ops for each step, which
// takes longer than running them. These record one for many steps, with a derivative of their own.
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
using recurrent::Ops;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Layer = recurrent::Layer<Tensor>;
using State = recurrent::State<Tensor>;
using Forward = recurrent::Forward<Tensor>;

// A signature lasts, so sequences of every length are made of the same few.
constexpr int64_t kStepsPerOp = 16;

bool is_plain(const Tensor& x) { return !at::isTensorSubclassLike(x) && !x._fw_grad(0).defined(); }

// The rows of a sequence that one op takes.
Tensor piece(const Tensor& sequence, int64_t i, int64_t batch) {
  const int64_t start = i * kStepsPerOp * batch;
  return sequence.narrow(0, start, std::min(kStepsPerOp * batch, sequence.size(0) - start));
}

// In the order of their rows.
std::vector<Forward> run_pieces(Ops ops, const Layer& layer, const Tensor& inputs, State& state) {
  const int64_t batch = state.hidden.size(0);
  const int64_t count = (inputs.size(0) / batch - 1) / kStepsPerOp + 1;
  std::vector<Forward> pieces(count);
  for (int64_t n = 0; n < count; ++n) {
    const int64_t i = layer.reverse ? count - 1 - n : n;
    pieces[i] = recurrent::forward(ops, layer, piece(inputs, i, batch), state);
    state = std::exchange(pieces[i].last, {});
  }
  return pieces;
}

template <class Piece>
Tensor joined(const std::vector<Piece>& pieces, Tensor Piece::* member) {
  return at::cat(c10::fmap(pieces, [&](const Piece& each) { return each.*member; }));
}

// One direction of one layer.
struct Recurrence : torch::autograd::Function<Recurrence> {
  static constexpr size_t kGiven = 5;

  static variable_list forward(AutogradContext* context, const Tensor& inputs, const Tensor& hidden,
                               const Tensor& memory, const Tensor& weight,
                               const std::optional<Tensor>& bias, int64_t cell, bool reverse) {
    const Layer layer{static_cast<Cell>(cell), reverse, weight, bias.value_or(Tensor())};
    State state{hidden, memory};
    const std::vector<Forward> pieces = run_pieces(Ops::One, layer, inputs, state);
    variable_list saved{inputs, hidden, memory, weight, layer.bias};
    for (const Forward& each : pieces)
      saved.insert(saved.end(), {each.outputs, each.products, each.memories});
    context->save_for_backward(std::move(saved));
    context->saved_data["cell"] = cell;
    context->saved_data["reverse"] = reverse;
    return {joined(pieces, &Forward::outputs), state.hidden, state.memory};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& inputs = saved[0];
    const Tensor& hidden = saved[1];
    const Layer layer{static_cast<Cell>(context->saved_data["cell"].toInt()),
                      context->saved_data["reverse"].toBool(), saved[3], saved[4]};
    std::vector<Forward> pieces;
    for (size_t i = kGiven; i < saved.size(); i += 3)
      pieces.push_back({saved[i], saved[i + 1], saved[i + 2]});
    // A second derivative needs to know how those came about.
    if (State state{hidden, saved[2]}; at::GradMode::is_enabled())
      pieces = run_pieces(Ops::Many, layer, inputs, state);
    const Ops ops =
        at::GradMode::is_enabled() || !std::ranges::all_of(grads, is_plain) ? Ops::Many : Ops::One;

    const int64_t batch = hidden.size(0);
    const int64_t count = std::ssize(pieces);
    std::vector<recurrent::Backward<Tensor>> backs(count);
    State state{grads[1], grads[2]};
    for (int64_t n = 0; n < count; ++n) {
      const int64_t i = layer.reverse ? n : count - 1 - n;
      backs[i] = recurrent::backward(
          ops, layer, piece(inputs, i, batch),
          {piece(grads[0], i, batch), pieces[i].products, pieces[i].memories, state});
      state = backs[i].first;
    }

    const Tensor products = joined(backs, &recurrent::Backward<Tensor>::products);
    variable_list results(kGiven + 2);
    results[0] =
        layer.cell == Cell::Gru ? joined(backs, &recurrent::Backward<Tensor>::inputs) : products;
    results[1] = state.hidden;
    results[2] = state.memory;
    if (context->needs_input_grad(3)) {
      variable_list states = c10::fmap(pieces, [](const Forward& each) { return each.outputs; });
      states.insert(layer.reverse ? states.end() : states.begin(), hidden);
      results[3] =
          products.t().mm(at::cat(states).narrow(0, layer.reverse ? batch : 0, inputs.size(0)));
    }
    if (layer.bias.defined()) results[4] = products.sum(0);
    return results;
  }
};

// The arguments of aten::lstm and its kin. For those `memory` is `hidden`.
struct Network {
  Cell cell;
  Tensor input;
  State first;
  at::TensorList weights;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool train;
  bool bidirectional;
  bool batch_first;

  int64_t directions() const { return bidirectional ? 2 : 1; }
  int64_t each() const { return has_biases ? 4 : 2; }

  // What is not goes to PyTorch's composite, which also raises the errors.
  bool is_covered() const {
    const auto is_usual = [&](const Tensor& x) {
      return x.defined() && is_plain(x) && on_device(x) && x.device() == input.device() &&
             x.dtype() == input.dtype() && x.numel() > 0;
    };
    if (!is_usual(input) || !is_usual(first.hidden) || !is_usual(first.memory) ||
        !std::ranges::all_of(weights, is_usual) || at::autocast::is_autocast_enabled(kDeviceType) ||
        (input.dtype() != at::kFloat && input.dtype() != at::kDouble) || input.dim() != 3 ||
        first.hidden.dim() != 3 || first.hidden.sizes() != first.memory.sizes() ||
        first.hidden.size(0) != layers * directions() ||
        first.hidden.size(1) != input.size(batch_first ? 0 : 1) ||
        std::ssize(weights) != layers * directions() * each()) {
      return false;
    }
    const int64_t width = first.hidden.size(2);
    const int64_t gates = width * (cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1);
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
      at::DimVector sizes{gates};
      if (i % each() == 0)
        sizes.push_back(i < directions() * each() ? input.size(2) : directions() * width);
      if (i % each() == 1) sizes.push_back(width);
      if (weights[i].sizes() != at::IntArrayRef(sizes)) return false;
    }
    return true;
  }

  variable_list run_direction(const Tensor& x, int64_t number) const {
    const at::TensorList w = weights.slice(number * each(), each());
    const bool adds_apart = has_biases && cell == Cell::Gru;
    const Tensor bias = !has_biases ? Tensor() : adds_apart ? w[2] : w[2] + w[3];
    return Recurrence::apply(at::linear(x, w[0], bias), first.hidden[number], first.memory[number],
                             w[1], adds_apart ? std::optional(w[3]) : std::nullopt,
                             static_cast<int64_t>(cell), number % directions() == 1);
  }

  std::pair<Tensor, State> run() const {
    const SiteScope one_line;
    const Tensor steps = batch_first ? input.transpose(0, 1) : input;
    Tensor x = steps.flatten(0, 1);
    variable_list hiddens;
    variable_list memories;
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0 && train && dropout != 0) x = at::dropout(x, dropout, true);
      variable_list outputs;
      for (int64_t d = 0; d < directions(); ++d) {
        const variable_list results = run_direction(x, layer * directions() + d);
        outputs.push_back(results[0]);
        hiddens.push_back(results[1]);
        memories.push_back(results[2]);
      }
      x = bidirectional ? at::cat(outputs, 1) : outputs[0];
    }
    x = at::_unsafe_view(x, {steps.size(0), steps.size(1), x.size(1)});
    return {batch_first ? x.transpose(0, 1) : x,
            {at::stack(hiddens), cell == Cell::Lstm ? at::stack(memories) : Tensor()}};
  }
};

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& input, at::TensorList first,
                                        at::TensorList weights, bool has_biases, int64_t layers,
                                        double dropout, bool train, bool bidirectional,
                                        bool batch_first) {
  const State state = first.size() == 2 ? State{first[0], first[1]} : State();
  const Network network{Cell::Lstm, input,   state, weights,       has_biases,
                        layers,     dropout, train, bidirectional, batch_first};
  if (!network.is_covered()) {
    return at::native::lstm(input, first, weights, has_biases, layers, dropout, train,
                            bidirectional, batch_first);
  }
  const auto [outputs, last] = network.run();
  return {outputs, last.hidden, last.memory};
}

using OfOneState = std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, at::TensorList, bool,
                                              int64_t, double, bool, bool, bool);

template <Cell kCell, OfOneState* composite>
std::tuple<Tensor, Tensor> of_one_state(const Tensor& input, const Tensor& first,
                                        at::TensorList weights, bool has_biases, int64_t layers,
                                        double dropout, bool train, bool bidirectional,
                                        bool batch_first) {
  const Network network{kCell,  input,   {first, first}, weights,       has_biases,
                        layers, dropout, train,          bidirectional, batch_first};
  if (!network.is_covered()) {
    return composite(input, first, weights, has_biases, layers, dropout, train, bidirectional,
                     batch_first);
  }
  const auto [outputs, last] = network.run();
  return {outputs, last.hidden};
}

}  // namespace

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
