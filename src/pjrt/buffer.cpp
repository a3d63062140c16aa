#include "pjrt/buffer.h"

#include "pjrt/transfers.h"

namespace tarry::pjrt {

DeviceBuffer::DeviceBuffer(const Transfers& transfers, Layout layout,
                           std::vector<abi::Handle> shards, int first_device,
                           std::optional<uint64_t> own_checksum)
    : Buffer(nullptr, layout.type.bytes()),
      layout(std::move(layout)),
      shards(std::move(shards)),
      first_device(first_device),
      own_checksum(own_checksum),
      transfers_(transfers) {
  count_bytes(1);
}

DeviceBuffer::~DeviceBuffer() {
  for (abi::Handle shard : shards)
    transfers_.client.plugin().call_quietly(abi::Buffer_Destroy{.buffer = shard});
  count_bytes(-1);
}

void DeviceBuffer::count_bytes(int64_t sign) const {
  for (int64_t i = 0; i < std::ssize(shards); ++i)
    transfers_.client.count_bytes(first_device + i, sign * layout.shard_type().bytes(),
                                  layout.sharding != nullptr);
}

runtime::BufferRef DeviceBuffer::download() const { return transfers_.download(*this); }

runtime::BufferRef DeviceBuffer::download_part(const ir::Strided& bytes) const {
  return transfers_.download_part(*this, bytes);
}

bool DeviceBuffer::is_deleted() const {
  return transfers_.client.plugin().call(abi::Buffer_IsDeleted{.buffer = shards[0]}).is_deleted;
}

}  // namespace tarry::pjrt
