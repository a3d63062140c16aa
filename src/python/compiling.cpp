// Compiling an exported model ahead of time.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aot/compiler.h"
#include "aten/device/device.h"
#include "aten/device/library.h"
#include "aten/replay/replay.h"
#include "python/bindings.h"
#include "trace/tape/dry_run.h"

namespace tarry::python {
namespace {

using compiled::FormulaId;

// See python/tarry/_export/compiling.py.
class ModelDescription {
 public:
  ModelDescription(std::vector<at::Tensor> state, bool sees_storage)
      : state_(std::move(state)), sees_storage_(sees_storage) {
    for (const aten::Storages::Storage& each : aten::Storages(state_, sees_storage_).all) {
      const auto* const data = static_cast<const std::byte*>(each.first->storage().data());
      model_.state.emplace_back(data + each.start, each.bytes);
    }
  }

  void add_symbol(int64_t least, int64_t most, int64_t example) {
    model_.manifest.symbols.push_back({least, most});
    model_.example.push_back(example);
  }
  FormulaId formula(std::string function, std::vector<FormulaId> operands, int64_t constant) {
    return formulas_.add({std::move(function), std::move(operands), constant});
  }
  void add_condition(std::string text, FormulaId formula) {
    model_.manifest.conditions.push_back({std::move(text), formula});
  }
  void add_hint(FormulaId formula) { model_.hints.push_back(formula); }
  void add_parameter(std::string name, at::ScalarType dtype, std::vector<compiled::Dimension> shape,
                     std::optional<compiled::Dimension> value) {
    const ir::DType own = passed_dtype(dtype, shape.size(), concat("input '", name, '\''));
    model_.manifest.parameters.push_back({std::move(name), own, std::move(shape), value});
  }
  void add_result(std::string name) { model_.manifest.results.push_back({std::move(name)}); }

  // `trace` takes the state and then the arguments, and returns new contiguous tensors.
  aot::RecordedModel record(const std::vector<at::Tensor>& arguments,
                            const py::object& trace) const {
    std::vector<at::Tensor> tensors = state_;
    tensors.insert(tensors.end(), arguments.begin(), arguments.end());
    const aten::Storages storages(tensors, sees_storage_);
    const auto on_stand_ins = [&](const std::vector<at::Tensor>& stand_ins) {
      trace::DryRun::current()->has_any_sizes = !model_.manifest.symbols.empty();
      return trace(stand_ins).cast<std::vector<at::Tensor>>();
    };
    std::optional<aten::Replay> replay;
    aten::tracer().frontend().without_interruptions(
        [&] { replay.emplace(storages, on_stand_ins, -1, std::vector<bool>()); });

    aot::RecordedModel recorded{.tape = replay->tape(), .draws = replay->draws()};
    for (int i = 0; i < std::ssize(model_.state); ++i) recorded.sources.push_back({false, i});
    for (int i = 0; i < std::ssize(model_.manifest.parameters); ++i) {
      if (!model_.manifest.parameters[i].value) recorded.sources.push_back({true, i});
    }
    for (const aten::Replay::Result& result : replay->results()) {
      const std::string& name = model_.manifest.results.at(recorded.outputs.size()).name;
      const ir::DType dtype =
          passed_dtype(result.meta.dtype, result.meta.sizes.size(), concat("output '", name, '\''));
      recorded.outputs.push_back({result.slot, {dtype, result.meta.sizes}});
    }
    return recorded;
  }

  // `record` takes sizes. It returns a recording, or else why there is none and whether that is
  // eager's error.
  std::vector<std::string> compile(const py::object& record, const py::object& describe,
                                   const std::vector<std::string>& targets,
                                   const py::object& load_compiler, int descriptor) {
    aot::ExportedModel model = model_;
    model.manifest.formulas = formulas_.all();
    model.describe = [&](const aot::Sizes& sizes) { return utf8(describe(sizes)); };
    model.record = [&](const aot::Sizes& sizes) {
      const py::object made = record(sizes);
      if (!py::isinstance<py::tuple>(made)) return made.cast<aot::RecordedModel>();
      throw aot::Refusal(utf8(made[py::int_(0)]), made[py::int_(1)].cast<bool>());
    };
    aot::Toolchain tools{
        {}, jit_for({}, load_compiler), disk_cache(), aten::threads(), aten::tracer().frontend()};
    for (const std::string& name : targets) {
      const cpu::NamedTarget* const target = cpu::find_target(name);
      ensure(target != nullptr, "there is no target named ", name);
      tools.targets.push_back({*target, jit_for(name, load_compiler)});
    }
    try {
      return aot::compile(std::move(model), tools, descriptor);
    } catch (const aot::Refusal& refusal) {
      raise_refused(refusal.what());
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
      throw py::error_already_set();
    }
  }

 private:
  static ir::DType passed_dtype(at::ScalarType dtype, size_t rank, const std::string& subject) {
    const std::optional<ir::DType> own = aten::to_ir(dtype);
    if (!own)
      raise_refused(
          concat("its ", subject, " has dtype ", c10::toString(dtype), ", which the C API lacks"));
    if (rank > compiled::kMaxRank)
      raise_refused(concat("its ", subject, " has more than ", compiled::kMaxRank, " dimensions"));
    return *own;
  }

  // A JIT is never destroyed, so each is made once.
  static cpu::Jit& jit_for(const std::string& target, const py::object& load_compiler) {
    static auto* const jits = new std::map<std::string, cpu::Jit*>;
    cpu::Jit*& jit = (*jits)[target];
    if (jit == nullptr)
      jit = &make_jit(py::module_::import("functools").attr("partial")(load_compiler, target));
    return *jit;
  }

  std::vector<at::Tensor> state_;
  bool sees_storage_;
  compiled::Formulas formulas_;
  aot::ExportedModel model_;
};

}  // namespace

void bind_compiling(py::module_& module) {
  py::class_<compiled::Dimension>(module, "Dimension")
      .def(py::init<int, int64_t, int64_t, FormulaId>(), py::arg("symbol") = -1,
           py::arg("scale") = 1, py::arg("offset") = 0, py::arg("formula") = -1);
  const py::class_<aot::RecordedModel> recorded(module, "RecordedModel");
  py::class_<ModelDescription>(module, "ModelDescription")
      .def(py::init<std::vector<at::Tensor>, bool>())
      .def("add_symbol", &ModelDescription::add_symbol)
      .def("formula", &ModelDescription::formula)
      .def("add_condition", &ModelDescription::add_condition)
      .def("add_hint", &ModelDescription::add_hint)
      .def("add_parameter", &ModelDescription::add_parameter)
      .def("add_result", &ModelDescription::add_result)
      .def("record", torch::wrap_pybind_function([](const ModelDescription& model,
                                                    const std::vector<at::Tensor>& arguments,
                                                    const py::object& trace) {
             return or_refused([&] { return model.record(arguments, trace); });
           }))
      .def("compile", &ModelDescription::compile);
  module.attr("MAX_SYMBOLS") = compiled::kMaxSymbols;
  module.attr("MAX_SIZE") = compiled::kMaxArrayBytes;
}

}  // namespace tarry::python
