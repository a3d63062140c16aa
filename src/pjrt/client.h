// A plugin's devices, their buffers and their executables.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <variant>

#include "ir/type.h"
#include "pjrt/plugin.h"
#include "runtime/buffer.h"

namespace tarry::pjrt {

class Client;

// One-dimensional, and never changed: a program that is donated one leaves it deleted.
class DeviceBuffer final : public runtime::Buffer {
 public:
  DeviceBuffer(const Client& client, abi::Handle handle, ir::DType dtype, size_t bytes, int device)
      : Buffer(nullptr, bytes), handle(handle), dtype(dtype), device(device), client_(client) {}
  ~DeviceBuffer() override;

  bool is_on_host() const override { return false; }
  runtime::BufferRef download() const override;
  bool is_deleted() const;

  const abi::Handle handle;
  const ir::DType dtype;
  const int device;

 private:
  const Client& client_;
};

class LoadedExecutable {
 public:
  LoadedExecutable(const Client& client, abi::Handle handle) : client_(client), handle_(handle) {}
  LoadedExecutable(const LoadedExecutable&) = delete;
  LoadedExecutable& operator=(const LoadedExecutable&) = delete;
  ~LoadedExecutable();

  // Returns when the device has finished. `shared` lists the arguments that it may not overwrite.
  std::vector<runtime::BufferRef> run(std::span<const abi::Handle> arguments,
                                      const ir::Dims& shared, const std::vector<ir::Type>& results,
                                      int device) const;
  // Nothing, if the plugin cannot do it.
  std::optional<std::string> serialise() const;
  int64_t temporary_bytes() const;

 private:
  template <class Ask>
  auto ask(abi::Function function, const Ask& ask) const -> std::optional<decltype(ask(nullptr))>;

  const Client& client_;
  abi::Handle handle_;
};

// Must outlive all that it makes. It, its buffers and its executables serve many threads at once.
class Client {
 public:
  using Options = std::map<std::string, std::variant<int64_t, std::string>>;

  Client(std::string path, const Options& options);

  const Plugin& plugin() const { return plugin_; }
  const std::string& platform() const { return platform_; }
  // All that an executable depends on besides its source.
  const std::string& identity() const { return identity_; }
  int device_count() const { return static_cast<int>(devices_.size()); }
  abi::Handle device(int index) const { return devices_.at(index); }

  // Moves the buffer, unless it is on that device with that dtype already.
  const DeviceBuffer& place(runtime::BufferRef& buffer, ir::DType dtype, int device) const;
  runtime::BufferRef upload(const void* data, size_t bytes, ir::DType dtype, int device) const;
  std::unique_ptr<LoadedExecutable> compile(const std::string& stablehlo) const;
  std::unique_ptr<LoadedExecutable> deserialise(const std::string& bytes) const;

 private:
  friend class DeviceBuffer;

  Plugin plugin_;
  abi::Handle handle_ = nullptr;
  std::vector<abi::Handle> devices_;
  std::string platform_;
  std::string identity_;

  // The last download, since programs read one storage an element at a time.
  mutable std::mutex mutex_;
  mutable const DeviceBuffer* downloaded_ = nullptr;
  mutable runtime::BufferRef download_;
};

}  // namespace tarry::pjrt
