#include "trace/debug/describe.h"

#include <algorithm>

#include "ir/text.h"

namespace tarry::trace {
namespace {

std::string list(const ir::Dims& dims) { return concat('[', join(dims, ", "), ']'); }

}  // namespace

std::string describe_difference(const TensorType& known, const TensorType& got) {
  if (known.dtype_name != got.dtype_name)
    return concat("dtype ", got.dtype_name, ", not ", known.dtype_name);
  if (known.layout.shape != got.layout.shape)
    return concat("shape ", list(got.layout.shape), ", not ", list(known.layout.shape));
  if (known.layout != got.layout)
    return concat("strides ", list(got.layout.strides), ", not ", list(known.layout.strides));
  return {};
}

std::string describe(const TensorType& type) {
  const ir::Strided& layout = type.layout;
  std::string text = concat(type.dtype_name, '[', join(layout.shape, ","), ']');
  if (layout.shape.empty()) return text;
  ir::Dims order = layout.is_contiguous() ? ir::all_dims(static_cast<int>(layout.shape.size()))
                                          : ir::memory_order(layout.strides);
  std::ranges::reverse(order);
  return concat(text, '{', join(order, ","), '}');
}

std::string describe_outputs(const Signature& signature) {
  std::vector<std::string> shapes;
  for (const TensorType* type : signature.outputs()) shapes.push_back(describe(*type));
  return shapes.size() == 1 ? shapes[0] : concat('(', join(shapes, ", "), ')');
}

std::string describe_difference(const Signature& known, const Signature& got) {
  if (&known == &got) return "it takes other tensors, or they share memory differently";
  if (known.name() != got.name()) return concat("the op is ", got.name(), ", not ", known.name());
  if (known.operands.size() != got.operands.size()) {
    return concat("it takes ", got.operands.size(), " device tensors, not ", known.operands.size());
  }
  for (size_t i = 0; i < got.operands.size(); ++i) {
    const std::string what = describe_difference(known.operands[i].type, got.operands[i].type);
    if (!what.empty()) return concat("operand ", i, " has ", what);
  }
  const std::vector<std::string> before = known.settings(nullptr);
  const std::vector<std::string> now = got.settings(nullptr);
  const auto [old, changed] = std::ranges::mismatch(before, now);
  if (old != before.end() && changed != now.end())
    return concat("it has ", *changed, ", not ", *old);
  if (before != now)
    return concat("it has (", join(now, ", "), "), not (", join(before, ", "), ')');
  return "the default dtype or a lazy conjugation differs";
}

}  // namespace tarry::trace
