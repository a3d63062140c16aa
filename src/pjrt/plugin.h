// A loaded PJRT plugin, and calls into it.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <optional>
#include <string>

#include "pjrt/abi.h"
#include "runtime/backend.h"

namespace tarry::pjrt {

// A structure with zeros after it, which count as part of it. Newer plugins have added fields, and
// refuse a structure that lacks them; zero is each one's default.
template <class T>
struct Extended {
  explicit Extended(const T& given) : fields(given) {
    fields.header.struct_size = sizeof(Extended);
  }
  T fields;
  std::array<int64_t, 16> added{};
};

// Is never unloaded. Everything throws runtime::DeviceError, naming the plugin.
class Plugin {
 public:
  explicit Plugin(std::string path);

  const std::string& path() const { return path_; }
  std::string version() const;
  // Before any other call. It may start threads, which a forked child would lack.
  void initialise() const;

  // Returns the arguments, with what the plugin filled in.
  template <class Arguments>
  Arguments call(const Arguments& arguments) const {
    if (is_stuck_) throw stuck();
    Extended extended(arguments);
    check(invoke(Arguments::kFunction, &extended));
    return extended.fields;
  }

  // For destructors, which can do nothing about an error, and nothing at all in a forked child.
  template <class Arguments>
  void call_quietly(const Arguments& arguments) const noexcept {
    if (forked_ || is_stuck_) return;
    Extended extended(arguments);
    if (const abi::Handle error = invoke(Arguments::kFunction, &extended)) discard(error);
  }

  // For when a device waits for another process that will never come. Any call might wait too.
  void give_up() const { is_stuck_ = true; }
  bool is_stuck() const { return is_stuck_; }

  bool has(abi::Function function) const { return address(function) != nullptr; }
  // Waits for an event, and destroys it.
  void await(abi::Handle event) const;
  // Likewise without waiting: `then` is called on any thread, with the event's error if it has one.
  using Then = std::function<void(std::optional<runtime::DeviceError>)>;
  void when_ready(abi::Handle event, Then then) const;

 private:
  void* address(abi::Function function) const;
  abi::Handle invoke(abi::Function function, void* arguments) const;
  runtime::DeviceError take(abi::Handle error) const;
  runtime::DeviceError stuck() const;
  void check(abi::Handle error) const;
  void discard(abi::Handle error) const;

  static inline bool forked_ = false;
  std::string path_;
  const abi::Api* api_ = nullptr;
  mutable std::atomic<bool> is_stuck_ = false;
};

}  // namespace tarry::pjrt
