// The common random ops, written with three ops of our own that are pure functions of a key and a
// counter. Every tier then draws the same values. Other random ops are host calls.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>

#include "aten/device/device.h"
#include "aten/device/generator.h"
#include "aten/device/library.h"
#include "aten/device/storage.h"
#include "aten/record/recorder.h"
#include "cpu/support/draws.h"

namespace tarry::aten {
namespace {

using Generator = std::optional<at::Generator>;
using torch::jit::Stack;

// Integers are made from the 53 bits of a double, which is unbiased enough up to here.
constexpr double kWidestRange = 0x1p32;
// Eager refuses more.
constexpr int64_t kMostCategories = 1 << 24;

template <auto fill>
at::Tensor draw_on_host(at::IntArrayRef sizes, const at::Scalar& key, const at::Scalar& counter,
                        at::ScalarType dtype) {
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kDouble, "Draws are float32 or float64");
  at::Tensor out = at::empty(sizes, at::TensorOptions(dtype).device(at::kCPU));
  fill(threads(), to_ir(dtype).value(), out.mutable_data_ptr(), out.numel(), key.toLong(),
       counter.toLong());
  return out;
}

at::Tensor permute_on_host(at::IntArrayRef sizes, const at::Scalar& key, const at::Scalar& counter,
                           at::ScalarType) {
  at::Tensor out = at::empty(sizes, at::TensorOptions(at::kLong).device(at::kCPU));
  cpu::fill_permutation(threads(),
                        {out.mutable_data_ptr<int64_t>(), static_cast<size_t>(out.numel())},
                        key.toLong(), counter.toLong());
  return out;
}

at::Tensor draw(const char* name, at::IntArrayRef sizes, at::ScalarType dtype,
                const Generator& generator) {
  const Draws draws = reserve(generator, c10::multiply_integers(sizes));
  Stack stack{sizes, draws.key, draws.counter, dtype == at::kDouble ? at::kDouble : at::kFloat};
  record(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), &stack);
  return std::move(stack[0]).toTensor();
}

at::Tensor uniform(const at::Tensor& like, at::ScalarType dtype, const Generator& generator) {
  return draw("tarry::uniform", like.sizes(), dtype, generator);
}

bool is_real_float(const at::Tensor& x) { return x.is_floating_point() && to_ir(x.scalar_type()); }

// Each of these takes the op's arguments and gives the values, or nothing to leave the call to the
// host, which also raises the errors.
using Values = at::Tensor (*)(const at::Tensor& self, std::span<const c10::IValue> rest,
                              const Generator&);

at::Tensor uniform_values(const at::Tensor& self, std::span<const c10::IValue> rest,
                          const Generator& generator) {
  const double from = rest[0].toDouble();
  const double width = rest[1].toDouble() - from;
  if (!is_real_float(self) || !(width >= 0 && std::abs(from) + width < 6e4)) return {};
  const at::Tensor values =
      uniform(self, self.scalar_type(), generator).mul(width).add(from).to(self.scalar_type());
  // Rounding must not reach the open end.
  return values.masked_fill_(values.ge(from + width), from);
}

at::Tensor normal_values(const at::Tensor& self, std::span<const c10::IValue> rest,
                         const Generator& generator) {
  if (!is_real_float(self) || !(rest[1].toDouble() >= 0)) return {};
  return draw("tarry::normal", self.sizes(), self.scalar_type(), generator)
      .mul(rest[1].toDouble())
      .add(rest[0].toDouble());
}

at::Tensor bernoulli_values(const at::Tensor& self, std::span<const c10::IValue> rest,
                            const Generator& generator) {
  const double p = rest[0].toDouble();
  if (!to_ir(self.scalar_type()) || !(p >= 0 && p <= 1)) return {};
  return uniform(self, at::kFloat, generator).lt(p);
}

// From doubles, so that none is zero, which samplers divide by.
at::Tensor exponential_values(const at::Tensor& self, std::span<const c10::IValue> rest,
                              const Generator& generator) {
  if (!is_real_float(self) || !(rest[0].toDouble() > 0)) return {};
  return uniform(self, at::kDouble, generator).add(0x1p-54).log().div(-rest[0].toDouble());
}

at::Tensor integer_values(const at::Tensor& self, std::span<const c10::IValue> rest,
                          const Generator& generator) {
  const auto dtype = to_ir(self.scalar_type());
  if (!dtype || is_float(*dtype) || rest[1].isNone()) return {};
  const int64_t from = rest[0].toInt();
  const int64_t to = rest[1].toInt();
  if (from >= to || from < lowest(*dtype) || to - 1 > highest(*dtype) ||
      static_cast<double>(to) - static_cast<double>(from) > kWidestRange) {
    return {};
  }
  return uniform(self, at::kDouble, generator).mul(to - from).to(at::kLong).add(from);
}

template <Values values_of>
void fill(const c10::OperatorHandle& op, Stack* stack) {
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  const at::Tensor& self = arguments[0].toTensor();
  const OnDevice guard(self.get_device());
  const c10::IValue& generator = arguments.back();
  const at::Tensor values =
      values_of(self, arguments.subspan(1), generator.toOptional<at::Generator>());
  if (!values.defined()) return record(op, stack);
  self.copy_(values);
  torch::jit::drop(*stack, arguments.size() - 1);
}

// Two of a million doubles are equal once in 18,000 times, and then keep their order.
void permutation(const c10::OperatorHandle& op, Stack* stack) {
  const std::span<c10::IValue> arguments = std::span(*stack).last(3);
  const int64_t count = arguments[0].toInt();
  const at::Tensor out = arguments[2].toTensor();
  if (count < 1 || out.scalar_type() != at::kLong ||
      (out.numel() != 0 && out.sizes() != at::IntArrayRef(count)))
    return record(op, stack);
  const OnDevice guard(out.get_device());
  out.resize_(count).copy_(
      draw("tarry::permutation", count, at::kDouble, arguments[1].toOptional<at::Generator>()));
  stack->erase(stack->end() - 3, stack->end() - 1);
}

// Each row's place in its cumulative distribution, of which `draws` has a column.
at::Tensor choose_on_host(const at::Tensor& weights, const at::Tensor& draws) {
  TORCH_CHECK((weights.ge(0) & weights.isfinite()).all().item<bool>(),
              "probability tensor contains either `inf`, `nan` or element < 0");
  const at::Tensor running = weights.to(at::kDouble).cumsum(-1);
  const at::Tensor total = running.slice(-1, -1);
  TORCH_CHECK(total.gt(0).all().item<bool>(),
              "invalid multinomial distribution (sum of probabilities <= 0)");
  return (running.le(draws * total) & running.lt(total)).sum(-1, true);
}

// One sample takes one draw, where eager takes one for each category.
void multinomial(const c10::OperatorHandle& op, Stack* stack) {
  const std::span<c10::IValue> arguments = std::span(*stack).last(4);
  const at::Tensor weights = arguments[0].toTensor();
  if (arguments[1].toInt() != 1 || !is_real_float(weights) || weights.numel() == 0 ||
      weights.dim() < 1 || weights.dim() > 2 || weights.size(-1) > kMostCategories)
    return record(op, stack);
  const OnDevice guard(weights.get_device());
  at::Tensor draws =
      uniform(weights.slice(-1, -1), at::kDouble, arguments[3].toOptional<at::Generator>());
  torch::jit::drop(*stack, arguments.size());
  torch::jit::push(*stack, weights, std::move(draws));
  record(c10::Dispatcher::singleton().findSchemaOrThrow("tarry::categorical", ""), stack);
}

std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p,
                                           std::optional<bool> train) {
  TORCH_CHECK(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  if (!train.value_or(true))
    return {input.clone(), input.new_ones(input.sizes(), input.options().dtype(at::kBool))};
  const OnDevice guard(input.get_device());
  at::Tensor mask = uniform(input, at::kFloat, {}).lt(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), std::move(mask)};
}

}  // namespace

void register_random() {
  static auto* const ours =
      new torch::Library(torch::Library::DEF, "tarry", std::nullopt, __FILE__, __LINE__);
  ours->def("uniform(int[] size, Scalar key, Scalar counter, ScalarType dtype) -> Tensor",
            &draw_on_host<cpu::fill_uniform>);
  ours->def("normal(int[] size, Scalar key, Scalar counter, ScalarType dtype) -> Tensor",
            &draw_on_host<cpu::fill_normal>);
  ours->def("permutation(int[] size, Scalar key, Scalar counter, ScalarType dtype) -> Tensor",
            &permute_on_host);
  ours->def("categorical(Tensor weights, Tensor draws) -> Tensor");
  ours->impl("categorical", c10::DispatchKey::CPU, &choose_on_host);

  using torch::CppFunction;
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library->impl("uniform_", CppFunction::makeFromBoxedFunction<&fill<uniform_values>>());
  library->impl("normal_", CppFunction::makeFromBoxedFunction<&fill<normal_values>>());
  library->impl("bernoulli_.float", CppFunction::makeFromBoxedFunction<&fill<bernoulli_values>>());
  library->impl("exponential_", CppFunction::makeFromBoxedFunction<&fill<exponential_values>>());
  library->impl("random_.from", CppFunction::makeFromBoxedFunction<&fill<integer_values>>());
  library->impl("randperm.generator_out", CppFunction::makeFromBoxedFunction<&permutation>());
  library->impl("multinomial", CppFunction::makeFromBoxedFunction<&multinomial>());
  library->impl("native_dropout", TORCH_FN(dropout));
}

}  // namespace tarry::aten
