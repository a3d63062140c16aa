#include "aten/record/lowering.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <limits>

#include "aten/device/device.h"
#include "aten/record/decomposer.h"
#include "aten/record/quicker_on_host.h"
#include "ir/choices.h"
#include "ir/passes.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

// Past this, some of ATen's kernels refuse.
constexpr int64_t kMaxDims = 64;

double largest_finite(DType dtype) {
  switch (dtype) {
    case DType::F16: return 65504;
    case DType::BF16: return 0x1.fep127;
    case DType::F32: return std::numeric_limits<float>::max();
    default: return std::numeric_limits<double>::max();
  }
}

Guard fits(const Item& item, DType dtype) {
  const bool is_double = c10::isFloatingType(item.dtype);
  if (is_float(dtype)) {
    return {item.index, is_double, -largest_finite(dtype), largest_finite(dtype), false, true};
  }
  // 2^63 - 1 rounds up as a double, to a value that only an integer runtime scalar can stand for.
  const double most =
      dtype == DType::I64 && is_double ? 0x1.fffffffffffffp62 : static_cast<double>(highest(dtype));
  return {item.index, is_double, static_cast<double>(lowest(dtype)), most};
}

}  // namespace

DType known(at::ScalarType dtype) {
  if (const auto found = to_ir(dtype)) return *found;
  throw Declined();
}

const c10::IValue& Call::operator[](int i) const {
  ensure(item(i).kind == Item::Fixed, arguments_.op.name,
         " looks at the value of a run-time argument");
  return arguments_.values[i];
}

bool Call::has(int i) const {
  const c10::IValue& value = arguments_.values[i];
  return value.isTensor() ? value.toTensor().defined() : !value.isNone();
}

bool Call::is_scalar(int i) const {
  return item(i).kind == Item::Number || item(i).kind == Item::HostScalar;
}

int64_t Call::dim(int i, int rank) const {
  const int64_t dim = (*this)[i].toInt();
  require(dim >= -rank && dim < rank);
  return dim < 0 ? dim + rank : dim;
}

Expr Call::operand(int index) {
  const Meta& meta = signature_.operand_metas[index];
  return {builder_, builder_.add(Prim::Input, {}, {known(meta.dtype), meta.sizes}, {index})};
}

Expr Call::pairs(int i) {
  require(item(i).kind == Item::Tensor && meta(i).is_complex() && meta(i).numel() > 0);
  const trace::TensorType type = signature_.operands[item(i).index].type.as_reals();
  require(type.dtype.has_value());
  return {builder_,
          builder_.add(Prim::Input, {}, {*type.dtype, type.layout.shape}, {item(i).index})};
}

Dims strides_like(const at::Tensor& x) {
  return x.is_non_overlapping_and_dense() ? x.strides().vec()
                                          : at::infer_dense_strides(x.sizes(), x.strides());
}

DType accurate_type(DType dtype) {
  return tracer().runner().has_accelerator() && dtype != DType::F64 ? DType::F32 : DType::F64;
}

Expr Call::scalar(const Item& item) {
  const DType dtype = is_float(known(item.dtype)) ? DType::F64 : DType::I64;
  return {builder_, builder_.add(Prim::Scalar, {}, {dtype, {}}, {item.index})};
}

Expr Call::tensor(int i) {
  if (!has(i)) return {};
  if (item(i).kind == Item::HostScalar) return scalar(item(i)).to(known(item(i).dtype));
  require(meta(i).numel() > 0 && meta(i).dim() <= kMaxDims);
  return operand(item(i).index);
}

Expr Call::distinct(int i) {
  Expr x = tensor(i);
  for (int d = 0; d < x.rank(); ++d) {
    if (meta(i).stride(d) == 0) x = x.narrow(d, 0, 1);
  }
  return x;
}

Expr Call::memory(int i) {
  const DType dtype = tensor(i).dtype();
  trace::Operand& operand = signature_.operands[item(i).index];
  operand.is_flat = true;
  return {builder_,
          builder_.add(Prim::Input, {}, {dtype, {operand.type.layout.span()}}, {item(i).index})};
}

std::vector<Expr> Call::tensors(int i) {
  std::vector<Expr> elements;
  for (const Item& element : std::span(&item(i) + 1, item(i).index)) {
    require(element.kind != Item::HostScalar);
    const bool present =
        element.kind == Item::Tensor && arguments_.operands[element.index]->numel() > 0;
    elements.push_back(present ? operand(element.index) : Expr());
  }
  return elements;
}

Expr Call::number(int i, DType dtype) {
  require(is_scalar(i));
  if (dtype != DType::Bool) signature_.guards.push_back(fits(item(i), dtype));
  return scalar(item(i)).to(dtype);
}

void Call::require_nonzero(int i, DType dtype) {
  signature_.guards.push_back(fits(item(i), dtype));
  signature_.guards.back().excludes_zero = true;
}

void Call::require_not_negative(int i) {
  signature_.guards.push_back(fits(item(i), DType::F64));
  signature_.guards.back().lowest = 0;
}

std::optional<Dims> Call::destination_strides(const Dims& shape) const {
  const int target = arguments_.op.returned_argument.at(next_return_);
  if (target < 0 || meta(target).sizes() != at::IntArrayRef(shape)) return std::nullopt;
  return meta(target).strides().vec();
}

void Call::result(const Expr& value) { result(value, ir::row_major_strides(value.shape())); }

void Call::result_in_order(const Expr& value, const Dims& order) {
  const Dims back = ir::inverse(order);
  result(value.permute(back), ir::transposed(value.shape(), back).strides);
}

void Call::result(const Expr& value, const Dims& strides) {
  result(value, Meta{to_aten(value.dtype()), value.shape(), strides});
}

void Call::result(const Expr& value, const Meta& natural) {
  const size_t position = next_return_++;
  const int target = arguments_.op.returned_argument.at(position);
  if (target < 0) {
    signature_.returns[position].results = {signature_.add_result(natural)};
    results_.push_back(value.id());
    return;
  }
  // Elementwise rules have asked the kernel whether the cast is allowed.
  const Meta& existing = signature_.operand_metas[item(target).index];
  require(existing.dtype == natural.dtype || arguments_.op.rule->elementwise);
  update(target, value.to(known(existing.dtype)));
  if (existing.sizes == natural.sizes) return;
  // Eager warns before it resizes an output that has elements.
  require(arguments_.op.parameters[target].is_out && ir::product(existing.sizes) == 0);
  signature_.resizes.push_back({item(target).index, natural});
}

void Call::empty_result(DType dtype) {
  result({builder_, builder_.add(Prim::Undefined, {}, {dtype, {0}})});
}

void Call::finish() && {
  ensure(next_return_ == signature_.returns.size(), arguments_.op.name, " lacks a result");
  std::vector<ir::ValueId> outputs;
  for (int i = 0; i < std::ssize(signature_.operands); ++i) {
    trace::Operand& operand = signature_.operands[i];
    operand.read = signature_.is_quicker_on_host && !operand.written;
    if (!operand.written) continue;
    require(operand.type.layout.is_injective());
    outputs.push_back(updates_.at(i));
  }
  outputs.insert(outputs.end(), results_.begin(), results_.end());
  ir::Graph fragment = ir::remove_dead_code(std::move(builder_).finish(outputs));
  ir::verify(fragment);
  for (const ir::Node& node : fragment.nodes) {
    if (node.prim == Prim::Input) signature_.operands[node.attrs[0]].read = true;
  }
  signature_.effectful = fragment.token != ir::kNoValue;
  signature_.fragment = std::move(fragment);
}

std::shared_ptr<Signature> try_lowering(const Arguments& arguments) {
  const auto is_lazy_view = [](const at::Tensor* t) { return t->is_conj() || t->is_neg(); };
  if (arguments.op.rule == nullptr || std::ranges::any_of(arguments.operands, is_lazy_view))
    return nullptr;
  auto signature = std::make_shared<Signature>(arguments);
  const ir::Choices::Pause pause;
  try {
    Call call(arguments, *signature);
    arguments.op.rule->lower(call);
    signature->is_quicker_on_host = is_quicker_on_host(arguments, *signature);
    std::move(call).finish();
  } catch (const Interrupted& interrupted) {
    std::rethrow_exception(interrupted.error);
  } catch (const std::exception&) {
    // Whether the rule, the builder, the verifier or a probe objected, the kernel has the answer.
    return nullptr;
  }
  return signature;
}

}  // namespace tarry::aten
