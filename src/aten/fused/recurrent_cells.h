// Steps of a recurrent layer, forward and backward, written once for tensors and for the IR.
//
// The state is `hidden`, which is multiplied by the weights, and `memory`, which the cell reads:
// an LSTM's cell state, and for the others the hidden state again. Sequences are matrices, in which
// each step has a band of rows.
#pragma once

#include <cstdint>
#include <vector>

namespace tarry::aten::recurrent {

enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };

template <class X>
struct State {
  X hidden;
  X memory;
};

template <class X>
struct Layer {
  Cell cell;
  bool reverse;
  X weight;
  X bias;  // a GRU's, if it has one; the others' are part of the inputs
};

template <class X>
struct Forward {
  X outputs;
  X products;  // of the hidden state and the weights, or an LSTM's gates, which are made of those
  X memories;  // from before each step
  State<X> last;
};

template <class X>
struct Backward {
  X inputs;  // only of a GRU; for the others it is `products`
  X products;
  State<X> first;
};

// `Arrays` has the type `Array`, the functions that the two kinds spell differently, and a `Sheet`,
// which collects a sequence: its `put` joins the parts of a step side by side, and returns that.
template <class Arrays>
class Stepper {
 public:
  using X = Arrays::Array;

  // `inputs` have been multiplied by their weights.
  Stepper(const Layer<X>& layer, const X& inputs, int64_t batch)
      : layer_(layer),
        inputs_(inputs),
        batch_(batch),
        steps_(inputs.size(0) / batch),
        width_(layer.weight.size(1)) {}

  Forward<X> forward(State<X> state) const {
    const X weight = layer_.weight.permute({1, 0});
    Sheet outputs(steps_);
    Sheet products(steps_);
    Sheet memories(steps_);
    for (int64_t i = 0; i < steps_; ++i) {
      const int64_t t = layer_.reverse ? steps_ - 1 - i : i;
      const X input = at(inputs_, t);
      const X product =
          Arrays::product(state.hidden, weight, layer_.cell == Cell::Gru ? layer_.bias : input);
      const std::vector<X> parts =
          layer_.cell == Cell::Lstm ? lstm_gates(product) : std::vector{product};
      products.put(t, parts);
      memories.put(t, {state.memory});
      state = advance(input, parts, state.memory);
      outputs.put(t, {state.hidden});
    }
    return {outputs.whole(), products.whole(), memories.whole(), state};
  }

  // Here `outputs` and `last` of `given` are gradients.
  Backward<X> backward(const Forward<X>& given) const {
    State<X> grad = given.last;
    Sheet inputs(steps_);
    Sheet products(steps_);
    for (int64_t i = 0; i < steps_; ++i) {
      const int64_t t = layer_.reverse ? i : steps_ - 1 - i;
      const Retreat back = retreat(at(inputs_, t), at(given.products, t), at(given.memories, t),
                                   {grad.hidden + at(given.outputs, t), grad.memory});
      if (!back.input.empty()) inputs.put(t, back.input);
      grad = {Arrays::product(products.put(t, back.product), layer_.weight, X()), back.memory};
    }
    return {layer_.cell == Cell::Gru ? inputs.whole() : X(), products.whole(), grad};
  }

 private:
  using Sheet = Arrays::Sheet;

  struct Retreat {
    std::vector<X> input;
    std::vector<X> product;
    X memory;
  };
  struct LstmGates {
    X in, forget, candidate, out, memory;
  };
  struct GruGates {
    X reset, keep, candidate;
  };

  X at(const X& sequence, int64_t t) const { return sequence.narrow(0, t * batch_, batch_); }
  X part(const X& gates, int64_t i) const { return gates.narrow(1, i * width_, width_); }
  static X slope(const X& sigmoid) { return (1.0 - sigmoid) * sigmoid; }
  static X tanh_slope(const X& tanh) { return 1.0 - tanh * tanh; }

  std::vector<X> lstm_gates(const X& product) const {
    return {Arrays::sigmoid(part(product, 0)), Arrays::sigmoid(part(product, 1)),
            tanh(part(product, 2)), Arrays::sigmoid(part(product, 3))};
  }

  static LstmGates lstm(const std::vector<X>& gates, const X& memory) {
    LstmGates g{gates[0], gates[1], gates[2], gates[3]};
    g.memory = g.forget * memory + g.in * g.candidate;
    return g;
  }

  GruGates gru(const X& input, const X& product) const {
    const X reset = Arrays::sigmoid(part(input, 0) + part(product, 0));
    return {reset, Arrays::sigmoid(part(input, 1) + part(product, 1)),
            tanh(part(input, 2) + reset * part(product, 2))};
  }

  State<X> advance(const X& input, const std::vector<X>& parts, const X& memory) const {
    if (layer_.cell == Cell::Lstm) {
      const LstmGates g = lstm(parts, memory);
      return {g.out * tanh(g.memory), g.memory};
    }
    const X& product = parts[0];
    X hidden;
    if (layer_.cell == Cell::Gru) {
      const GruGates g = gru(input, product);
      hidden = (memory - g.candidate) * g.keep + g.candidate;
    } else {
      hidden = layer_.cell == Cell::Tanh ? tanh(product) : Arrays::relu(product);
    }
    return {hidden, hidden};
  }

  Retreat retreat(const X& input, const X& product, const X& memory, const State<X>& grad) const {
    if (layer_.cell == Cell::Lstm) {
      const LstmGates g =
          lstm({part(product, 0), part(product, 1), part(product, 2), part(product, 3)}, memory);
      const X squashed = tanh(g.memory);
      const X total = grad.memory + grad.hidden * g.out * tanh_slope(squashed);
      return {{},
              {total * g.candidate * slope(g.in), total * memory * slope(g.forget),
               total * g.in * tanh_slope(g.candidate), grad.hidden * squashed * slope(g.out)},
              total * g.forget};
    }
    const X total = grad.hidden + grad.memory;
    if (layer_.cell == Cell::Gru) {
      const GruGates g = gru(input, product);
      const X candidate = (total - total * g.keep) * tanh_slope(g.candidate);
      const X reset = candidate * part(product, 2) * slope(g.reset);
      const X keep = total * (memory - g.candidate) * slope(g.keep);
      return {{reset, keep, candidate}, {reset, keep, candidate * g.reset}, total * g.keep};
    }
    return {{},
            {layer_.cell == Cell::Tanh ? total * tanh_slope(tanh(product))
                                       : where(product <= 0.0, 0.0, total)},
            Arrays::zeros_like(total)};
  }

  Layer<X> layer_;
  X inputs_;
  int64_t batch_;
  int64_t steps_;
  int64_t width_;
};

}  // namespace tarry::aten::recurrent
