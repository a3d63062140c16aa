#include <pybind11/stl.h>

#include "aten/device/device.h"
#include "python/bindings.h"

namespace tarry::python {

void bind_regions(py::module_& module) {
  using aten::tracer;
  using trace::GraphTrie;
  using trace::Region;

  py::class_<GraphTrie, std::shared_ptr<GraphTrie>>(module, "GraphTrie")
      .def(py::init<>())
      .def("set_limit",
           [](GraphTrie& trie, size_t limit) {
             tracer().with_lock([&](auto&...) { trie.limit = limit; });
           })
      .def("graphs", [](const GraphTrie& trie) {
        size_t count = 0;
        tracer().with_lock([&](auto&...) { count = trie.graphs(); });
        return count;
      });

  py::class_<Region, std::shared_ptr<Region>>(module, "Region")
      .def("leave", [](Region& region, bool succeeded) {
        without_gil([&] { tracer().leave(region, succeeded); });
      });

  module.def("in_region", &trace::Tracer::in_region);
  module.def("enter_region",
             [](std::shared_ptr<GraphTrie> trie, std::string name, bool full_graph, bool flushes) {
               auto region = std::make_shared<Region>(std::move(trie), std::move(name), full_graph);
               region->flushes = flushes;
               without_gil([&] { tracer().enter(region); });
               return region;
             });
}

}  // namespace tarry::python
