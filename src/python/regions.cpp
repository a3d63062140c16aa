#include <pybind11/stl.h>

#include "aten/device/device.h"
#include "python/interruptions.h"

namespace tarry::python {
namespace {

// A region between its entry and its exit.
struct OpenRegion {
  std::shared_ptr<trace::Region> region;
  // A signal handler's reads are not the function's, and must not count as its graph breaks.
  Deferral deferral;

  void enter() {
    if (region->full_graph) deferral.begin();
    try {
      without_gil([&] { aten::tracer().enter(region); });
    } catch (...) {
      deferral.end();
      throw;
    }
  }

  void leave(bool succeeded) {
    try {
      without_gil([&] { aten::tracer().leave(*region, succeeded); });
    } catch (...) {
      deferral.end();
      throw;
    }
    deferral.end();
  }
};

}  // namespace

void bind_regions(py::module_& module) {
  using aten::tracer;
  using trace::GraphTrie;
  using trace::Region;

  py::class_<GraphTrie, std::shared_ptr<GraphTrie>>(module, "GraphTrie")
      .def(py::init<>())
      .def("set_limit",
           [](GraphTrie& trie, size_t limit) {
             tracer().inspect([&](auto&...) { trie.limit = limit; });
           })
      .def("graphs", [](const GraphTrie& trie) {
        size_t count = 0;
        tracer().inspect([&](auto&...) { count = trie.graphs(); });
        return count;
      });

  py::class_<OpenRegion>(module, "Region").def("leave", &OpenRegion::leave);
  py::class_<Deferral>(module, "Deferral")
      .def(py::init<>())
      .def("__enter__", &Deferral::begin)
      .def("__exit__", [](Deferral& deferral, const py::args&) { deferral.end(); });

  module.def("in_region", &trace::Tracer::in_region);
  module.def("enter_region", [](std::shared_ptr<GraphTrie> trie, std::string name, bool full_graph,
                                bool flushes) {
    auto open = std::make_unique<OpenRegion>();
    open->region = std::make_shared<Region>(std::move(trie), std::move(name), full_graph);
    open->region->flushes = flushes;
    open->enter();
    return open;
  });
}

}  // namespace tarry::python
