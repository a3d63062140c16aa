// A Python function of CPU tensors, as an op on the tape: how a captured graph keeps custom ops.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/device/device.h"
#include "aten/device/host.h"
#include "ir/hash.h"
#include "python/objects.h"
#include "runtime/metrics.h"
#include "trace/tape/dry_run.h"

namespace tarry::python {
namespace {

using aten::Meta;

class HostFunction final : public trace::Signature,
                           public std::enable_shared_from_this<HostFunction> {
 public:
  // Only the layouts of the tensors count.
  HostFunction(std::string name, py::object function, const std::vector<at::Tensor>& given,
               const std::vector<bool>& written, const std::vector<at::Tensor>& returned,
               bool has_effect, std::optional<std::vector<runtime::NamedArgument>> arguments)
      : function_(hold(std::move(function))), arguments_(std::move(arguments)) {
    op_name = std::move(name);
    fingerprint = op_id = hash_bytes(op_name);
    effectful = has_effect;
    external = true;
    for (size_t i = 0; i < given.size(); ++i) {
      operands.push_back(
          {operand_metas_.emplace_back(Meta::of(given[i])).type(), true, written.at(i)});
      fingerprint = mix(fingerprint, WordsHash()(given[i].sizes().vec()));
    }
    for (const at::Tensor& tensor : returned)
      results.push_back(result_metas_.emplace_back(aten::dense_meta(tensor)).type());
  }

  std::vector<at::Tensor> record(const std::vector<at::Tensor>& given) const {
    const aten::OnDevice guard(given.empty() ? aten::index_of() : given[0].get_device());
    std::vector<trace::LazyStorage*> lazy_storages;
    std::vector<runtime::RuntimeScalar> runtime_scalars;
    for (size_t i = 0; i < operands.size(); ++i) {
      TORCH_CHECK(Meta::of(given.at(i)) == operand_metas_[i], op_name,
                  " was prepared for other tensors");
      lazy_storages.push_back(&aten::lazy_storage(given[i]));
      runtime_scalars.push_back(given[i].numel() == 0 ? 0 : given[i].storage_offset());
    }
    std::vector<at::Tensor> made;
    for (const Meta& meta : result_metas_)
      lazy_storages.push_back(&aten::lazy_storage(made.emplace_back(aten::empty_on_device(meta))));
    const trace::DryRun* dry_run = trace::DryRun::current();
    const bool is_placed = dry_run != nullptr && dry_run->site != trace::kNoSite;
    ++runtime::counter(op_name);
    aten::tracer().record({shared_from_this(), lazy_storages, runtime_scalars,
                           is_placed ? dry_run->site : aten::tracer().frontend().current_site()});
    return made;
  }

  // The function gets copies, since it may keep them.
  void call(std::span<std::byte* const> storages, const runtime::RuntimeScalar* runtime_scalars,
            std::span<runtime::BufferRef> out) const override {
    const aten::HostScope scope;
    const auto memory = [&](size_t i) {
      return storages[i] + runtime_scalars[i] * operands[i].type.element_bytes;
    };
    std::vector<at::Tensor> copies;
    for (size_t i = 0; i < operands.size(); ++i)
      copies.push_back(aten::borrow(memory(i), operand_metas_[i]).clone());
    std::vector<at::Tensor> returned;
    {
      const py::gil_scoped_acquire gil;
      returned = py::handle(function_.get())(copies).cast<std::vector<at::Tensor>>();
    }
    TORCH_CHECK(returned.size() == out.size(), op_name, " returned ", returned.size(),
                " tensors, but its fake implementation returns ", out.size());
    for (size_t i = 0; i < out.size(); ++i) {
      const Meta& meta = result_metas_[i];
      TORCH_CHECK(returned[i].sizes() == at::IntArrayRef(meta.sizes) &&
                      returned[i].scalar_type() == meta.dtype,
                  op_name, " returned ", returned[i].scalar_type(), returned[i].sizes(),
                  ", but its fake implementation returns ", meta.dtype,
                  at::IntArrayRef(meta.sizes));
      out[i] = aten::to_buffer(std::move(returned[i]), meta);
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].written) aten::borrow(memory(i), operand_metas_[i]).copy_(copies[i]);
    }
  }

  [[noreturn]] void rethrow(const std::exception_ptr& error,
                            const std::string& note) const override {
    try {
      std::rethrow_exception(error);
    } catch (const py::error_already_set& raised) {
      const py::gil_scoped_acquire gil;
      raised.value().attr("add_note")(note);
      throw;
    }
  }

  std::vector<std::string> settings(const runtime::RuntimeScalar*) const override { return {}; }
  std::optional<std::vector<runtime::NamedArgument>> named_arguments() const override {
    return arguments_;
  }

 private:
  std::shared_ptr<PyObject> function_;
  std::optional<std::vector<runtime::NamedArgument>> arguments_;
  std::vector<Meta> operand_metas_;
  std::vector<Meta> result_metas_;
};

// `numbers` is one, or a list. The widest kind among them gives the dtype.
runtime::NamedArgument named_argument(std::string name, int operand, const py::object& numbers,
                                      std::optional<std::string> text) {
  runtime::NamedArgument argument{
      .name = std::move(name), .operand = operand, .text = std::move(text)};
  if (numbers.is_none()) return argument;
  const bool is_list = py::isinstance<py::list>(numbers);
  const auto all = is_list ? numbers.cast<std::vector<py::object>>() : std::vector{numbers};
  const auto is_float = [](const py::object& x) { return py::isinstance<py::float_>(x); };
  const auto is_bool = [](const py::object& x) { return py::isinstance<py::bool_>(x); };
  const ir::DType dtype = std::ranges::any_of(all, is_float)                  ? ir::DType::F64
                          : !all.empty() && std::ranges::all_of(all, is_bool) ? ir::DType::Bool
                                                                              : ir::DType::I64;
  argument.type = {dtype, is_list ? ir::Dims{std::ssize(all)} : ir::Dims()};
  for (const py::object& x : all)
    argument.numbers.push_back(dtype == ir::DType::F64 ? std::bit_cast<int64_t>(x.cast<double>())
                                                       : x.cast<int64_t>());
  return argument;
}

}  // namespace

void bind_host_functions(py::module_& module) {
  py::class_<runtime::NamedArgument>(module, "NamedArgument")
      .def(py::init(&named_argument), py::arg("name"), py::arg("operand") = -1,
           py::arg("numbers") = py::none(), py::arg("text") = py::none());
  py::class_<HostFunction, std::shared_ptr<HostFunction>>(module, "HostFunction")
      .def(py::init<std::string, py::object, const std::vector<at::Tensor>&,
                    const std::vector<bool>&, const std::vector<at::Tensor>&, bool,
                    std::optional<std::vector<runtime::NamedArgument>>>())
      .def("record", [](const HostFunction& function, const std::vector<at::Tensor>& given) {
        return without_gil([&] { return function.record(given); });
      });
}

}  // namespace tarry::python
