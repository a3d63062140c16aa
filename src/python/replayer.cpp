// The one call from Python that a compiled graph makes, and the way to PyTorch's decompositions.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "aten/device/device.h"
#include "aten/record/decomposer.h"
#include "aten/record/replay.h"
#include "ir/hash.h"
#include "python/bindings.h"
#include "runtime/lru.h"
#include "trace/tape/capture.h"

namespace tarry::python {
namespace {

// Its state belongs to the GIL.
class Replayer {
 public:
  static constexpr size_t kMaxLayouts = 256;

  Replayer(py::object trace, std::string name, int device, std::vector<bool> on_host, bool absolute)
      : trace_(std::move(trace)),
        name_(std::move(name)),
        device_(device),
        on_host_(std::move(on_host)),
        absolute_(absolute) {}

  py::list call(const py::list& arguments) {
    const std::vector<at::Tensor> tensors = tensors_of(arguments);
    // A compiled region is one program, so within one the ops are recorded like any others.
    if (device_ >= 0 && trace::Tracer::in_region() &&
        std::ranges::all_of(tensors, aten::on_device) &&
        std::find(on_host_.begin(), on_host_.end(), true) == on_host_.end()) {
      return trace_(arguments);
    }
    const aten::Storages storages(tensors, absolute_);
    const std::shared_ptr<Captured> captured = find_or_capture(arguments, storages);
    std::vector<at::Tensor> results =
        without_gil([&] { return captured->replay->run(storages, name_); });
    py::list outputs(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      outputs[i] = results[i].defined()
                       ? py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(results[i])))
                       : captured->others[i];
    }
    return outputs;
  }

  // For tensors that share no storage. Gives the text, the tensor that each parameter is, and those
  // that are written.
  py::tuple stablehlo(const py::list& arguments) {
    const std::vector<at::Tensor> tensors = tensors_of(arguments);
    std::vector<int> written;
    const trace::Listing listing =
        find_or_capture(arguments, {tensors, absolute_})->replay->stablehlo(written);
    return py::make_tuple(listing.text, listing.parameters, written);
  }

 private:
  struct Captured {
    std::unique_ptr<aten::Replay> replay;
    std::vector<py::object> others;  // by output: what is not a tensor
    std::vector<py::object> named;   // the arguments whose addresses are in the key
  };

  static std::vector<at::Tensor> tensors_of(const py::list& arguments) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(arguments.size());
    for (const py::handle argument : arguments) {
      if (!THPVariable_Check(argument.ptr())) continue;
      const at::Tensor& tensor = tensors.emplace_back(THPVariable_Unpack(argument.ptr()));
      if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized() ||
          tensor._is_zerotensor() || tensor.key_set().has(c10::DispatchKey::Python) ||
          !tensor.has_storage() || !(tensor.is_cpu() || aten::on_device(tensor))) {
        throw trace::CaptureRefused("an argument is no plain tensor");
      }
    }
    return tensors;
  }

  std::shared_ptr<Captured> find_or_capture(const py::list& arguments,
                                            const aten::Storages& storages) {
    std::vector<int64_t> key;
    key.reserve(12 * arguments.size() + 1);
    key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    std::vector<py::object> named;
    for (const py::handle argument : arguments) {
      PyObject* object = argument.ptr();
      int overflow = 0;
      if (THPVariable_Check(object)) {
        key.push_back(0);
      } else if (PyFloat_CheckExact(object)) {
        key.insert(key.end(), {1, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object))});
      } else if (const int64_t n = PyLong_CheckExact(object)
                                       ? PyLong_AsLongLongAndOverflow(object, &overflow)
                                       : 0;
                 PyLong_CheckExact(object) && overflow == 0) {
        key.insert(key.end(), {2, n});
      } else {
        key.insert(key.end(), {3, reinterpret_cast<int64_t>(object)});
        named.push_back(py::reinterpret_borrow<py::object>(argument));
      }
    }
    storages.add_to(key);
    if (const auto* known = captures_.find(key)) return *known;

    auto captured = std::make_shared<Captured>(Captured{nullptr, {}, std::move(named)});
    const auto trace = [&](const std::vector<at::Tensor>& stand_ins) {
      trace::Capture::current()->tape->sizes = sizes_of(arguments);
      py::list given;
      auto next = stand_ins.begin();
      for (const py::handle argument : arguments)
        THPVariable_Check(argument.ptr()) ? given.append(py::cast(*next++))
                                          : given.append(argument);
      std::vector<at::Tensor> results;
      for (const py::handle output : trace_(given)) {
        const bool is_tensor = THPVariable_Check(output.ptr());
        results.push_back(is_tensor ? THPVariable_Unpack(output.ptr()) : at::Tensor());
        captured->others.push_back(is_tensor ? py::none()
                                             : py::reinterpret_borrow<py::object>(output));
      }
      return results;
    };
    captured->replay = std::make_unique<aten::Replay>(storages, trace, device_, on_host_);
    return captures_.insert(std::move(key), captured);
  }

  // Dynamo passes each symbolic size as an integer. The kernels that were made for a first call
  // with tiny ones serve all later calls.
  ir::Sizes sizes_of(const py::list& arguments) {
    ir::Sizes sizes = first_sizes_.value_or(ir::Sizes::Fixed);
    for (const py::handle x : arguments) {
      if (!PyLong_CheckExact(x.ptr())) continue;
      const bool tiny = x > py::int_(1) && x <= py::int_(ir::kTinyExtent);
      sizes = std::max(sizes, tiny ? ir::Sizes::VaryingAndTiny : ir::Sizes::Varying);
    }
    if (!first_sizes_) first_sizes_ = sizes;
    return sizes;
  }

  py::object trace_;
  std::string name_;
  int device_;
  std::vector<bool> on_host_;
  bool absolute_;
  std::optional<ir::Sizes> first_sizes_;
  runtime::Lru<std::vector<int64_t>, std::shared_ptr<Captured>, WordsHash> captures_{kMaxLayouts};
};

std::vector<at::Tensor> decompose(const c10::OperatorHandle& op,
                                  const torch::jit::Stack& arguments) {
  const py::gil_scoped_acquire gil;
  py::list given;
  for (const c10::IValue& argument : arguments) given.append(torch::jit::toPyObject(argument));
  py::object results;
  try {
    const c10::OperatorName& name = op.operator_name();
    results = py::module_::import("_tarry.torch_internals.decompositions")
                  .attr("run")(name.name, name.overload_name, given);
  } catch (const py::error_already_set& error) {
    if (error.matches(PyExc_Exception)) throw;
    throw aten::Interrupted{std::current_exception()};  // NOLINT(bugprone-std-exception-baseclass)
  }
  std::vector<at::Tensor> tensors;
  for (const py::handle result : results)
    tensors.push_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
  return tensors;
}

}  // namespace

void bind_replayer(py::module_& module) {
  aten::set_decomposer(&decompose);
  py::class_<Replayer>(module, "Replayer")
      .def(py::init<py::object, std::string, int, std::vector<bool>, bool>())
      .def("__call__",
           torch::wrap_pybind_function([](Replayer& replayer, const py::list& arguments) {
             return replayer.call(arguments);
           }))
      .def("stablehlo", &Replayer::stablehlo);
  module.attr("CAPTURE_REFUSED") = trace::CaptureRefused::kPrefix;
  module.def("site_of", [](std::string function, std::string file, int line) {
    return aten::tracer().frontend().site_of({std::move(function), std::move(file), line});
  });
  module.def("set_captured_site", [](trace::Site site) {
    if (trace::Capture* capture = trace::Capture::current()) capture->site = site;
  });
}

}  // namespace tarry::python
