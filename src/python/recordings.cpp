// What `tarry.capture` records and launches calls with.
#include <ATen/record_function.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <bit>
#include <ranges>
#include <set>

#include "aten/device/device.h"
#include "aten/record/recorded_call.h"
#include "aten/record/replay.h"
#include "python/bindings.h"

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
    if (!first_draws_.empty() && end_draws_.empty()) end_draws_ = next_draws();
  }

  // From now on, all that the call has kept besides `results` is there for its backward pass.
  void save_for_backward(const TensorVector& results) { saved_ = call({}, results).kept(); }
  bool keeps_more_than(const TensorVector& results) const {
    return !call({}, results).kept().empty();
  }

  // Null, with a `refusal`, if there can be none. A backward pass names its `forward` one.
  std::shared_ptr<Replay> finish(const TensorVector& arguments, const TensorVector& results,
                                 const CallRecording* forward) {
    aten::RecordedCall whole = call(arguments, results);
    if (forward != nullptr) whole.saved_arguments = forward->saved_;
    recording.refusal = whole.refusal();
    return recording.refusal ? nullptr : std::make_shared<Replay>(whole);
  }

  // If it is a dry step of the fused Adam, makes it the next one, and adds 1 to the `counters`.
  // That op's only scalars that change are its counts of steps, which are filled in before it.
  bool advance_adam(const TensorVector& counters) const {
    const trace::Tape& tape = recording.tape();
    const auto is_count = [](const trace::Entry& e) {
      return e.signature->name() == "aten::fill_";
    };
    const auto is_known = [&](const trace::Entry& e) {
      return is_count(e) || e.signature->name().starts_with("aten::_fused_adam");
    };
    if (!std::ranges::all_of(tape.entries(), is_known)) return false;
    auto& words = const_cast<std::vector<runtime::Word>&>(tape.words());
    for (const trace::Entry& entry : tape.entries() | std::views::filter(is_count)) {
      runtime::Word& word = words[entry.first_word + entry.signature->operands.size()];
      word = std::bit_cast<int64_t>(double{static_cast<float>(std::bit_cast<double>(word)) + 1});
    }
    for (const at::Tensor& counter : counters) *counter.mutable_data_ptr<float>() += 1;
    return true;
  }

  const trace::Slot* slot_of(const at::Tensor& tensor) const {
    if (!aten::is_plain(tensor) || !aten::on_device(tensor)) return nullptr;
    const int slot = recording.tape().find(aten::lazy_storage(tensor));
    return slot < 0 ? nullptr : &recording.tape().slots()[slot];
  }

 private:
  aten::RecordedCall call(std::span<const at::Tensor> arguments,
                          std::span<const at::Tensor> results) const {
    const std::vector<trace::Slot>& slots = recording.tape().slots();
    const int device = !arguments.empty() ? arguments[0].get_device()
                       : !results.empty() ? results[0].get_device()
                       : !slots.empty()   ? slots[0].storage->device
                                          : 0;
    const auto on_that = [&](const std::vector<aten::Draws>& all) {
      return all.empty() ? aten::Draws{} : all.at(device);
    };
    return {.recording = recording,
            .arguments = {arguments, false},
            .results = results,
            .device = device,
            .first_draw = on_that(first_draws_),
            .end_of_draws = on_that(end_draws_),
            .saved_results = saved_};
  }

  std::vector<aten::Draws> first_draws_;  // these two go by device, and are empty if it is dry
  std::vector<aten::Draws> end_draws_;
  aten::LazyStorages saved_;

 public:
  trace::Recording recording;
  UnusualOps unusual_ops;
};

// None, with nothing done, if the function must run instead.
std::optional<TensorVector> launch(Replay& replay, const TensorVector& arguments,
                                   const std::vector<const CallRecording*>& stretches,
                                   const std::string& name) {
  return without_gil([&]() -> std::optional<TensorVector> {
    const aten::Storages storages(arguments, false);
    if (!replay.accepts(storages)) return {};
    if (stretches.empty()) return replay.run(storages, name);
    std::vector<const trace::Tape*> tapes;
    for (const CallRecording* each : stretches) tapes.push_back(&each->recording.tape());
    std::vector<runtime::Word> words = replay.words_with(tapes);
    if (words.empty()) return {};
    return replay.run(storages, name, std::move(words));
  });
}

}  // namespace

void bind_recordings(py::module_& module) {
  py::class_<Replay, std::shared_ptr<Replay>>(module, "Replay")
      .def("repeats", &Replay::repeats)
      .def("launch", torch::wrap_pybind_function(&launch));

  py::class_<CallRecording>(module, "Recording")
      .def(py::init<bool>())
      .def("stop", &CallRecording::stop)
      .def_property_readonly("refusal",
                             [](const CallRecording& self) { return self.recording.refusal; })
      .def_property_readonly("unusual_ops",
                             [](const CallRecording& self) { return self.unusual_ops.names; })
      .def("position",
           [](const CallRecording& self) { return self.recording.tape().entries().size(); })
      .def("add_stretch",
           [](CallRecording& self, size_t first) {
             self.recording.stretches.push_back({first, self.recording.tape().entries().size()});
           })
      .def("uses", [](const CallRecording& self,
                      const at::Tensor& x) { return self.slot_of(x) != nullptr; })
      .def("writes",
           [](const CallRecording& self, const at::Tensor& x) {
             const trace::Slot* slot = self.slot_of(x);
             return slot != nullptr && slot->written;
           })
      .def("made",
           [](const CallRecording& self, const at::Tensor& x) {
             return !self.recording.is_older(aten::lazy_storage(x));
           })
      .def("advance_adam",
           torch::wrap_pybind_function([](const CallRecording& self, const TensorVector& counters) {
             return self.advance_adam(counters);
           }))
      .def("save_for_backward", &CallRecording::save_for_backward)
      .def("keeps_more_than", &CallRecording::keeps_more_than)
      .def("finish", torch::wrap_pybind_function(
                         [](CallRecording& self, const TensorVector& arguments,
                            const TensorVector& results, const CallRecording* forward) {
                           return self.finish(arguments, results, forward);
                         }));
}

}  // namespace tarry::python
