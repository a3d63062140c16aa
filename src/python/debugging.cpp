// Dumps, and the reports of runs that tarry/_device/observers.py hands out.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "aten/device/device.h"
#include "aten/device/storage.h"
#include "ir/passes.h"
#include "ir/text.h"
#include "python/objects.h"
#include "python/plugin.h"
#include "trace/debug/describe.h"
#include "trace/debug/drawing.h"
#include "trace/debug/listing.h"
#include "trace/tape/lower.h"

namespace tarry::python {
namespace {

using aten::tracer;
using namespace pybind11::literals;

// Ops shown on each side of a departure.
constexpr size_t kContext = 4;

std::string print(const trace::Drawing& drawing, const std::string& format) {
  return format == "dot" ? to_dot(drawing) : to_text(drawing);
}

bool is_for_engine(const std::string& format) { return format == "llvm" || format == "steps"; }

std::string for_engine(const trace::Tape& tape, const std::vector<bool>& wanted, bool with_effects,
                       const std::string& format) {
  ir::Graph graph = lower(tape, wanted, aten::engine(), with_effects);
  return format == "llvm" ? aten::engine().source(std::move(graph), wanted)
                          : aten::engine().steps(std::move(graph), wanted);
}

bool is_for_xla(const std::string& format) { return format == "hlo" || format == "stablehlo"; }

std::string for_xla(const trace::Tape& tape, const std::vector<trace::Root>& roots,
                    bool with_effects, const std::string& format, const trace::Sample& sample) {
  return dump_for_xla(tape, roots, with_effects, format == "hlo", tracer().frontend(), sample);
}

trace::Sample as_it_stands(const trace::Tape& tape) {
  trace::Sample sample{placement_of(tape)};
  sample.placement.numerics = tracer().frontend().numerics();
  return sample;
}

std::string dump(const trace::RunReport& run, const std::string& format) {
  if (is_for_xla(format))
    return for_xla(run.tape, roots_of(run.tape, run.wanted), true, format, {run.sample.placement});
  return is_for_engine(format) ? for_engine(run.tape, run.wanted, true, format)
                               : print(draw(run.tape, run.wanted, tracer().frontend()), format);
}

std::string dump_pending(const py::list& tensors, const std::string& format) {
  std::vector<trace::Root> roots;
  std::vector<const trace::LazyStorage*> storages;
  std::string text;
  try {
    for (const py::handle object : tensors) {
      const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
      storages.push_back(&aten::lazy_storage(tensor));
      roots.push_back({storages.back(), aten::Meta::of(tensor).type(), tensor.storage_offset()});
    }
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
  const auto print_tape = [&](const trace::Tape& tape) {
    if (format == "ir") {
      text = ir::to_string(lower(tape, tape.pending_among(storages),
                                 tracer().runner().device_backend(), false, as_it_stands(tape)));
      return;
    }
    text = is_for_xla(format)      ? for_xla(tape, roots, false, format, as_it_stands(tape))
           : is_for_engine(format) ? for_engine(tape, tape.pending_among(storages), false, format)
                                   : print(draw(tape, roots, tracer().frontend()), format);
  };
  const int device = storages.empty() ? 0 : storages[0]->device;
  tracer().runner().with_compiler([&] { tracer().inspect(print_tape, device, storages); });
  return text;
}

std::string live_stablehlo(int device) {
  std::string text;
  const auto print_tape = [&](const trace::Tape& tape) {
    text =
        for_xla(tape, roots_of(tape, tape.live_results()), true, "stablehlo", as_it_stands(tape));
  };
  tracer().inspect(print_tape, device);
  return text;
}

py::tuple place_of(trace::Site site) {
  const trace::Place place = tracer().frontend().place(site);
  py::object caller = py::none();
  if (place.caller != trace::kNoSite) {
    const trace::Place users = tracer().frontend().place(place.caller);
    caller = py::make_tuple(users.file, users.line);
  }
  return py::make_tuple(place.file, place.line, caller, place.is_backward);
}

// Like `[32,64] [64,100]`.
std::string operand_shapes(const trace::Tape& tape, int entry) {
  constexpr size_t kMostShown = 3;
  std::vector<std::string> shapes;
  for (size_t i = 0; entry >= 0 && i < tape.entries()[entry].signature->operands.size(); ++i) {
    const ir::Dims& shape = tape.entries()[entry].signature->operands[i].type.layout.shape;
    if (!shape.empty() && shapes.size() < kMostShown)
      shapes.push_back(concat('[', join(shape, ","), ']'));
  }
  return join(shapes, " ");
}

py::list excerpt(const trace::Outline& outline, size_t centre) {
  py::list rows;
  for (size_t i = centre - std::min(centre, kContext);
       i < std::min(centre + kContext + 1, outline.ops.size()); ++i) {
    const trace::Signature& signature = *outline.ops[i].signature;
    std::vector<std::string> arguments;
    for (const trace::Operand& operand : signature.operands)
      arguments.push_back(describe(operand.type));
    for (std::string& setting : signature.settings(nullptr))
      arguments.push_back(std::move(setting));
    rows.append(py::make_tuple(
        i,
        concat(signature.name(), '(', join(arguments, ", "), ") -> ", describe_outputs(signature)),
        place_of(outline.ops[i].site)));
  }
  return rows;
}

py::object departure_of(const trace::RunReport& report) {
  if (!report.departure) return py::none();
  const auto& [known, got, op, site, what, is_of_size] = *report.departure;
  return py::dict("known_hash"_a = known->hash, "index"_a = op, "place"_a = place_of(site),
                  "what"_a = what, "is_of_size"_a = is_of_size,
                  "op"_a = op < got->ops.size() ? got->ops[op].signature->name() : "",
                  "known_ops"_a = excerpt(*known, op), "ops"_a = excerpt(*got, op));
}

py::list nodes_of(const trace::RunReport& report) {
  py::list nodes;
  for (const trace::Drawing::Node& node :
       draw(report.tape, report.wanted, tracer().frontend()).nodes) {
    std::vector<int> operands;
    for (const trace::Drawing::Edge& edge : node.operands) operands.push_back(edge.node);
    nodes.append(py::make_tuple(node.op, join(node.shapes, ", "), operands,
                                join(node.attributes, ", "), node.location, node.entry));
  }
  return nodes;
}

// Whether it appends to an input and keeps the result, as a key-value cache does.
bool grows_a_cache(const trace::RunReport& report) {
  const trace::Tape& tape = report.tape;
  return std::ranges::any_of(tape.entries(), [&](const trace::Entry& entry) {
    const trace::Signature& signature = *entry.signature;
    return signature.name() == "aten::cat" && signature.results.size() == 1 &&
           !signature.operands.empty() && signature.results[0].layout.shape.size() >= 3 &&
           report.wanted[tape.results(entry)[0]] && tape.slots()[tape.operands(entry)[0]].is_input;
  });
}

py::list collectives_of(const runtime::Executable& program, const trace::Tape& tape) {
  py::list rows;
  for (const auto& [name, type, origin] : program.collectives()) {
    const bool is_known = origin >= 0 && origin < std::ssize(tape.entries());
    rows.append(py::make_tuple(name, to_string(type), type.bytes(),
                               place_of(is_known ? tape.entries()[origin].site : trace::kNoSite)));
  }
  return rows;
}

py::list shardings_of(const trace::RunReport& report) {
  py::list rows;
  for (const ir::Sharding* sharding : report.sample.placement.shardings) {
    if (sharding != nullptr)
      rows.append(py::make_tuple(to_string(sharding->type), to_string(*sharding)));
  }
  return rows;
}

py::tuple memory_of(const runtime::MemoryUse& memory) {
  return py::make_tuple(memory.inputs, memory.outputs, memory.aliased, memory.temporaries);
}

// Compiles the run's tape once more, for a plugin that is not to run it.
py::tuple compile_for(const trace::RunReport& report, Plugin& plugin) {
  const auto program = without_gil([&] {
    return plugin.backend.compile(
        lower(report.tape, report.wanted, plugin.backend, true, report.sample), report.wanted,
        report.tape.runtime_scalars());
  });
  return py::make_tuple(memory_of(program->memory()), collectives_of(*program, report.tape));
}

// Python may keep this for longer than the report lasts, in a traceback for one.
struct Run {
  const trace::RunReport* report;

  const trace::RunReport* operator->() const {
    if (report == nullptr) throw std::runtime_error("This run is over");
    return report;
  }
  const trace::RunReport& operator*() const { return *operator->(); }
};

class PythonObserver final : public trace::Observer {
 public:
  explicit PythonObserver(const py::object& listener)
      : listener_(hold(listener)), wants_times_(listener.attr("wants_times").cast<bool>()) {}

  bool wants_times() const override { return wants_times_; }

  void ran(const trace::RunReport& report) override {
    const py::gil_scoped_acquire gil;
    const py::object handle = py::cast(Run{&report});
    const std::unique_ptr<Run, decltype([](Run* run) { run->report = nullptr; })> expiry(
        handle.cast<Run*>());
    py::handle(listener_.get()).attr("ran")(handle);
  }

  void met_unlowered(const std::string& op, trace::Site site) override {
    const py::gil_scoped_acquire gil;
    py::handle(listener_.get()).attr("met_unlowered")(op, place_of(site));
  }

 private:
  std::shared_ptr<PyObject> listener_;
  bool wants_times_;
};

}  // namespace

void bind_debugging(py::module_& module) {
  py::enum_<trace::Cause>(module, "Cause")
      .value("sync", trace::Cause::Sync)
      .value("optimizer_step", trace::Cause::OptimizerStep)
      .value("read", trace::Cause::Read)
      .value("bound", trace::Cause::Bound)
      .value("region_entry", trace::Cause::RegionEntry)
      .value("region_exit", trace::Cause::RegionExit)
      .value("compiled_inputs", trace::Cause::CompiledInputs)
      .value("compiled_call", trace::Cause::CompiledCall)
      .value("other_thread", trace::Cause::OtherThread)
      .value("settings", trace::Cause::Settings);

  py::class_<Run>(module, "Run")
      .def_property_readonly("cause", [](const Run& r) { return r->trigger.cause; })
      .def_property_readonly("reader", [](const Run& r) { return r->trigger.op; })
      .def_property_readonly("name", [](const Run& r) { return r->trigger.name; })
      .def_property_readonly("place", [](const Run& r) { return place_of(r->site); })
      .def_property_readonly("hash", [](const Run& r) { return r->hash; })
      .def_property_readonly("missed", [](const Run& r) { return r->missed; })
      .def_property_readonly("compiled", [](const Run& r) { return r->compiled; })
      .def_property_readonly("compile_ns", [](const Run& r) { return r->compile_nanoseconds; })
      .def_property_readonly("run_ns", [](const Run& r) { return r->run_nanoseconds; })
      .def_property_readonly("ops", [](const Run& r) { return r->tape.entries().size(); })
      .def_property_readonly("inputs",
                             [](const Run& r) {
                               return std::ranges::count(r->tape.slots(), true,
                                                         &trace::Slot::is_input);
                             })
      .def_property_readonly("has_numbers",
                             [](const Run& r) {
                               return std::ranges::any_of(r->tape.entries(), [](const auto& entry) {
                                 return entry.signature->scalar_count > 0;
                               });
                             })
      .def_property_readonly(
          "outputs",
          [](const Run& r) { return std::count(r->wanted.begin(), r->wanted.end(), true); })
      .def_property_readonly("tracing_ns",
                             [](const Run& r) { return r->tape.recording_nanoseconds; })
      .def_property_readonly("codegen_ns", [](const Run& r) { return r->codegen_nanoseconds; })
      .def_property_readonly("grows_a_cache", [](const Run& r) { return grows_a_cache(*r); })
      .def("memory", [](const Run& r) { return memory_of(r->memory); })
      .def("shardings", [](const Run& r) { return shardings_of(*r); })
      .def("collectives",
           [](const Run& r) {
             return r->variant ? collectives_of(*r->variant->executable, r->tape) : py::list();
           })
      .def("compile_for", [](const Run& r, Plugin& plugin) { return compile_for(*r, plugin); })
      .def("steps",
           [](const Run& r) {
             py::list steps;
             for (const trace::StepTime& step : r->steps)
               steps.append(py::make_tuple(step.name, py::tuple(py::cast(step.sites)),
                                           step.nanoseconds,
                                           operand_shapes(r->tape, step.first_entry)));
             return steps;
           })
      .def("departure", [](const Run& r) { return departure_of(*r); })
      .def("nodes", [](const Run& r) { return nodes_of(*r); })
      .def("dump", [](const Run& r, const std::string& format) { return dump(*r, format); });

  module.def("dump", &dump_pending);
  module.def("live_stablehlo", &live_stablehlo);
  module.def("place_of", &place_of);
  module.def("set_observer", [](const py::object& listener) {
    tracer().runner().set_observer(listener.is_none() ? nullptr
                                                      : std::make_shared<PythonObserver>(listener));
  });
}

}  // namespace tarry::python
