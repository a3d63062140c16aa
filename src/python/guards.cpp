// The checks that `tarry.capture` makes before each launch. A large model has thousands of things
// to check, which in Python would take as long as its program does.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <string_view>

#include "aten/device/device.h"
#include "aten/device/storage.h"
#include "aten/record/storages.h"
#include "ir/hash.h"
#include "python/bindings.h"

namespace tarry::python {
namespace {

// A CPU tensor up to this size is known by its contents, and a larger one by its count of writes.
constexpr size_t kMostHashedBytes = 64 << 10;

// A program's weights push all else out of the caches, so each object here comes from memory. They
// are asked for this many places early.
constexpr Py_ssize_t kLookAhead = 24;

bool is_plain_on_device(const at::Tensor& tensor) {
  return aten::is_plain(tensor) && aten::on_device(tensor);
}

// A key of `...` stands for the length.
bool is_bound(PyObject* holder, PyObject* key, PyObject* value) {
  if (key == Py_Ellipsis) return PyObject_Length(holder) == PyLong_AsSsize_t(value);
  if (PyDict_Check(holder)) return PyDict_GetItem(holder, key) == value;
  if (PyList_Check(holder)) {
    const Py_ssize_t index = PyLong_AsSsize_t(key);
    return index < PyList_GET_SIZE(holder) && PyList_GET_ITEM(holder, index) == value;
  }
  const auto attribute = py::reinterpret_steal<py::object>(PyObject_GetAttr(holder, key));
  if (!attribute) PyErr_Clear();
  return attribute.ptr() == value;
}

// `bindings` is flat: a holder, a key and a value, and so on. Gives the place of the first holder
// that no longer has that value, or -1.
Py_ssize_t first_rebound(const py::list& bindings) {
  const auto item = [&](Py_ssize_t i) { return PyList_GET_ITEM(bindings.ptr(), i); };
  for (Py_ssize_t i = 0; i + 2 < PyList_GET_SIZE(bindings.ptr()); i += 3) {
    if (i + 2 * kLookAhead < PyList_GET_SIZE(bindings.ptr())) {
      __builtin_prefetch(item(i + 2 * kLookAhead));
      if (PyObject* holder = item(i + kLookAhead); PyDict_Check(holder))
        __builtin_prefetch(reinterpret_cast<PyDictObject*>(holder)->ma_keys);
    }
    if (!is_bound(item(i), item(i + 1), item(i + 2))) return i;
  }
  return -1;
}

// Of all that a tape depends on: where the device's tensors lie, and what the CPU's hold.
uint64_t fingerprint(const py::list& tensors) {
  const auto tensor_at = [&](Py_ssize_t i) -> const at::Tensor& {
    i = std::min(i, PyList_GET_SIZE(tensors.ptr()) - 1);
    return THPVariable_Unpack(PyList_GET_ITEM(tensors.ptr(), i));
  };
  uint64_t hash = 0;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors.ptr()); ++i) {
    const auto* const later =
        reinterpret_cast<const char*>(tensor_at(i + kLookAhead).unsafeGetTensorImpl());
    for (size_t at = 0; at < sizeof(c10::TensorImpl); at += 64) __builtin_prefetch(later + at);
    __builtin_prefetch(tensor_at(i + kLookAhead / 2)
                           .unsafeGetTensorImpl()
                           ->unsafe_storage()
                           .unsafeGetStorageImpl());
    const at::Tensor& tensor = tensor_at(i);
    hash = mix(hash, uint64_t{tensor.requires_grad()});
    if (!aten::is_plain(tensor)) continue;
    hash = mix(mix(hash, static_cast<uint64_t>(tensor.scalar_type())), tensor.storage_offset());
    for (int64_t d = 0; d < tensor.dim(); ++d)
      hash = mix(mix(hash, tensor.sizes()[d]), tensor.strides()[d]);
    const c10::Storage& storage = tensor.storage();
    if (aten::on_device(tensor)) {
      // A tape keeps the addresses of the storages that it uses from being given to others.
      hash = mix(hash, reinterpret_cast<uintptr_t>(storage.data_ptr().get_context()));
    } else if (storage.nbytes() <= kMostHashedBytes) {
      const std::string_view bytes(static_cast<const char*>(storage.data()), storage.nbytes());
      hash = mix(hash, std::hash<std::string_view>()(bytes));
    } else {
      hash = mix(mix(hash, reinterpret_cast<uintptr_t>(storage.data())),
                 tensor.is_inference() ? 0 : tensor._version());
    }
  }
  return hash;
}

py::bytes as_bytes(const std::vector<int64_t>& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

// Their layouts and aliasing, and apart from those where each storage's first tensor starts. None
// unless all are plain tensors of one device.
py::object layout_of(const std::vector<at::Tensor>& tensors) {
  std::vector<int64_t> key;
  for (const at::Tensor& tensor : tensors) {
    if (!is_plain_on_device(tensor) || tensor.device() != tensors[0].device()) return py::none();
    key.push_back(int64_t{tensor.requires_grad()} | int64_t{tensor.is_leaf()} << 1 |
                  tensor.get_device() << 2);
  }
  const aten::Storages storages(tensors, false);
  storages.add_to(key);
  std::vector<int64_t> starts;
  for (const aten::Storages::Storage& storage : storages.all) starts.push_back(storage.start);
  return py::make_tuple(as_bytes(key), as_bytes(starts));
}

// These two save and restore an optimizer's counters, which are dense.
py::bytes host_bytes(const std::vector<at::Tensor>& tensors) {
  std::string bytes;
  for (const at::Tensor& x : tensors)
    bytes.append(static_cast<const char*>(x.const_data_ptr()), x.nbytes());
  return bytes;
}

void set_host_bytes(const std::vector<at::Tensor>& tensors, std::string_view bytes) {
  for (const at::Tensor& x : tensors)
    bytes.remove_prefix(bytes.copy(static_cast<char*>(x.mutable_data_ptr()), x.nbytes()));
}

// Gives each tensor the corresponding gradient, and returns those that they had.
using Gradients = std::vector<std::optional<at::Tensor>>;
Gradients swap_gradients(const std::vector<at::Tensor>& tensors, Gradients gradients) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    at::Tensor old =
        std::exchange(tensors[i].mutable_grad(), gradients.at(i).value_or(at::Tensor()));
    gradients[i] = old.defined() ? std::optional(std::move(old)) : std::nullopt;
  }
  return gradients;
}

}  // namespace

void bind_guards(py::module_& module) {
  module.def("host_bytes", &host_bytes);
  module.def("set_host_bytes", &set_host_bytes);
  module.def("swap_gradients", &swap_gradients);
  module.def("first_rebound", &first_rebound);
  module.def("fingerprint", torch::wrap_pybind_function(&fingerprint));
  module.def("layout_of", torch::wrap_pybind_function(&layout_of));
  // No two storages of the device ever have the same number. Any other tensor gets 0.
  module.def("storage_number", torch::wrap_pybind_function([](const at::Tensor& tensor) {
               return is_plain_on_device(tensor) ? aten::lazy_storage(tensor).serial : 0;
             }));
}

}  // namespace tarry::python
