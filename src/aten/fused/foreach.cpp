// The foreach ops that optimizers are made of. PyTorch's composite would do the same, one op for
// each tensor, but through the whole dispatcher, which is most of what tracing a small step costs.
#include <ATen/ScalarOps.h>
#include <torch/library.h>

#include <algorithm>

#include "aten/device/device.h"
#include "aten/fused/foreach.h"
#include "aten/record/recorder.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

using c10::IValue;
using torch::jit::Stack;

class Foreach final : public c10::OperatorKernel {
 public:
  explicit Foreach(c10::OperatorHandle element) : element_(std::move(element)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) const {
    const std::span<const IValue> lists = std::span(*stack).last(op.schema().arguments().size());
    if (!is_plain(lists))
      return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);

    const SiteScope one_line;
    const std::vector<c10::Argument>& parameters = element_.schema().arguments();
    const bool returns = !op.schema().returns().empty();
    c10::List<at::Tensor> results;
    Stack shared;
    for (size_t a = 0; a < parameters.size(); ++a) {
      shared.push_back(a < lists.size() ? convert(lists[a], parameters[a])
                                        : *parameters[a].default_value());
    }
    Stack call;
    for (size_t i = 0; i < lists[0].toListRef().size(); ++i) {
      call.clear();
      for (size_t a = 0; a < shared.size(); ++a) {
        call.push_back(shared[a].isList() ? convert(shared[a].toListRef()[i], parameters[a])
                                          : shared[a]);
      }
      record(element_, &call);
      if (returns) {
        results.push_back(std::move(call[0]).toTensor());
      } else {
        call[0].toTensor().unsafeGetTensorImpl()->bump_version();
      }
    }
    torch::jit::drop(*stack, lists.size());
    if (returns) stack->emplace_back(std::move(results));
  }

 private:
  // The composite has the errors, and the cases that need other dispatch keys.
  static bool is_plain(std::span<const IValue> arguments) {
    const size_t count = arguments[0].toListRef().size();
    const auto plain = [](const IValue& x) {
      return !x.isTensor() ||
             (on_device(x.toTensor()) && !x.toTensor().is_conj() && !x.toTensor().is_neg());
    };
    return count > 0 && std::ranges::all_of(arguments, [&](const IValue& argument) {
             return !argument.isList() || (argument.toListRef().size() == count &&
                                           std::ranges::all_of(argument.toListRef(), plain));
           });
  }

  static IValue convert(const IValue& value, const c10::Argument& parameter) {
    const bool wraps = value.isScalar() && parameter.type()->kind() == c10::TypeKind::TensorType;
    return wraps ? at::native::wrapped_scalar_tensor(value.toScalar()) : value;
  }

  c10::OperatorHandle element_;
};

struct Family {
  std::string op;
  const char* element_overload;
  std::vector<std::string> overloads;
};

}  // namespace

void register_foreach() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  const std::vector<std::string> binary{".Scalar", ".ScalarList", ".List"};
  const std::vector<std::string> ternary{".Scalar", ".ScalarList"};
  for (const Family& family : std::vector<Family>{{"add", "Tensor", binary},
                                                  {"sub", "Tensor", binary},
                                                  {"mul", "Tensor", binary},
                                                  {"div", "Tensor", binary},
                                                  {"addcmul", "", ternary},
                                                  {"addcdiv", "", ternary},
                                                  {"lerp", "Scalar", ternary},
                                                  {"sqrt", "", {""}}}) {
    for (const std::string& name : {family.op, family.op + "_"}) {
      const auto element = c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(),
                                                                          family.element_overload);
      for (const std::string& overload : family.overloads) {
        library->impl(concat("_foreach_", name, overload).c_str(),
                      torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Foreach>(element)));
      }
    }
  }
}

}  // namespace tarry::aten
