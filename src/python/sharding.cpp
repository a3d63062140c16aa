// The shardings of storages, and the marks of a `scan`.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/device/device.h"
#include "aten/device/host.h"
#include "python/bindings.h"
#include "python/plugin.h"

namespace tarry::python {
namespace {

using Numbers = std::vector<int64_t>;

Numbers numbers_of(const ir::Dims& dims) { return {dims.begin(), dims.end()}; }

int mesh_size() {
  return aten::tracer().device_count() * aten::tracer().runner().device_backend().processes();
}

// `shape` is that of the whole storage, in the order of memory.
void shard(const at::Tensor& tensor, const Numbers& shape, const Numbers& tiles,
           const Numbers& devices) {
  const std::optional<ir::DType> dtype = aten::to_ir(tensor.scalar_type());
  if (!dtype)
    throw py::value_error(c10::str("A tensor of ", tensor.scalar_type(), " cannot be sharded"));
  trace::LazyStorage& storage = aten::lazy_storage(tensor);
  const ir::Sharding* const sharding = ir::Sharding::of({*dtype, shape}, tiles, devices);
  if (sharding->type.bytes() != storage.bytes || std::ssize(devices) != mesh_size())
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

pjrt::Layout layout_of(const trace::LazyStorage& storage) {
  const ir::Sharding* const sharding = aten::tracer().sharding(storage);
  TORCH_CHECK(sharding != nullptr, "The tensor is not sharded");
  return {sharding->type, sharding};
}

// As bytes on the host.
at::Tensor own_shard(const Plugin& plugin, const at::Tensor& tensor) {
  trace::LazyStorage& storage = aten::lazy_storage(tensor);
  const runtime::BufferRef value = aten::tracer().value(storage, "reading a shard");
  runtime::BufferRef shard =
      plugin.backend.transfers().download_own_shard(value, layout_of(storage));
  runtime::make_exclusive(shard);
  const auto bytes = static_cast<int64_t>(shard->size());
  return aten::tensor_on(aten::share(std::move(shard)), {at::kByte, {bytes}, {1}}, 0);
}

void set_own_shard(const Plugin& plugin, const at::Tensor& tensor, const at::Tensor& shard) {
  trace::LazyStorage& storage = aten::lazy_storage(tensor);
  const pjrt::Layout layout = layout_of(storage);
  TORCH_CHECK(shard.is_cpu() && shard.is_contiguous() &&
              std::cmp_equal(shard.nbytes(), layout.shard_type().bytes()));
  const runtime::BufferRef bytes =
      runtime::copy_of(static_cast<const std::byte*>(shard.const_data_ptr()), shard.nbytes());
  aten::tracer().assign(storage, plugin.backend.transfers().upload_own_shard(bytes, layout));
}

}  // namespace

void bind_sharding(py::module_& module) {
  module.def("shard", &shard);
  module.def("unshard", [](const at::Tensor& tensor) {
    without_gil([&] { aten::tracer().shard(aten::lazy_storage(tensor), nullptr); });
  });
  module.def("mesh_size", &mesh_size);
  module.def("own_shard", [](const Plugin& plugin, const at::Tensor& tensor) {
    return without_gil([&] { return own_shard(plugin, tensor); });
  });
  module.def("set_own_shard",
             [](const Plugin& plugin, const at::Tensor& tensor, const at::Tensor& shard) {
               without_gil([&] { set_own_shard(plugin, tensor, shard); });
             });
  module.def("sharding_of", &sharding_of);
  module.def("mark_iteration",
             [](int device) { without_gil([&] { aten::tracer().mark_iteration(device); }); });
}

}  // namespace tarry::python
