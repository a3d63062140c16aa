// Moves arrays to, from and between devices, and from one layout to another.
#pragma once

#include "ir/builder.h"
#include "pjrt/executable.h"
#include "runtime/lru.h"

namespace tarry::pjrt {

// Only downloads wait, and what needs other processes. Any thread may use it.
class Transfers {
 public:
  // `build` tells this build of the plugin, with its settings and its processor, from others.
  Transfers(const Client& client, runtime::DiskCache& disk, std::string build)
      : client(client), disk_(disk), build_(std::move(build)) {}

  std::shared_ptr<const LoadedExecutable> load(const Source& source) const {
    return std::make_shared<LoadedExecutable>(client, source, disk_, build_);
  }

  // Replaces the buffer by one in this layout, unless it is one. `device` counts only without a
  // sharding.
  const DeviceBuffer& place(runtime::BufferRef& buffer, const Layout& layout, int device) const;
  runtime::BufferRef upload(const runtime::BufferRef& host, const Layout& layout, int device) const;
  runtime::BufferRef download(const DeviceBuffer& buffer) const;
  runtime::BufferRef download_part(const DeviceBuffer& buffer, const ir::Strided& bytes) const;
  // Where each process has one device: the bytes of this one's tile, with their padding.
  runtime::BufferRef download_own_shard(const runtime::BufferRef& buffer,
                                        const Layout& layout) const;
  runtime::BufferRef upload_own_shard(const runtime::BufferRef& shard, const Layout& layout) const;
  // The buffers of the results of a program that has started.
  std::vector<runtime::BufferRef> adopt(const LoadedExecutable::Lists& results,
                                        std::span<const Layout> layouts, int device) const;

  const Client& client;

 private:
  static constexpr size_t kMostHelpers = 1024;

  abi::Handle send(const runtime::BufferRef& host, const ir::Type& type, int device) const;
  runtime::BufferRef fetch(abi::Handle shard, size_t bytes) const;
  runtime::BufferRef copy_to(const DeviceBuffer& buffer, const Layout& layout, int device) const;
  runtime::BufferRef zeros(const Layout& layout, int device) const;
  // Runs the program that gives `result` in this layout, on `arguments`. `first` is the sharding
  // of its first input.
  runtime::BufferRef compute(ir::Builder builder, ir::ValueId result, const Layout& layout,
                             const ir::Sharding* first, const LoadedExecutable::Lists& arguments,
                             int device) const;
  // Runs a program that gives a view of the buffer, in this layout. `shift` adds to its offset.
  runtime::BufferRef view(const DeviceBuffer& buffer, const ir::Strided& region,
                          const Layout& layout, int device,
                          std::optional<int64_t> shift = {}) const;

  runtime::DiskCache& disk_;
  std::string build_;
  mutable std::mutex mutex_;
  mutable runtime::Lru<std::string, std::shared_ptr<const LoadedExecutable>> helpers_{kMostHelpers};
};

}  // namespace tarry::pjrt
