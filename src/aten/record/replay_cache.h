// A function that is captured once for each kind of call, and afterwards only launched.
#pragma once

#include <unordered_map>

#include "aten/record/replay.h"
#include "ir/hash.h"

namespace tarry::aten {

// Any number of threads may use one at once. None waits for another's capture or run.
class ReplayCache {
 public:
  static constexpr size_t kMaxCaptures = 256;

  // A value of the frontend's. Releasing one may run any code, so that is never done under a lock.
  using Object = std::shared_ptr<void>;

  // A call's arguments. A capture serves every call whose tensors have the same layouts and
  // aliasing, whose numbers are equal, and whose other arguments are the same objects.
  class Call {
   public:
    explicit Call(size_t arguments);

    void add_tensor(const at::Tensor& tensor, bool is_frozen = false);
    void add_integer(int64_t value);
    void add_float(double value);
    void add_object(Object object);

   private:
    friend class ReplayCache;

    std::vector<at::Tensor> tensors_;
    std::vector<bool> frozen_;  // by tensor
    std::vector<Object> objects_;
    std::vector<int64_t> key_;
    ir::Sizes sizes_ = ir::Sizes::Fixed;
  };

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
  std::optional<Outputs> launch(Call call, const Trace& trace);
  // Likewise, but it adds the ops to this thread's pending ones, as calling the function would.
  std::optional<Outputs> splice(Call call, const Trace& trace);
  // What `launch` would run. Null if the call cannot be captured.
  std::shared_ptr<const Replay> replay_for(Call call, const Trace& trace);
  // A compiled region is one program, so within one a call's ops should be recorded like any
  // others. That takes a call with nothing on the CPU.
  bool joins_region(const Call& call) const;

 private:
  struct Captured {
    std::unique_ptr<Replay> replay;  // null if it was refused
    std::shared_ptr<const std::vector<Object>> outputs;
    std::vector<Object> arguments;  // kept alive, since the key has their addresses
    uint64_t last_use = 0;
  };
  using Key = std::vector<int64_t>;

  static bool is_capturable(const Call& call);
  std::shared_ptr<Captured> find_or_capture(Call& call, const Storages& storages,
                                            const Trace& trace);
  std::shared_ptr<Captured> find(const Key& key);
  std::shared_ptr<Captured> insert(Key key, const std::shared_ptr<Captured>& captured);
  ir::Sizes sizes_for(const Call& call);

  const Settings settings_;
  std::mutex mutex_;
  std::unordered_map<Key, std::shared_ptr<Captured>, WordsHash> captures_;
  uint64_t uses_ = 0;
  std::optional<ir::Sizes> first_sizes_;
};

}  // namespace tarry::aten
