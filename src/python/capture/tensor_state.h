// What a guard knows of a tensor that is older than the call.
#pragma once

#include <ATen/core/Tensor.h>

#include "aten/replay/call_key.h"
#include "python/bindings.h"
#include "python/capture/snapshot.h"

namespace tarry::python::capture {

// Comparing a larger CPU tensor at each call would take longer than most functions do.
inline constexpr size_t kMaxHostBytes = 1 << 20;

// Whether it is an argument of the tape. Ops on any other tensor are not recorded.
bool is_tape_argument(const at::Tensor& tensor);

// Appends all that ops depend on, other than the layout of a tape's argument, which `Storages` has.
// That includes the values of a CPU tensor, if `with_values`.
void describe(const at::Tensor& tensor, bool with_values, aten::CallKey::Words& words);
// The same with its layout, memory and history, to tell whether a call has changed any of those.
aten::CallKey::Words fingerprint(const at::Tensor& tensor, bool with_values);

// Adds the memory that holds the tensor's description and layout. Gives false if there is more to
// it.
bool add_ranges_of(PyObject* owner, Snapshot& snapshot);

int64_t write_count(const at::Tensor& tensor);

// Whether a backward pass that reaches the leaf would call anything but Tarry's own hook.
bool has_hooks(PyObject* leaf, PyObject* untraced_codes);

// Tensors that Python objects own. Copying an at::Tensor would take the GIL and touch its object.
class BorrowedTensors {
 public:
  BorrowedTensors() = default;
  BorrowedTensors(const BorrowedTensors&) = delete;
  BorrowedTensors& operator=(const BorrowedTensors&) = delete;
  ~BorrowedTensors();

  void reserve(size_t count);
  void add(PyObject* owner);
  std::span<const at::Tensor> all() const { return tensors_; }

 private:
  std::vector<py::object> owners_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace tarry::python::capture
