// A script object for the tests of effects. PyTorch has no way to define one in Python.
#include <torch/custom_class.h>

namespace {

struct Stack : torch::CustomClassHolder {
  std::vector<at::Tensor> items;
};

using Field = std::tuple<std::string, std::vector<at::Tensor>>;
using Fields = std::tuple<Field>;
using Self = const c10::intrusive_ptr<Stack>&;

const auto kRegistered =
    torch::class_<Stack>("tests", "Stack")
        .def(torch::init<>())
        .def("push", [](Self self, const at::Tensor& x) { self->items.push_back(x); })
        .def("pop",
             [](Self self) {
               at::Tensor top = self->items.back();
               self->items.pop_back();
               return top;
             })
        .def("size", [](Self self) { return static_cast<int64_t>(self->items.size()); })
        .def("__obj_flatten__", [](Self self) { return Fields{Field{"items", self->items}}; })
        .def_pickle([](Self self) { return self->items; },
                    [](std::vector<at::Tensor> items) {
                      auto stack = c10::make_intrusive<Stack>();
                      stack->items = std::move(items);
                      return stack;
                    });

}  // namespace
