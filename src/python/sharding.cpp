// The shardings of storages, and the marks of a `scan`.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/device/device.h"
#include "aten/device/storage.h"
#include "python/bindings.h"

namespace tarry::python {
namespace {

using Numbers = std::vector<int64_t>;

Numbers numbers_of(const ir::Dims& dims) { return {dims.begin(), dims.end()}; }

// `shape` is that of the whole storage, in the order of memory.
void shard(const at::Tensor& tensor, const Numbers& shape, const Numbers& tiles,
           const Numbers& devices) {
  const std::optional<ir::DType> dtype = aten::to_ir(tensor.scalar_type());
  if (!dtype)
    throw py::value_error(c10::str("A tensor of ", tensor.scalar_type(), " cannot be sharded"));
  trace::LazyStorage& storage = aten::lazy_storage(tensor);
  const ir::Sharding* const sharding = ir::Sharding::of({*dtype, shape}, tiles, devices);
  if (sharding->type.bytes() != storage.bytes ||
      std::ssize(devices) != aten::tracer().device_count())
    throw py::value_error("A sharding must cover a whole storage, and every device");
  without_gil([&] { aten::tracer().shard(storage, sharding); });
}

py::object sharding_of(const at::Tensor& tensor) {
  const trace::LazyStorage& storage = aten::lazy_storage(tensor);
  const ir::Sharding* const found = without_gil([&] { return aten::tracer().sharding(storage); });
  if (found == nullptr) return py::none();
  return py::make_tuple(numbers_of(found->type.shape), numbers_of(found->tiles),
                        numbers_of(found->devices), storage.sharding != nullptr);
}

}  // namespace

void bind_sharding(py::module_& module) {
  module.def("shard", &shard);
  module.def("unshard", [](const at::Tensor& tensor) {
    without_gil([&] { aten::tracer().shard(aten::lazy_storage(tensor), nullptr); });
  });
  module.def("sharding_of", &sharding_of);
  module.def("mark_iteration",
             [](int device) { without_gil([&] { aten::tracer().mark_iteration(device); }); });
}

}  // namespace tarry::python
