#include "python/capture/tensor_state.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

#include "aten/device/device.h"
#include "aten/device/storage.h"

namespace tarry::python::capture {
namespace {

using Words = aten::CallKey::Words;
using Borrow = c10::MaybeOwnedTraits<at::Tensor>;

// `sizes()` of a subclass may call Python.
void add_layout(const at::Tensor& tensor, Words& words) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  words.insert(words.end(), {static_cast<int64_t>(tensor.scalar_type()), impl.dim_default(),
                             impl.storage_offset_default()});
  words.insert(words.end(), impl.sizes_default().begin(), impl.sizes_default().end());
  words.insert(words.end(), impl.strides_default().begin(), impl.strides_default().end());
}

void add_values(const at::Tensor& tensor, Words& words) {
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  const size_t start = tensor.storage_offset() * tensor.itemsize();
  if (bytes == 0 || bytes > kMaxHostBytes || start + bytes > tensor.storage().nbytes()) return;
  const size_t first = words.size();
  words.resize(first + (bytes + sizeof(int64_t) - 1) / sizeof(int64_t));
  std::memcpy(&words[first], tensor.const_data_ptr(), bytes);
}

// In 16 bits, which are 0 for a tensor that autograd has nothing to do with.
int64_t flags_of(const torch::autograd::AutogradMeta& meta) {
  const int64_t gradient_type = meta.grad_dtype_ ? 1 + static_cast<int64_t>(*meta.grad_dtype_) : 0;
  return int64_t{meta.requires_grad()} | int64_t{meta.grad_fn_ != nullptr} << 1 |
         int64_t{meta.fw_grad_ != nullptr} << 2 | int64_t{meta.allow_grad_dtype_mismatch_} << 3 |
         gradient_type << 4;
}

bool has_traced_function(PyObject* hooks, PyObject* untraced_codes) {
  if (hooks == nullptr || !PyDict_Check(hooks)) return false;
  PyObject* hook = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(hooks, &place, nullptr, &hook) != 0;) {
    if (!PyFunction_Check(hook) || PySet_Contains(untraced_codes, PyFunction_GET_CODE(hook)) != 1)
      return true;
  }
  return false;
}

}  // namespace

bool is_tape_argument(const at::Tensor& tensor) {
  return aten::on_device(tensor) && aten::is_plain(tensor);
}

void describe(const at::Tensor& tensor, bool with_values, Words& words) {
  const torch::autograd::AutogradMeta* const meta =
      torch::autograd::impl::get_autograd_meta(tensor);
  // A subclass may name its device in Python. The tensors that it wraps have their own guards.
  const int64_t device = tensor.key_set().has(c10::DispatchKey::Python) ? 0 : tensor.get_device();
  words.push_back(static_cast<int64_t>(tensor.key_set().raw_repr()));
  words.push_back((meta != nullptr ? flags_of(*meta) : 0) | device << 16);
  if (is_tape_argument(tensor)) {
    const bool may_be_sharded = trace::LazyStorage::any_is_sharded;
    const ir::Sharding* const chosen =
        may_be_sharded ? aten::lazy_storage(tensor).sharding.load() : nullptr;
    words.push_back(reinterpret_cast<intptr_t>(chosen));
  } else if (!tensor.is_nested()) {
    add_layout(tensor, words);
    if (with_values && aten::is_plain(tensor)) add_values(tensor, words);
  }
}

Words fingerprint(const at::Tensor& tensor, bool with_values) {
  Words words;
  describe(tensor, with_values, words);
  add_layout(tensor, words);
  const torch::autograd::AutogradMeta* const meta =
      torch::autograd::impl::get_autograd_meta(tensor);
  words.push_back(reinterpret_cast<intptr_t>(meta != nullptr ? meta->grad_fn_.get() : nullptr));
  if (aten::is_plain(tensor))
    words.push_back(reinterpret_cast<intptr_t>(tensor.storage().data_ptr().get_context()));
  return words;
}

bool add_ranges_of(PyObject* owner, Snapshot& snapshot) {
  const at::Tensor& tensor = THPVariable_Unpack(owner);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const torch::autograd::AutogradMeta* const meta =
      torch::autograd::impl::get_autograd_meta(tensor);
  // Whether a view needs gradients is up to its base.
  if (tensor.key_set().has(c10::DispatchKey::CPU) ||
      impl.dim_default() > C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE ||
      (meta != nullptr && meta->is_view_)) {
    return false;
  }
  // All but the counts of references, which come first.
  const auto add_fields = [&](const c10::intrusive_ptr_target& object, const void* end) {
    snapshot.add_between(reinterpret_cast<const char*>(&object) + sizeof object, end);
  };
  snapshot.add(&tensor);
  add_fields(impl, reinterpret_cast<const char*>(&impl) + sizeof impl);
  if (meta != nullptr) {
    snapshot.add(&meta->grad_fn_);
    snapshot.add(&meta->fw_grad_);
    // Its flags and its gradient's dtype lie between these two.
    snapshot.add_between(&meta->requires_grad_, &meta->mutex_);
  }
  if (!is_tape_argument(tensor)) return true;
  // The storage's size follows its pointer.
  const c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  add_fields(storage, reinterpret_cast<const char*>(&storage.data_ptr() + 1) + sizeof(c10::SymInt));
  if (trace::LazyStorage::any_is_sharded) snapshot.add(&aten::lazy_storage(tensor).sharding);
  return true;
}

int64_t write_count(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

bool has_hooks(PyObject* leaf, PyObject* untraced_codes) {
  const auto* object = reinterpret_cast<THPVariable*>(leaf);
  const at::Tensor& tensor = THPVariable_Unpack(leaf);
  if (has_traced_function(object->backward_hooks, untraced_codes) ||
      has_traced_function(object->post_accumulate_grad_hooks, untraced_codes) ||
      torch::autograd::impl::get_autograd_meta(tensor)->cpp_hooks_list_) {
    return true;
  }
  const auto node = torch::autograd::impl::try_get_grad_accumulator(tensor);
  return node && !(node->pre_hooks().empty() && node->post_hooks().empty());
}

BorrowedTensors::~BorrowedTensors() {
  for (at::Tensor& tensor : tensors_) Borrow::destroyBorrow(tensor);
}

void BorrowedTensors::reserve(size_t count) {
  owners_.reserve(count);
  tensors_.reserve(count);
}

void BorrowedTensors::add(PyObject* owner) {
  owners_.push_back(py::reinterpret_borrow<py::object>(owner));
  tensors_.push_back(Borrow::createBorrow(THPVariable_Unpack(owner)));
}

}  // namespace tarry::python::capture
