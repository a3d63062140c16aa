// The one call from Python that a compiled graph makes, and the way to PyTorch's decompositions.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "aten/device/device.h"
#include "aten/record/decomposer.h"
#include "aten/replay/replay_cache.h"
#include "python/objects.h"
#include "trace/tape/dry_run.h"

namespace tarry::python {
namespace {

using aten::CallKey;
using aten::ReplayCache;

bool is_tensor(py::handle value) { return THPVariable_Check(value.ptr()); }

ReplayCache::Object held(py::handle value) {
  return hold(py::reinterpret_borrow<py::object>(value));
}

std::optional<int64_t> as_integer(py::handle value) {
  if (!PyLong_CheckExact(value.ptr())) return {};
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  return overflow == 0 ? std::optional(integer) : std::nullopt;
}

CallKey call_with(const py::list& arguments, const std::vector<bool>& frozen) {
  CallKey call(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const py::handle argument = PyList_GET_ITEM(arguments.ptr(), i);
    if (is_tensor(argument)) {
      call.add_tensor(THPVariable_Unpack(argument.ptr()), i < frozen.size() && frozen[i]);
    } else if (PyFloat_CheckExact(argument.ptr())) {
      call.add_float(PyFloat_AS_DOUBLE(argument.ptr()));
    } else if (const std::optional<int64_t> integer = as_integer(argument)) {
      call.add_integer(*integer);
    } else {
      call.add_object(held(argument));
    }
  }
  return call;
}

ReplayCache::Outputs from_python(const py::object& outputs) {
  std::vector<at::Tensor> tensors;
  const auto objects = std::make_shared<std::vector<ReplayCache::Object>>();
  for (const py::handle output : outputs) {
    tensors.push_back(is_tensor(output) ? THPVariable_Unpack(output.ptr()) : at::Tensor());
    objects->push_back(is_tensor(output) ? nullptr : held(output));
  }
  return {std::move(tensors), objects};
}

py::list to_python(ReplayCache::Outputs outputs) {
  py::list list(outputs.tensors.size());
  for (size_t i = 0; i < outputs.tensors.size(); ++i) {
    at::Tensor& tensor = outputs.tensors[i];
    list[i] = tensor.defined()
                  ? py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(tensor)))
                  : py::reinterpret_borrow<py::object>(
                        static_cast<PyObject*>((*outputs.objects)[i].get()));
  }
  return list;
}

// A cache of the captures of a Python function, which takes and returns lists.
class Replayer {
 public:
  Replayer(py::object function, std::string name, int device, std::vector<bool> on_host,
           bool absolute, std::vector<bool> frozen)
      : function_(std::move(function)),
        frozen_(std::move(frozen)),
        cache_({std::move(name), device, std::move(on_host), absolute}) {}

  // None if the caller is to run the function's ops itself.
  py::object call(const py::list& arguments) {
    CallKey call = call_with(arguments, frozen_);
    if (cache_.joins_region(call)) {
      // A capture goes first, since a refusal halfway would leave ops on the region's tape.
      const bool is_capturable = cache_.replay_for(std::move(call), tracing(arguments)) != nullptr;
      return is_capturable ? function_(arguments) : py::none();
    }
    std::optional<ReplayCache::Outputs> outputs =
        without_gil([&] { return cache_.launch(std::move(call), tracing(arguments)); });
    if (!outputs) return py::none();
    return to_python(*std::move(outputs));
  }

  // Records the function's ops without running its Python. None if the caller is to do that.
  py::object splice(const py::list& arguments) {
    CallKey call = call_with(arguments, frozen_);
    std::optional<ReplayCache::Outputs> outputs =
        without_gil([&] { return cache_.splice(std::move(call), tracing(arguments)); });
    return outputs ? to_python(*std::move(outputs)) : py::object(py::none());
  }

  // For tensors that share no storage. Gives the text, the tensor that each parameter is, and those
  // that are written; or None.
  py::object stablehlo(const py::list& arguments) {
    const auto replay = cache_.replay_for(call_with(arguments, frozen_), tracing(arguments));
    if (!replay) return py::none();
    std::vector<int> written;
    const trace::Listing listing = replay->stablehlo(written);
    return py::make_tuple(listing.text, listing.parameters, written, listing.takes_seed);
  }

 private:
  ReplayCache::Trace tracing(const py::list& arguments) const {
    return [this, &arguments](const std::vector<at::Tensor>& stand_ins) {
      const py::gil_scoped_acquire gil;
      py::list given;
      auto next = stand_ins.begin();
      for (const py::handle argument : arguments)
        given.append(is_tensor(argument) ? py::cast(*next++) : py::cast<py::object>(argument));
      return from_python(function_(given));
    };
  }

  const py::object function_;
  const std::vector<bool> frozen_;  // by argument
  ReplayCache cache_;
};

bool writes_overlap(const py::sequence& values, const std::vector<size_t>& written,
                    bool only_across_storages) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(values.size());
  for (const py::object value : values)
    tensors.push_back(is_tensor(value) ? THPVariable_Unpack(value.ptr()) : at::Tensor());
  std::vector<bool> is_written(tensors.size());
  for (const size_t position : written) is_written.at(position) = true;
  return aten::writes_overlap(tensors, is_written, only_across_storages);
}

// Raises it at the main thread's next bytecode, as a signal handler would.
void raise_later(const py::error_already_set& error) {
  const auto raise = [](void* pending) {
    const std::unique_ptr<py::error_already_set> owned(
        static_cast<py::error_already_set*>(pending));
    owned->restore();
    return -1;
  };
  auto pending = std::make_unique<py::error_already_set>(error);
  if (Py_AddPendingCall(raise, pending.get()) == 0) std::ignore = pending.release();
}

// Dynamo discards whatever one of its Python guards raises, and that may be a signal's exception.
// Python's own `try` cannot catch one that is raised as a function is entered, so this is C++.
py::cpp_function keeping_interruptions(const py::object& guard) {
  const auto main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<uint64_t>();
  return py::cpp_function([guard, main_thread](const py::object& value) -> py::object {
    try {
      return guard(value);
    } catch (const py::error_already_set& first) {
      if (PyThread_get_thread_ident() != main_thread) throw;
      // A guard is pure, so an error of its own comes again.
      try {
        py::object holds = guard(value);
        raise_later(first);
        return holds;
      } catch (const py::error_already_set& second) {
        if (!first.type().is(second.type()))
          raise_later(second.matches(PyExc_Exception) ? first : second);
        throw;
      }
    }
  });
}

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
      .def(py::init<py::object, std::string, int, std::vector<bool>, bool, std::vector<bool>>())
      .def("__call__",
           torch::wrap_pybind_function([](Replayer& replayer, const py::list& arguments) {
             return replayer.call(arguments);
           }))
      .def("splice", torch::wrap_pybind_function([](Replayer& replayer, const py::list& arguments) {
             return replayer.splice(arguments);
           }))
      .def("stablehlo", &Replayer::stablehlo);
  module.def("keeping_interruptions", &keeping_interruptions);
  module.def("writes_overlap", &writes_overlap);
  module.def("site_of", [](std::string function, std::string file, int line) {
    return aten::tracer().frontend().site_of({std::move(function), std::move(file), line});
  });
  module.def("start_captured_node", [](trace::Site site) {
    if (trace::DryRun* dry_run = trace::DryRun::current()) {
      dry_run->site = site;
      dry_run->refusal.reset();
    }
  });
  module.def("fix_captured_numbers", [] {
    if (trace::DryRun* dry_run = trace::DryRun::current()) dry_run->fixes_numbers = true;
  });
  module.def("capture_refusal", [] {
    const trace::DryRun* dry_run = trace::DryRun::current();
    return dry_run != nullptr ? dry_run->refusal : std::nullopt;
  });
}

}  // namespace tarry::python
