// Softmax and the normalisation layers.
#include <algorithm>

#include "aten/lowerings/probed.h"
#include "aten/record/lowering.h"
#include "ir/library.h"

namespace tarry::aten {
namespace {

// A tensor of exactly this type, widened. Null if it is absent.
Expr matching(Call& call, int i, const ir::Type& type) {
  const Expr x = call.tensor(i);
  require(!x || x.type() == type);
  return x ? x.widen() : x;
}

void softmax(Call& call, bool logarithm) {
  const Expr x = floats(call, 0);
  const Dims dim{call.dim(1, x.rank())};
  require(!call[2].toBool());
  const Expr shifted = x.widen() - reduce(Prim::ReduceMax, x.widen(), dim);
  const Expr total = sum(exp(shifted), dim);
  // Along the last dimension, eager keeps the sum and its logarithm in the operand's dtype.
  const auto kept = [&](const Expr& y) {
    return dim[0] == x.rank() - 1 ? y.to(x.dtype()).widen() : y;
  };
  call.result(
      (logarithm ? shifted - kept(log(kept(total))) : exp(shifted) * (1 / total)).to(x.dtype()));
}

void softmax_backward(Call& call, bool logarithm) {
  const Expr given = floats(call, 0);
  const Expr grad = given.widen();
  const Expr y = matching(call, 1, given.type());
  const Dims dim{call.dim(2, y.rank())};
  require(known(call[3].toScalarType()) == given.dtype());
  call.result((logarithm ? grad - exp(y) * sum(grad, dim) : y * (grad - sum(grad * y, dim)))
                  .to(given.dtype()));
}

Expr variance_about(const Expr& x, const Expr& centre, const Dims& dims) {
  return mean((x - centre) * (x - centre), dims);
}

// The trailing dimensions of `x`, which must have the shape that argument `i` gives.
Dims normalised_dims(const Call& call, int i, const Expr& x) {
  const Dims shape = call[i].toIntVector();
  const auto leading = x.rank() - std::ssize(shape);
  require(!shape.empty() && leading >= 0 &&
          std::equal(shape.begin(), shape.end(), x.shape().begin() + leading));
  Dims dims = ir::all_dims(x.rank());
  dims.erase(dims.begin(), dims.begin() + leading);
  return dims;
}

// That of a norm's parameters and statistics: the input's, or float32 for a half input.
DType parameter_dtype(Call& call, const Expr& input, std::initializer_list<int> places) {
  for (int i : places) {
    if (call.has(i) && call.meta(i).scalar_type() == at::kFloat) return math_type(input.dtype());
  }
  return input.dtype();
}

void layer_norm(Call& call) {
  const Expr input = floats(call, 0);
  const Expr x = input.widen();
  const Dims dims = normalised_dims(call, 1, x);
  const ir::Type parameter{parameter_dtype(call, input, {2, 3}), call[1].toIntVector()};
  const Expr centre = mean(x, dims);
  const Expr scale = 1 / sqrt(variance_about(x, centre, dims) + call.number(4, x.dtype()));
  Expr y = (x - centre) * scale;
  if (const Expr weight = matching(call, 2, parameter)) y = y * weight;
  if (const Expr bias = matching(call, 3, parameter)) y = y + bias;
  call.result(y.to(input.dtype()));
  for (const Expr& each : {centre, scale}) call.result(each.to(parameter.dtype));
}

void layer_norm_backward(Call& call) {
  const Expr input = floats(call, 1);
  const Dims dims = normalised_dims(call, 2, input);
  const ir::Type parameter{parameter_dtype(call, input, {5, 6}), call[2].toIntVector()};
  ir::Type statistic{parameter.dtype, input.shape()};
  for (int64_t dim : dims) statistic.shape[dim] = 1;
  const Expr grad = matching(call, 0, input.type());
  const Expr scale = matching(call, 4, statistic);
  const Expr weight = matching(call, 5, parameter);
  const Expr unit = (input.widen() - matching(call, 3, statistic)) * scale;
  const Expr g = weight ? grad * weight : grad;
  const auto wanted = call[7].toBoolList();
  require((!wanted[1] || weight) && (!wanted[2] || matching(call, 6, parameter)));

  const Dims leading = ir::all_dims(static_cast<int>(dims[0]));
  const std::array gradients{(g - mean(g, dims) - unit * mean(g * unit, dims)) * scale,
                             sum(grad * unit, leading).reshape(parameter.shape),
                             sum(grad, leading).reshape(parameter.shape)};
  for (size_t i = 0; i < gradients.size(); ++i) {
    wanted[i] ? call.result(gradients[i].to(i == 0 ? input.dtype() : parameter.dtype))
              : call.undefined_result();
  }
}

// The input of a batch norm in memory order, and its per-channel operands laid along it.
class Channels {
 public:
  Channels(Call& call, int input_at)
      : call_(call),
        input_(floats(call, input_at)),
        dtype_(parameter_dtype(call, input_, {input_at + 1, input_at + 2, input_at + 3})) {
    const at::Tensor& meta = call.meta(input_at);
    require(input_.rank() >= 2);
    const bool last =
        !meta.is_contiguous() && (meta.is_contiguous(at::MemoryFormat::ChannelsLast) ||
                                  meta.suggest_memory_format() != at::MemoryFormat::Contiguous);
    order_ = ir::WindowAttrs{.channels_last = last}.order(input_.rank());
    axis_ = ir::inverse(order_)[1];
    others = ir::all_dims(input_.rank());
    others.erase_if([&](int64_t d) { return d == axis_; });
  }

  Expr image(int i) const { return matching(call_, i, input_.type()).permute(order_); }
  Expr vector(int i) const {
    const Expr x = matching(call_, i, {dtype_, {input_.size(1)}});
    return x ? x.along(axis_, input_.rank()) : x;
  }
  double count() const {
    return static_cast<double>(input_.numel()) / static_cast<double>(input_.size(1));
  }

  void image_result(const Expr& x) const { call_.result_in_order(x.to(input_.dtype()), order_); }
  Expr as_vector(const Expr& x) const { return x.to(dtype_).reshape({input_.size(1)}); }
  Expr as_saved(const Expr& x) const { return x.to(dtype_).widen(); }

  Dims others;

 private:
  Call& call_;
  Expr input_;
  DType dtype_;
  Dims order_;
  int64_t axis_;
};

void batch_norm(Call& call) {
  const Channels c(call, 0);
  const Expr x = c.image(0);
  const bool training = call[5].toBool();
  require(call.has(3) == call.has(4) && (training ? c.count() > 1 : call.has(3)));
  const Expr centre = training ? mean(x, c.others) : c.vector(3);
  const Expr spread = training ? variance_about(x, centre, c.others) : c.vector(4);
  const Expr scale = 1 / sqrt(spread + call.number(7, x.dtype()));
  call.require_nonzero(7, DType::F64);

  // Eager normalises with the statistics as it saves them.
  const auto used = [&](const Expr& statistic) {
    return training ? c.as_saved(statistic) : statistic;
  };
  const Expr slope = call.has(1) ? used(scale) * c.vector(1) : used(scale);
  const Expr intercept = call.has(2) ? c.vector(2) - used(centre) * slope : -(used(centre) * slope);
  c.image_result(fma(x, slope, intercept));
  for (const Expr& saved : {centre, scale}) {
    training ? call.result(c.as_vector(saved)) : call.empty_result(c.as_vector(saved).dtype());
  }
  if (!training || !call.has(3)) return;
  const Expr momentum = call.number(6, x.dtype());
  const Expr count = x.constant(c.count());
  const Expr unbiased = spread * (count / (count - 1));
  call.update(3, c.as_vector(momentum * centre + (1 - momentum) * c.vector(3)));
  call.update(4, c.as_vector(momentum * unbiased + (1 - momentum) * c.vector(4)));
}

void batch_norm_backward(Call& call) {
  const Channels c(call, 1);
  const Expr grad = c.image(0);
  const bool training = call[7].toBool();
  const int statistics = training ? 5 : 3;
  require(call.has(statistics) && call.has(statistics + 1));
  const Expr centred = c.image(1) - c.vector(statistics);
  const Expr scale = training ? c.vector(6) : 1 / sqrt(c.vector(4) + call.number(8, grad.dtype()));
  const Expr total = sum(grad, c.others);
  const Expr moment = sum(grad * centred, c.others);
  const Expr slope = call.has(2) ? scale * c.vector(2) : scale;
  const Expr projected = grad - total / c.count() - centred * (moment * scale * scale / c.count());
  const auto wanted = call[9].toBoolList();
  wanted[0] ? c.image_result((training ? projected : grad) * slope) : call.undefined_result();
  wanted[1] ? call.result(c.as_vector(moment * scale)) : call.undefined_result();
  wanted[2] ? call.result(c.as_vector(total)) : call.undefined_result();
}

// A group norm's arrays, as (batch, group, channel in the group, place).
struct Groups {
  Groups(const Call& call, int batch_at)
      : shape{call[batch_at].toInt(), call[batch_at + 3].toInt(),
              call[batch_at + 1].toInt() / call[batch_at + 3].toInt(), call[batch_at + 2].toInt()} {
  }

  Expr image(const Expr& x) const { return x.widen().reshape(shape); }
  Expr statistic(const Expr& x) const { return x.widen().reshape({shape[0], shape[1], 1, 1}); }
  Expr parameter(const Expr& x) const { return x.widen().reshape({1, shape[1], shape[2], 1}); }

  Dims shape;
};

std::vector<Expr> group_norm(Call& call, const Layouts& layouts) {
  const Groups groups(call, 3);
  const Expr x = groups.image(floats(call, 0));
  const Expr centre = mean(x, {2, 3});
  const Expr scale = 1 / sqrt(variance_about(x, centre, {2, 3}) + call.number(7, x.dtype()));
  Expr y = (x - centre) * scale;
  if (call.has(1)) y = y * groups.parameter(call.tensor(1));
  if (call.has(2)) y = y + groups.parameter(call.tensor(2));
  return {y.reshape(layouts[0]->sizes), centre.reshape(layouts[1]->sizes),
          scale.reshape(layouts[2]->sizes)};
}

std::vector<Expr> group_norm_backward(Call& call, const Layouts&) {
  const Groups groups(call, 5);
  const Expr grad = groups.image(floats(call, 0));
  const Expr scale = groups.statistic(call.tensor(3));
  const Expr unit = (groups.image(call.tensor(1)) - groups.statistic(call.tensor(2))) * scale;
  const Expr g = call.has(4) ? grad * groups.parameter(call.tensor(4)) : grad;
  const Dims channels{call[6].toInt()};
  return {((g - mean(g, {2, 3}) - unit * mean(g * unit, {2, 3})) * scale)
              .reshape(call.tensor(1).shape()),
          sum(sum(grad * unit, {3}), {0}).reshape(channels),
          sum(sum(grad, {3}), {0}).reshape(channels)};
}

}  // namespace

void add_norms(Rules& rules) {
  for (const bool logarithm : {false, true}) {
    const std::string name = logarithm ? "_log_softmax" : "_softmax";
    rules.add(name, [logarithm](Call& call) { softmax(call, logarithm); });
    rules.add(name + "_backward_data",
              [logarithm](Call& call) { softmax_backward(call, logarithm); });
  }
  rules.add("native_layer_norm", layer_norm);
  rules.add("native_layer_norm_backward", layer_norm_backward);
  rules.add("native_batch_norm", batch_norm);
  rules.add("_native_batch_norm_legit", batch_norm);
  rules.add("native_group_norm", probed(group_norm));
  rules.add("native_group_norm_backward", probed(group_norm_backward));
  rules.add("native_batch_norm_backward", batch_norm_backward);
}

}  // namespace tarry::aten
