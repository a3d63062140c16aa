#include "aten/record/replay_cache.h"

#include <algorithm>
#include <bit>

#include "aten/device/device.h"
#include "trace/tape/capture.h"

namespace tarry::aten {
namespace {

// What starts each argument's part of a key.
enum Kind : uint8_t { kTensor, kInteger, kFloat, kObject };

// Enough for a tensor of three dimensions.
constexpr size_t kUsualKeyWords = 12;

}  // namespace

ReplayCache::Call::Call(size_t arguments) {
  tensors_.reserve(arguments);
  key_.reserve(kUsualKeyWords * arguments + 1);
  key_.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
}

void ReplayCache::Call::add_tensor(const at::Tensor& tensor, bool is_frozen) {
  frozen_.push_back(is_frozen);
  key_.push_back(kTensor);
  tensors_.push_back(tensor);
}

// Dynamo passes each symbolic size as an integer.
void ReplayCache::Call::add_integer(int64_t value) {
  key_.insert(key_.end(), {kInteger, value});
  const bool is_tiny = value > 1 && value <= ir::kTinyExtent;
  sizes_ = std::max(sizes_, is_tiny ? ir::Sizes::VaryingAndTiny : ir::Sizes::Varying);
}

void ReplayCache::Call::add_float(double value) {
  key_.insert(key_.end(), {kFloat, std::bit_cast<int64_t>(value)});
}

void ReplayCache::Call::add_object(Object object) {
  key_.insert(key_.end(), {kObject, reinterpret_cast<intptr_t>(object.get())});
  objects_.push_back(std::move(object));
}

std::optional<ReplayCache::Outputs> ReplayCache::launch(Call call, const Trace& trace) {
  if (!is_capturable(call)) return {};
  Storages storages(call.tensors_, settings_.absolute);
  storages.freeze(call.frozen_);
  const std::shared_ptr<Captured> captured = find_or_capture(call, storages, trace);
  if (!captured->replay || !captured->replay->accepts(storages)) return {};
  return Outputs{captured->replay->run(storages, settings_.name), captured->outputs};
}

std::optional<ReplayCache::Outputs> ReplayCache::splice(Call call, const Trace& trace) {
  const auto is_here = [&](const at::Tensor& x) {
    return x.device() == device_at(settings_.device);
  };
  if (!is_capturable(call) || !std::ranges::all_of(call.tensors_, is_here)) return {};
  const Storages storages(call.tensors_, settings_.absolute);
  const std::shared_ptr<Captured> captured = find_or_capture(call, storages, trace);
  if (!captured->replay) return {};
  return Outputs{captured->replay->splice(storages), captured->outputs};
}

std::shared_ptr<const Replay> ReplayCache::replay_for(Call call, const Trace& trace) {
  if (!is_capturable(call)) return nullptr;
  const std::shared_ptr<Captured> captured =
      find_or_capture(call, {call.tensors_, settings_.absolute}, trace);
  return {captured, captured->replay.get()};
}

bool ReplayCache::joins_region(const Call& call) const {
  const std::vector<bool>& on_host = settings_.on_host;
  return settings_.device >= 0 && trace::Tracer::in_region() &&
         std::ranges::all_of(call.tensors_, on_device) &&
         std::find(on_host.begin(), on_host.end(), true) == on_host.end();
}

// torch.jit.trace sees only ops, and would take a launch's results for constants.
bool ReplayCache::is_capturable(const Call& call) {
  return std::ranges::all_of(call.tensors_, is_plain) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

// Threads that miss at once each capture, and all then use the tape of the first to finish.
std::shared_ptr<ReplayCache::Captured> ReplayCache::find_or_capture(Call& call,
                                                                    const Storages& storages,
                                                                    const Trace& trace) {
  storages.add_to(call.key_);
  if (std::shared_ptr<Captured> known = find(call.key_)) return known;

  const auto captured = std::make_shared<Captured>();
  captured->arguments = std::move(call.objects_);
  const auto trace_tensors = [&](const std::vector<at::Tensor>& stand_ins) {
    trace::Capture::current()->tape->sizes = sizes_for(call);
    Outputs outputs = trace(stand_ins);
    captured->outputs = std::move(outputs.objects);
    return std::move(outputs.tensors);
  };
  // A signal handler's ops would otherwise land on the capture's tape.
  tracer().frontend().without_interruptions([&] {
    try {
      captured->replay =
          std::make_unique<Replay>(storages, trace_tensors, settings_.device, settings_.on_host);
    } catch (const trace::CaptureRefused&) {
      captured->replay = nullptr;
    }
  });
  return insert(std::move(call.key_), captured);
}

std::shared_ptr<ReplayCache::Captured> ReplayCache::find(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = captures_.find(key);
  if (found == captures_.end()) return nullptr;
  found->second->last_use = ++uses_;
  return found->second;
}

std::shared_ptr<ReplayCache::Captured> ReplayCache::insert(
    Key key, const std::shared_ptr<Captured>& captured) {
  std::shared_ptr<Captured> evicted;  // declared first, so that it dies after the lock is released
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Captured> kept = captures_.try_emplace(std::move(key), captured).first->second;
  kept->last_use = ++uses_;
  if (captures_.size() > kMaxCaptures) {
    const auto oldest = std::ranges::min_element(
        captures_, {}, [](const auto& entry) { return entry.second->last_use; });
    evicted = std::move(oldest->second);
    captures_.erase(oldest);
  }
  return kept;
}

// The kernels that were made for a first call with tiny sizes serve all later calls.
ir::Sizes ReplayCache::sizes_for(const Call& call) {
  const std::scoped_lock lock(mutex_);
  if (!first_sizes_) first_sizes_ = call.sizes_;
  return std::max(*first_sizes_, call.sizes_);
}

}  // namespace tarry::aten
