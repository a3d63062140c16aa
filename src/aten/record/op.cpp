#include "aten/record/op.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <span>
#include <unordered_map>

#include "aten/device/host.h"
#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

// A prime, since the hashes are addresses.
constexpr size_t kRecentOps = 1021;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

bool holds_tensors(const c10::TypePtr& type) {
  const auto list = type->cast<c10::ListType>();
  return without_optional(list ? list->getElementType() : type)->kind() ==
         c10::TypeKind::TensorType;
}

// A number that decides the shape of a result belongs to the signature.
bool sets_shape(const Op& op, const c10::Argument& argument) {
  return is_one_of(op.name, {"aten::arange", "aten::range"}) ||
         (op.name.find("upsample") != std::string::npos && argument.name().starts_with("scale"));
}

Parameter describe(const Op& op, const c10::Argument& argument) {
  Parameter parameter{.written = is_written(argument), .is_out = argument.is_out()};
  const c10::TypeKind kind = without_optional(argument.type())->kind();
  const bool specialised =
      op.rule != nullptr && std::ranges::any_of(op.rule->specialised, [&](const auto& name) {
        return name == argument.name() || name == "*";
      });
  if (kind == c10::TypeKind::GeneratorType) parameter.kind = Parameter::Generator;
  if ((kind == c10::TypeKind::NumberType || kind == c10::TypeKind::FloatType) && !specialised &&
      !sets_shape(op, argument)) {
    parameter.kind = Parameter::Number;
    parameter.is_alpha =
        op.rule != nullptr && op.rule->drops_unit_alpha != nullptr && argument.name() == "alpha";
  }
  parameter.is_index = !parameter.written && holds_tensors(argument.type()) &&
                       is_one_of(argument.name(), {"index", "indices", "lengths", "batch_sizes",
                                                   "input_lengths", "target_lengths"});
  return parameter;
}

int find_returned_argument(const c10::FunctionSchema& schema, const c10::Argument& result) {
  if (!is_written(result)) return -1;
  const auto same = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
    return is_written(argument) && *argument.alias_info() == *result.alias_info();
  });
  return same == schema.arguments().end() ? -1
                                          : static_cast<int>(same - schema.arguments().begin());
}

bool misreads_strides(std::string_view op) {
  constexpr std::array kFamilies{"conv", "pool", "group_norm", "_int_mm", "pack_mm"};
  return op.starts_with("aten::") && std::ranges::any_of(kFamilies, [&](const char* family) {
           return op.find(family) != std::string_view::npos;
         });
}

// An extent of 1 lets a tensor pass for one memory format with the strides of another.
bool has_ambiguous_strides(const at::Tensor& x) {
  return x.defined() && x.layout() == at::kStrided && x.numel() > 0 &&
         std::ranges::count(x.sizes(), 1) + std::ranges::count(x.strides(), 0) > 0;
}

Op describe(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  const uint64_t id = std::hash<std::string>()(c10::toString(handle.operator_name()));
  Op op{
      .handle = handle, .name = schema.name(), .id = id, .rule = find_rule(handle.operator_name())};
  for (const c10::Argument& argument : schema.arguments()) {
    op.parameters.push_back(describe(op, argument));
    const bool is_label = argument.name() == "target" && op.name.find("loss") != std::string::npos;
    op.checks_values |= op.parameters.back().is_index || is_label;
  }
  // Indexing has a dynamic shape only with masks, which the recorder looks for.
  op.immediate = (handle.hasTag(at::Tag::dynamic_output_shape) && op.name != "aten::index") ||
                 (schema.returns().empty() && !schema.is_mutable()) ||
                 op.name.starts_with("aten::unique") || op.name.starts_with("aten::_unique") ||
                 op.name == "aten::bincount";
  for (const c10::Argument& result : schema.returns()) {
    op.returned_argument.push_back(find_returned_argument(schema, result));
    const bool is_view = result.alias_info() != nullptr && op.returned_argument.back() < 0;
    op.immediate |= is_view || !holds_tensors(result.type());
  }
  op.elementwise =
      handle.hasTag(at::Tag::pointwise) || (op.rule != nullptr && op.rule->elementwise);
  op.takes_draws = is_one_of(op.name, {"tarry::uniform", "tarry::normal", "tarry::permutation"});
  op.copies = is_one_of(op.name, {"aten::copy_", "aten::clone", "aten::_to_copy"});
  op.misreads_strides = misreads_strides(op.name);
  op.may_accumulate = op.name == "aten::add_";
  op.updates_statistics =
      op.name.ends_with("native_batch_norm") || (op.name.ends_with("native_batch_norm_legit") &&
                                                 schema.argumentIndexWithName("running_mean"));
  op.immediate |= op.name == "aten::batch_norm_update_stats";
  const std::string bare = op.name.substr(op.name.find("::") + 2);
  op.traced = &runtime::counter("xla::" + bare);
  op.unlowered = &runtime::counter(op.name);
  return op;
}

}  // namespace

void Op::call_on_host(torch::jit::Stack& stack) const {
  if (misreads_strides) {
    const std::vector<c10::Argument>& declared = handle.schema().arguments();
    const std::span arguments = std::span(stack).last(declared.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].isTensor() || declared[i].alias_info() != nullptr) continue;
      if (const at::Tensor& x = arguments[i].toTensor(); has_ambiguous_strides(x))
        arguments[i] = with_usual_strides(x, x.suggest_memory_format());
    }
  }
  handle.callBoxed(stack);
}

const Op& Op::of(const c10::OperatorHandle& handle) {
  // Ops are never removed, so the recent ones can be found without the lock.
  static std::array<std::atomic<const Op*>, kRecentOps> recent{};
  std::atomic<const Op*>& place = recent[std::hash<c10::OperatorHandle>()(handle) % kRecentOps];
  if (const Op* op = place; op != nullptr && op->handle == handle) return *op;
  static auto* const mutex = new std::mutex;
  static auto* const ops = new std::unordered_map<c10::OperatorHandle, Op>;
  const std::scoped_lock lock(*mutex);
  auto known = ops->find(handle);
  if (known == ops->end()) known = ops->emplace(handle, describe(handle)).first;
  place = &known->second;
  return known->second;
}

}  // namespace tarry::aten
