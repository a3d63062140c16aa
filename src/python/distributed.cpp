#include <ATen/ops/tensor.h>
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "aten/device/host.h"
#include "aten/distributed/collective.h"
#include "aten/distributed/process_group.h"
#include "python/bindings.h"
#include "python/plugin.h"

namespace tarry::python {
namespace {

using Numbers = std::vector<int64_t>;
using StoreRef = c10::intrusive_ptr<c10d::Store>;

class TorchStore final : public pjrt::Store {
 public:
  // It takes a connection of its own, since the program may be waiting on the one that it has.
  explicit TorchStore(const StoreRef& store) : store_(store->clone()) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }

  std::vector<std::string> get(const std::vector<std::string>& keys) override {
    if (!store_->check(keys)) return {};
    std::vector<std::string> values;
    for (const std::vector<uint8_t>& bytes : store_->multiGet(keys))
      values.emplace_back(bytes.begin(), bytes.end());
    return values;
  }

 private:
  StoreRef store_;
};

// Python never sees these tensors. Gloo's thread would need the GIL to free them, while a thread
// that destroys the group may hold it and wait.
std::vector<Numbers> gather_numbers(const c10::intrusive_ptr<c10d::Backend>& gloo,
                                    const Numbers& own) {
  const aten::HostScope scope;
  aten::Tensors given{at::tensor(own, at::kLong)};
  std::vector<aten::Tensors> rows(1);
  for (int rank = 0; rank < gloo->getSize(); ++rank) rows[0].push_back(given[0].clone());
  gloo->allgather(rows, given)->wait();
  std::vector<Numbers> all;
  for (const at::Tensor& row : rows[0])
    all.emplace_back(row.data_ptr<int64_t>(), row.data_ptr<int64_t>() + row.numel());
  return all;
}

}  // namespace

void bind_process_group(py::module_& module) {
  aten::register_ddp_timer();
  module.def("gather_numbers",
             [](const c10::intrusive_ptr<c10d::Backend>& gloo, const Numbers& own) {
               return without_gil([&] { return gather_numbers(gloo, own); });
             });
  module.def("join_ranks", [](Plugin& plugin, const StoreRef& store, int rank, int world_size,
                              std::chrono::milliseconds timeout) {
    // It may be the server, which the plugin needs after its process group has gone.
    StoreRef(store).release();
    without_gil([&] {
      plugin.client.join(std::make_shared<TorchStore>(store), rank, world_size, timeout);
    });
  });
  py::class_<pjrt::Group, std::shared_ptr<pjrt::Group>>(module, "DeviceGroup")
      .def(py::init([](const Numbers& ranks, int world_size, int position, const StoreRef& store,
                       std::chrono::milliseconds timeout) {
        return without_gil([&] {
          return std::make_shared<pjrt::Group>(ranks, world_size, position,
                                               std::make_shared<TorchStore>(store), timeout);
        });
      }));
  module.def("process_group", &aten::make_process_group);
  module.def("keep_collectives_on_host", &aten::keep_collectives_on_host);
  module.def("finish_collectives", [] { without_gil(aten::finish_collectives); });
}

}  // namespace tarry::python
