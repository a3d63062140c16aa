// Applies aten/record/recovery.h to an optimizer's state, which is made of Python's containers, and
// takes back the counts that a step advanced on the host if a failure skips its ops.
#include "aten/record/recovery.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <utility>

#include "aten/device/device.h"
#include "python/bindings.h"
#include "trace/job.h"

namespace tarry::python {
namespace {

py::handle failure_callback;

const at::Tensor* tensor_in(const py::handle& value) {
  return THPVariable_Check(value.ptr()) ? &THPVariable_Unpack(value.ptr()) : nullptr;
}

bool holds_a_lost_tensor(const py::handle& value) {
  if (const at::Tensor* tensor = tensor_in(value)) return aten::is_lost(*tensor);
  if (py::isinstance<py::dict>(value)) return holds_a_lost_tensor(py::list(value.attr("values")()));
  if (!py::isinstance<py::list>(value) && !py::isinstance<py::tuple>(value)) return false;
  return std::any_of(value.begin(), value.end(), holds_a_lost_tensor);
}

// The memory of a CPU tensor with one element. Empty for any other value.
std::span<std::byte> memory_of_scalar(const py::handle& value) {
  const at::Tensor* tensor = THPVariable_CheckExact(value.ptr()) ? tensor_in(value) : nullptr;
  if (tensor == nullptr || !tensor->is_cpu() || !tensor->has_storage() || tensor->numel() != 1 ||
      tensor->nbytes() > sizeof(uint64_t))
    return {};
  return {static_cast<std::byte*>(tensor->data_ptr()), tensor->nbytes()};
}

uint64_t bits_of_scalar(const py::handle& value) {
  uint64_t bits = 0;
  std::ranges::copy(memory_of_scalar(value), reinterpret_cast<std::byte*>(&bits));
  return bits;
}

// The numbers that an optimizer keeps on the host, as they were before one of its steps. It holds
// no container, so that the state of an optimizer that is cleared or reloaded can be freed.
class HostState {
 public:
  HostState(const py::object& state, const py::list& groups, bool has_closure)
      : state_address_(state.ptr()), state_size_(py::len(state)) {
    for (size_t i = 0; i < groups.size(); ++i) save(py::int_(i), groups[i], kGroup);
    if (py::isinstance<py::dict>(state)) {
      for (const auto& [parameter, table] : py::reinterpret_borrow<py::dict>(state)) {
        const at::Tensor* tensor = tensor_in(parameter);
        if (tensor != nullptr && aten::on_device(*tensor))
          save(parameter, table, tensor->get_device());
      }
    }
    aten::tracer().begin_update(state_size_ == 0 && !has_closure);
  }

  void end_step(const py::object& state, const py::list& groups) {
    updates_ = aten::tracer().end_update();
    has_ended_ = true;
    has_new_state_ = py::len(state) != state_size_;
    std::erase_if(numbers_, [&](const Number& number) {
      return number.before.is(item(table_of(number, state, groups), number.key)) &&
             bits_of_scalar(number.before) == number.bits;
    });
  }

  // Whether the next step would differ if this one, which may still be queued, were skipped.
  bool is_at_stake() const {
    const auto is_open = [](const auto& update) { return update.use_count() > 1; };
    return (has_new_state_ || !numbers_.empty()) && std::ranges::any_of(updates_, is_open);
  }

  // Waits for its ops if they have been flushed, and leaves a failure to be raised later.
  void wait() const {
    for (const auto& update : updates_) update->stream->finish(update->ticket);
  }

  bool follows_checks() const {
    return std::ranges::any_of(updates_, [](const auto& update) { return update->follows_checks; });
  }

  // A step that an error has cut short counts as skipped, except for the numbers of its groups,
  // which a scheduler may have changed since.
  bool was_skipped(int device = kGroup) const {
    if (!has_ended_) return device != kGroup;
    return std::ranges::any_of(updates_, [&](const auto& update) {
      return update->was_skipped && (device == kGroup || device == update->stream->device());
    });
  }

  void take_back_if_skipped(const py::object& state, const py::list& groups) {
    if (state.ptr() != state_address_) return;
    std::erase_if(numbers_, [&](const Number& number) {
      if (!was_skipped(number.device)) return false;
      if (const py::handle table = table_of(number, state, groups); item(table, number.key))
        table[number.key] = number.before;
      const std::span<std::byte> memory = memory_of_scalar(number.before);
      std::copy_n(reinterpret_cast<const std::byte*>(&number.bits), memory.size(), memory.begin());
      return true;
    });
    if (has_ended_ && !(has_new_state_ && was_skipped())) return;
    has_new_state_ = false;
    // A dict keeps its order, so the parameters that the step gave a state come last.
    while (py::len(state) > state_size_) state.attr("popitem")();
  }

 private:
  static constexpr int kGroup = -1;

  // A Python number or a CPU scalar, in a parameter's state or in a group.
  struct Number {
    py::object owner;  // the parameter, or the index of the group
    py::object key;
    py::object before;
    uint64_t bits;
    int device;  // the parameter's, or kGroup
  };

  static py::handle table_of(const Number& number, const py::object& state,
                             const py::list& groups) {
    if (number.device != kGroup) return item(state, number.owner);
    const auto index = number.owner.cast<Py_ssize_t>();
    return std::cmp_less(index, groups.size()) ? PyList_GetItem(groups.ptr(), index) : nullptr;
  }

  // Null if there is none. Indexing would add a missing key to a defaultdict.
  static py::handle item(const py::handle& table, const py::handle& key) {
    return table && py::isinstance<py::dict>(table) ? PyDict_GetItem(table.ptr(), key.ptr())
                                                    : nullptr;
  }

  void save(const py::handle& owner, const py::handle& table, int device) {
    if (!py::isinstance<py::dict>(table)) return;
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(table)) {
      if (!PyLong_Check(value.ptr()) && !PyFloat_Check(value.ptr()) &&
          memory_of_scalar(value).empty())
        continue;
      numbers_.push_back(
          {py::reinterpret_borrow<py::object>(owner), py::reinterpret_borrow<py::object>(key),
           py::reinterpret_borrow<py::object>(value), bits_of_scalar(value), device});
    }
  }

  std::vector<Number> numbers_;
  std::vector<std::shared_ptr<const trace::Update>> updates_;
  const void* state_address_;  // only compared
  size_t state_size_;
  bool has_ended_ = false;
  bool has_new_state_ = false;
};

}  // namespace

void take_back_skipped_updates() {
  const py::gil_scoped_acquire gil;
  if (failure_callback) failure_callback();
}

void bind_recovery(py::module_& module) {
  module.def("failures", [] { return trace::Job::failures.load(); });
  module.attr("MAX_QUEUED") = trace::Stream::kMaxQueued;
  module.def("is_in_bad_fork", [] { return aten::tracer().is_disowned(); });
  module.def("on_failure", [](py::object callback) { failure_callback = callback.release(); });
  module.def("holds_a_lost_tensor", &holds_a_lost_tensor);
  py::class_<HostState>(module, "HostState")
      .def(py::init<const py::object&, const py::list&, bool>())
      .def("end_step", &HostState::end_step)
      .def("wait", [](const HostState& self) { without_gil([&] { self.wait(); }); })
      .def("take_back_if_skipped", &HostState::take_back_if_skipped)
      .def_property_readonly("follows_checks", &HostState::follows_checks)
      .def_property_readonly("is_at_stake", &HostState::is_at_stake)
      .def_property_readonly("was_skipped",
                             [](const HostState& self) { return self.was_skipped(); });
}

}  // namespace tarry::python
