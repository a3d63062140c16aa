#include <pybind11/stl.h>

#include "aten/device/device.h"
#include "python/interruptions.h"

namespace tarry::python {
namespace {

// A region between its entry and its exit.
class OpenRegion {
 public:
  explicit OpenRegion(std::shared_ptr<trace::Region> region) : region_(std::move(region)) {
    // One that does not flush may stay open for the rest of the program.
    if (region_->full_graph && region_->flushes) deferral_.begin();
    or_close([&] { aten::tracer().enter(region_); });
  }
  OpenRegion(const OpenRegion&) = delete;
  OpenRegion& operator=(const OpenRegion&) = delete;

  // Ctrl-C may come before Python has stored this object anywhere.
  ~OpenRegion() {
    const py::error_scope in_flight;
    try {
      close();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("a signal handler");
    }
  }

  void leave(bool succeeded) {
    or_close([&] { aten::tracer().leave(*region_, succeeded); });
    close();
  }

  // Ends the region without running or counting it. After `leave`, it does nothing.
  void close() {
    std::erase(trace::open_regions(), region_);
    deferral_.end();
  }

 private:
  void or_close(const std::function<void()>& work) {
    try {
      without_gil(work);
    } catch (...) {
      close();
      throw;
    }
  }

  std::shared_ptr<trace::Region> region_;
  // A signal handler's reads are not the function's, and must not count as its graph breaks.
  Deferral deferral_;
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

  py::class_<OpenRegion>(module, "Region")
      .def("leave", &OpenRegion::leave)
      .def("close", &OpenRegion::close);
  py::class_<Deferral>(module, "Deferral")
      .def(py::init<>())
      .def("__enter__", &Deferral::begin)
      .def("__exit__", [](Deferral& deferral, const py::args&) { deferral.end(); });

  module.def("in_region", &trace::Tracer::in_region);
  module.def("in_full_graph", [] { return trace::full_graph_region() != nullptr; });
  module.def(
      "enter_region",
      [](std::shared_ptr<GraphTrie> trie, std::string name, bool full_graph, bool flushes,
         bool will_repeat) {
        auto region = std::make_shared<Region>(std::move(trie), std::move(name), full_graph);
        region->flushes = flushes;
        region->will_repeat = will_repeat;
        return std::make_unique<OpenRegion>(std::move(region));
      },
      py::arg("trie"), py::arg("name"), py::arg("full_graph"), py::arg("flushes"),
      py::arg("will_repeat") = false);
}

}  // namespace tarry::python
