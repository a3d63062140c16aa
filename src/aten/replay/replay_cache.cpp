#include "aten/replay/replay_cache.h"

#include <algorithm>

#include "aten/device/device.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {

std::optional<ReplayCache::Outputs> ReplayCache::launch(CallKey call, const Trace& trace) {
  if (!is_capturable(call)) return {};
  Storages storages(call.tensors, settings_.absolute);
  storages.freeze(call.frozen);
  const std::shared_ptr<Captured> captured = find_or_capture(call, storages, trace);
  if (!captured->replay || !captured->replay->accepts(storages)) return {};
  return Outputs{captured->replay->run(storages, settings_.name), captured->outputs};
}

std::optional<ReplayCache::Outputs> ReplayCache::splice(CallKey call, const Trace& trace) {
  const auto is_here = [&](const at::Tensor& x) {
    return x.device() == device_at(settings_.device);
  };
  if (!is_capturable(call) || !std::ranges::all_of(call.tensors, is_here)) return {};
  const Storages storages(call.tensors, settings_.absolute);
  const std::shared_ptr<Captured> captured = find_or_capture(call, storages, trace);
  if (!captured->replay) return {};
  return Outputs{captured->replay->splice(storages), captured->outputs};
}

std::shared_ptr<const Replay> ReplayCache::replay_for(CallKey call, const Trace& trace) {
  if (!is_capturable(call)) return nullptr;
  const std::shared_ptr<Captured> captured =
      find_or_capture(call, {call.tensors, settings_.absolute}, trace);
  return {captured, captured->replay.get()};
}

bool ReplayCache::joins_region(const CallKey& call) const {
  const std::vector<bool>& on_host = settings_.on_host;
  return settings_.device >= 0 && trace::Tracer::in_region() &&
         std::ranges::all_of(call.tensors, on_device) &&
         std::find(on_host.begin(), on_host.end(), true) == on_host.end();
}

// torch.jit.trace sees only ops, and would take a launch's results for constants.
bool ReplayCache::is_capturable(const CallKey& call) {
  return std::ranges::all_of(call.tensors, is_plain) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

// Threads that miss at once each capture, and all then use the tape of the first to finish.
std::shared_ptr<ReplayCache::Captured> ReplayCache::find_or_capture(CallKey& call,
                                                                    const Storages& storages,
                                                                    const Trace& trace) {
  CallKey::Words key = call.finish(storages);
  if (std::shared_ptr<Captured> known = captures_.find(key)) return known;

  const auto captured = std::make_shared<Captured>();
  captured->arguments = std::move(call.objects);
  const auto trace_tensors = [&](const std::vector<at::Tensor>& stand_ins) {
    trace::DryRun::current()->tape->sizes = sizes_for(call);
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
  return captures_.insert(std::move(key), captured);
}

// The kernels that were made for a first call with tiny sizes serve all later calls.
ir::Sizes ReplayCache::sizes_for(const CallKey& call) {
  const std::scoped_lock lock(mutex_);
  if (!first_sizes_) first_sizes_ = call.sizes;
  return std::max(*first_sizes_, call.sizes);
}

}  // namespace tarry::aten
