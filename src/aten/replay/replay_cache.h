// A function that is captured once for each kind of call, and afterwards only launched.
#pragma once

#include "aten/replay/call_key.h"
#include "aten/replay/replay.h"

namespace tarry::aten {

// Any number of threads may use one at once. None waits for another's capture or run.
class ReplayCache {
 public:
  using Object = CallKey::Object;

  // Each output is a defined tensor, or else the object at its position.
  struct Outputs {
    std::vector<at::Tensor> tensors;
    std::shared_ptr<const std::vector<Object>> objects;
  };

  // Calls the function with stand-ins for the call's tensors.
  using Trace = std::function<Outputs(const std::vector<at::Tensor>&)>;

  struct Settings {
    std::string name;
    int device;                 // -1 if every tensor is the CPU's
    std::vector<bool> on_host;  // by output, if there is a device
    bool absolute;              // whether the function sees where in its storage a tensor lies
  };

  explicit ReplayCache(Settings settings) : settings_(std::move(settings)) {}

  // Gives nothing, and has changed nothing, if a tape would not do what the function's ops do for
  // this call. The caller then runs those.
  std::optional<Outputs> launch(CallKey call, const Trace& trace);
  // Likewise, but it adds the ops to this thread's pending ones, as calling the function would.
  std::optional<Outputs> splice(CallKey call, const Trace& trace);
  // What `launch` would run. Null if the call cannot be captured.
  std::shared_ptr<const Replay> replay_for(CallKey call, const Trace& trace);
  // A compiled region is one program, so within one a call's ops should be recorded like any
  // others. That takes a call with nothing on the CPU.
  bool joins_region(const CallKey& call) const;

 private:
  struct Captured {
    std::unique_ptr<Replay> replay;  // null if it was refused
    std::shared_ptr<const std::vector<Object>> outputs;
    std::vector<Object> arguments;  // kept alive, since the key has their addresses
  };

  static bool is_capturable(const CallKey& call);
  std::shared_ptr<Captured> find_or_capture(CallKey& call, const Storages& storages,
                                            const Trace& trace);
  ir::Sizes sizes_for(const CallKey& call);

  const Settings settings_;
  CallCache<Captured> captures_;
  std::mutex mutex_;  // guards `first_sizes_`
  std::optional<ir::Sizes> first_sizes_;
};

}  // namespace tarry::aten
