// The table of lowerings.
#include <algorithm>

#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

const Rules* the_rules = nullptr;

// Whether `variant` takes the arguments of `base`, and besides them only outputs.
bool takes_same_arguments(const c10::FunctionSchema& base, const c10::FunctionSchema& variant) {
  const auto& arguments = variant.arguments();
  const auto outputs = std::ranges::find_if(arguments, &c10::Argument::is_out);
  return std::ranges::equal(base.arguments(), std::span(arguments.begin(), outputs),
                            [](const c10::Argument& a, const c10::Argument& b) {
                              return a.name() == b.name() && *a.type() == *b.type();
                            });
}

}  // namespace

Rules::Rules(std::span<const Family> families) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name)) overloads_.emplace(name.name, *op);
  }
  for (const Family add_family : families) add_family(*this);
  overloads_.clear();
}

void Rules::add(const std::string& name, Rule rule) {
  const size_t dot = std::min(name.find('.'), name.size());
  const std::string op =
      (name.find("::") == std::string::npos ? "aten::" : "") + name.substr(0, dot);
  const std::string overload = name.substr(std::min(dot + 1, name.size()));
  const auto base = c10::Dispatcher::singleton().findSchemaOrThrow(op.c_str(), overload.c_str());
  rule.base = base;
  rules_.emplace(base.operator_name(), rule);
  for (const std::string& family : {op, op + "_"}) {
    for (auto [it, end] = overloads_.equal_range(family); it != end; ++it) {
      const c10::OperatorHandle& variant = it->second;
      // An op that only has a composite kernel would lose its gradient if we took it over.
      const bool composite =
          variant.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
          !variant.hasKernelForDispatchKey(c10::DispatchKey::CPU);
      if (variant.schema().is_mutable() && !composite &&
          takes_same_arguments(base.schema(), variant.schema())) {
        rules_.emplace(variant.operator_name(), rule);
      }
    }
  }
}

const Rule* Rules::find(const c10::OperatorName& name) const {
  const auto found = rules_.find(name);
  return found == rules_.end() ? nullptr : &found->second;
}

void install_rules(std::span<const Rules::Family> families) { the_rules = new Rules(families); }

const Rule* find_rule(const c10::OperatorName& name) { return the_rules->find(name); }

}  // namespace tarry::aten
