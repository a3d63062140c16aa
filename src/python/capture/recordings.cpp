// What `tarry.capture` records and launches calls with.
#include <ATen/record_function.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <set>
#include <unordered_set>

#include "aten/device/device.h"
#include "aten/replay/recorded_call.h"
#include "aten/replay/replay.h"
#include "python/capture/guards.h"

namespace tarry::python {
namespace {

using aten::Replay;
using TensorVector = std::vector<at::Tensor>;

std::vector<aten::Draws> next_draws() {
  std::vector<aten::Draws> all;
  for (int device = 0; device < aten::tracer().device_count(); ++device)
    all.push_back(aten::reserve(aten::default_generator(device), 0));
  return all;
}

// Notes the ops of this thread that may do their work without reaching the device: those from
// outside ATen, and ATen's own effects.
class UnusualOps {
 public:
  UnusualOps()
      : outer_(std::exchange(current_, this)),
        callback_(at::addThreadLocalCallback(
            at::RecordFunctionCallback(&note).scopes({at::RecordScope::FUNCTION}))) {}
  UnusualOps(const UnusualOps&) = delete;
  UnusualOps& operator=(const UnusualOps&) = delete;
  ~UnusualOps() { stop(); }

  void stop() {
    if (current_ != this) return;
    current_ = outer_;
    at::removeCallback(callback_);
  }

  std::set<std::string> names;

 private:
  static std::unique_ptr<at::ObserverContext> note(const at::RecordFunction& call) {
    const std::string_view name = call.name();
    if (current_ == nullptr ||
        (name.starts_with("aten::") && name != "aten::_print" && name != "aten::_assert_async"))
      return nullptr;
    if (const std::optional<c10::OperatorName> op = call.operator_name())
      current_->names.insert(c10::toString(*op));
    return nullptr;
  }

  static inline thread_local UnusualOps* current_ = nullptr;
  UnusualOps* outer_;
  at::CallbackHandle callback_;
};

class CallRecording {
 public:
  explicit CallRecording(bool is_dry)
      : first_draws_(is_dry ? std::vector<aten::Draws>() : next_draws()), recording(is_dry) {}

  void stop() {
    recording.stop();
    unusual_ops.stop();
    end_serial_ = std::min(end_serial_, trace::LazyStorage::next_serial());
    if (!first_draws_.empty() && end_draws_.empty()) end_draws_ = next_draws();
  }

  // Keeps what the call made and a backward `pass` uses, other than its `results`. Gives the places
  // of those among all that it keeps.
  std::vector<size_t> save_for(CallRecording& pass, const TensorVector& results) {
    std::unordered_set<const trace::LazyStorage*> returned;
    for (const at::Tensor& result : results) returned.insert(&aten::lazy_storage(result));
    std::vector<size_t> places;
    for (const trace::Slot& slot : pass.recording.tape().slots()) {
      const bool is_ours = !recording.is_older(*slot.storage) && slot.storage->serial < end_serial_;
      if (!is_ours || returned.contains(slot.storage.get())) continue;
      places.push_back(std::ranges::find(saved_results_, slot.storage) - saved_results_.begin());
      if (places.back() == saved_results_.size()) saved_results_.push_back(slot.storage);
      pass.saved_arguments_.push_back(slot.storage);
    }
    return places;
  }

  std::shared_ptr<Replay> finish(const TensorVector& arguments, const TensorVector& results,
                                 bool sees_offsets) const {
    if (!std::ranges::all_of(results, capture::is_tape_argument))
      raise_refused("it returns or stores a tensor that is sparse, or not on the device");
    const aten::RecordedCall whole = call(arguments, results, sees_offsets);
    if (const std::optional<std::string> why = whole.refusal()) raise_refused(*why);
    return std::make_shared<Replay>(whole);
  }

  const trace::Slot* slot_of(const at::Tensor& tensor) const {
    if (!aten::is_plain(tensor) || !aten::on_device(tensor)) return nullptr;
    const int slot = recording.tape().find(aten::lazy_storage(tensor));
    return slot < 0 ? nullptr : &recording.tape().slots()[slot];
  }

 private:
  aten::RecordedCall call(std::span<const at::Tensor> arguments,
                          std::span<const at::Tensor> results, bool sees_offsets) const {
    const std::vector<trace::Slot>& slots = recording.tape().slots();
    const int device = !arguments.empty() ? arguments[0].get_device()
                       : !results.empty() ? results[0].get_device()
                       : !slots.empty()   ? slots[0].storage->device
                                          : 0;
    const auto on_that = [&](const std::vector<aten::Draws>& all) {
      return all.empty() ? aten::Draws{} : all.at(device);
    };
    return {.recording = recording,
            .arguments = {arguments, sees_offsets},
            .results = results,
            .device = device,
            .first_draw = on_that(first_draws_),
            .end_of_draws = on_that(end_draws_),
            .saved_arguments = saved_arguments_,
            .saved_results = saved_results_};
  }

  std::vector<aten::Draws> first_draws_;  // these two go by device, and are empty if it is dry
  std::vector<aten::Draws> end_draws_;
  uint64_t end_serial_ = UINT64_MAX;  // of the first storage that was made after the call
  aten::LazyStorages saved_arguments_;
  aten::LazyStorages saved_results_;

 public:
  trace::Recording recording;
  UnusualOps unusual_ops;
};

// None, with nothing done, if the function must run instead.
std::optional<TensorVector> launch(Replay& replay, const capture::Guards& guards,
                                   const capture::Match& match,
                                   const std::vector<aten::StepScalars*>& steps,
                                   const std::string& name) {
  static runtime::Counter& replays = runtime::counter("CaptureReplay");
  return without_gil([&] {
    std::optional<TensorVector> results = replay.try_run(*match.storages, name, steps);
    if (results) {
      guards.bump_versions(match);
      ++replays;
    }
    return results;
  });
}

// A backward pass has no guards, and no function to fall back on.
TensorVector launch_backward(Replay& replay, const TensorVector& arguments, bool sees_offsets,
                             const std::string& name) {
  TORCH_CHECK(
      std::ranges::all_of(arguments, capture::is_tape_argument), name,
      " was replayed by tarry.capture, and takes no batched gradients or tensor subclasses");
  return without_gil([&] { return replay.run({arguments, sees_offsets}, name); });
}

// Their dtypes, shapes, strides and aliasing.
py::bytes layout_of(const TensorVector& tensors, bool sees_offsets) {
  if (!std::ranges::all_of(tensors, capture::is_tape_argument)) return {};
  aten::CallKey key(tensors.size());
  for (const at::Tensor& tensor : tensors) key.add_tensor(tensor);
  const aten::CallKey::Words words = key.finish({key.tensors, sees_offsets});
  // The first word is the default dtype.
  return {reinterpret_cast<const char*>(words.data() + 1), (words.size() - 1) * sizeof(int64_t)};
}

// 0 for a tensor that is no longer a dense one of the device.
std::vector<uint64_t> storage_serials(const TensorVector& tensors) {
  std::vector<uint64_t> serials;
  for (const at::Tensor& tensor : tensors)
    serials.push_back(capture::is_tape_argument(tensor) ? aten::lazy_storage(tensor).serial : 0);
  return serials;
}

}  // namespace

void bind_recordings(py::module_& module) {
  py::class_<Replay, std::shared_ptr<Replay>>(module, "Replay")
      .def("launch", torch::wrap_pybind_function(&launch))
      .def("launch_backward", torch::wrap_pybind_function(&launch_backward));
  module.def("layout_of", torch::wrap_pybind_function(&layout_of));
  module.def("storage_serials", &storage_serials);

  py::class_<UnusualOps>(module, "UnusualOps")
      .def(py::init<>())
      .def("stop", &UnusualOps::stop)
      .def_readonly("names", &UnusualOps::names);
  py::class_<CallRecording>(module, "Recording")
      .def(py::init<bool>())
      .def("stop", &CallRecording::stop)
      .def_property_readonly("refusal",
                             [](const CallRecording& self) { return self.recording.refusal; })
      .def_property_readonly("unusual_ops",
                             [](const CallRecording& self) { return self.unusual_ops.names; })
      .def("position",
           [](const CallRecording& self) { return self.recording.tape().entries().size(); })
      .def("add_optimizer_step",
           [](CallRecording& self, size_t first) {
             self.recording.optimizer_steps.push_back(
                 {first, self.recording.tape().entries().size()});
           })
      .def("scalars",
           [](const CallRecording& self) { return aten::StepScalars(self.recording.tape()); })
      .def("uses", [](const CallRecording& self,
                      const at::Tensor& x) { return self.slot_of(x) != nullptr; })
      .def("writes",
           [](const CallRecording& self, const at::Tensor& x) {
             const trace::Slot* slot = self.slot_of(x);
             return slot != nullptr && slot->written;
           })
      .def("save_for", &CallRecording::save_for)
      .def("finish",
           torch::wrap_pybind_function([](const CallRecording& self, const TensorVector& arguments,
                                          const TensorVector& results, bool sees_offsets) {
             return self.finish(arguments, results, sees_offsets);
           }));
}

}  // namespace tarry::python
