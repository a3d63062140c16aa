#include "aten/lowerings/elementwise.h"

#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>

#include "aten/device/device.h"
#include "aten/record/probe.h"

namespace tarry::aten {
namespace {

at::ScalarType promoted_dtype(const Call& call) {
  at::native::ResultTypeState state;
  for (const c10::IValue& value : call.arguments().values.first(2)) {
    state = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), state)
                             : at::native::update_result_type_state(value.toScalar(), state);
  }
  return at::native::result_type(state);
}

// The output that TensorIterator would allocate, which on our device costs no memory.
at::Tensor natural_output(const Call& call) {
  const Arguments& arguments = call.arguments();
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false)
      .check_all_same_dtype(false)
      .check_all_same_device(false)
      .declare_static_dtype_and_device(at::kByte, current_device())
      .add_owned_output(at::Tensor());
  for (int i = 0; i < std::ssize(arguments.values); ++i) {
    if (arguments.values[i].isTensor() && call.has(i) && !arguments.op.parameters[i].is_out) {
      config.add_const_input(call.meta(i));
    }
  }
  return config.build().output();
}

}  // namespace

Expr Operands::as(int i, DType dtype) const {
  if (!call_.arguments().values[i].isTensor()) return call_.number(i, dtype);
  const Expr x = call_.tensor(i);
  return (x.rank() == 0 ? x : x.expand(shape_).permute(order_)).to(dtype);
}

Rule elementwise(Formula formula, ComputeIn compute_in) {
  const auto lower = [formula = std::move(formula), compute_in](Call& call) {
    const Op& op = call.arguments().op;
    const c10::OperatorHandle& base = op.rule->base.value();
    const DType result = known(probe_dtype(base, call.arguments()));
    if (op.handle != base) probe_dtype(op.handle, call.arguments());
    DType dtype = result;
    if (compute_in == ComputeIn::Promoted) dtype = known(promoted_dtype(call));
    if (compute_in == ComputeIn::First) dtype = known(call.meta(0).scalar_type());

    const Meta output = Meta::of(natural_output(call));
    require(ir::product(output.sizes) > 0);
    const Dims order =
        ir::memory_order(call.destination_strides(output.sizes).value_or(output.strides));
    const Expr value = formula(Operands(call, dtype, output.sizes, order)).to(result);
    call.result(value.expand(ir::permuted(output.sizes, order)).permute(ir::inverse(order)),
                output.strides);
  };
  return {.lower = lower, .elementwise = true};
}

}  // namespace tarry::aten
