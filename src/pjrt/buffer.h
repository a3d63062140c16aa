// An array in the memory of one device, or spread over several.
#pragma once

#include "pjrt/client.h"

namespace tarry::pjrt {

class Transfers;

// How a program takes or gives an array.
struct Layout {
  ir::Type shard_type() const {
    return {type.dtype, sharding != nullptr ? sharding->tile_shape() : type.shape};
  }
  bool operator==(const Layout&) const = default;

  ir::Type type;
  const ir::Sharding* sharding = nullptr;  // null if one device has it
};

// It is never changed: a program that is donated one leaves it deleted.
class DeviceBuffer final : public runtime::Buffer {
 public:
  // The `shards` are on this process's consecutive devices from `first_device`.
  DeviceBuffer(const Transfers& transfers, Layout layout, std::vector<abi::Handle> shards,
               int first_device, std::optional<uint64_t> own_checksum = {});
  ~DeviceBuffer() override;

  static const DeviceBuffer& of(const runtime::BufferRef& buffer) {
    return static_cast<const DeviceBuffer&>(*buffer);
  }

  bool is_on_host() const override { return false; }
  runtime::BufferRef download() const override;
  runtime::BufferRef download_part(const ir::Strided& bytes) const override;
  bool is_deleted() const;

  const Layout layout;
  const std::vector<abi::Handle> shards;
  const int first_device;
  // Of this process's shard, if each gave its own and others hold copies of it.
  const std::optional<uint64_t> own_checksum;

 private:
  void count_bytes(int64_t sign) const;

  const Transfers& transfers_;
};

}  // namespace tarry::pjrt
