// Buffers are shared freely and copied on write: only a sole owner may change one.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "ir/strided.h"

namespace tarry::runtime {

class Buffer;
class PackedWeights;
using BufferRef = std::shared_ptr<Buffer>;

// A subclass owns the memory, or borrows it.
class Buffer {
 public:
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  // One that is on a device, or held only in packed form, has no `data`. It gives a copy instead.
  virtual bool is_on_host() const { return true; }
  virtual BufferRef download() const { return nullptr; }
  // A copy of only these bytes, in their order. Null if that would be no quicker.
  virtual BufferRef download_part(const ir::Strided& /*bytes*/) const { return nullptr; }
  // Null if its contents can change without notice.
  virtual PackedWeights* packed_weights() { return nullptr; }

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 protected:
  Buffer(void* data, size_t size) : data_(static_cast<std::byte*>(data)), size_(size) {}

 private:
  std::byte* data_;
  size_t size_;
};

// Memory that its owner keeps for as long as this is used. Weights that the owner will not change
// have `frozen`, for their packed copies.
class BorrowedBuffer final : public Buffer {
 public:
  BorrowedBuffer(const std::byte* data, size_t bytes, std::shared_ptr<PackedWeights> frozen = {})
      : Buffer(const_cast<std::byte*>(data), bytes), frozen_(std::move(frozen)) {}

  PackedWeights* packed_weights() override { return frozen_.get(); }

 private:
  std::shared_ptr<PackedWeights> frozen_;
};

// Zeros that take no memory until they are used, and that an accelerator makes for itself.
class Zeros final : public Buffer {
 public:
  explicit Zeros(size_t bytes) : Buffer(nullptr, bytes) {}

  bool is_on_host() const override { return false; }
  BufferRef download() const override;
};

// Uninitialised. Throws OutOfMemory.
BufferRef allocate(size_t bytes);

BufferRef copy_of(const std::byte* data, size_t bytes);

inline BufferRef on_host(const BufferRef& buffer) {
  return buffer->is_on_host() ? buffer : buffer->download();
}

// Replaces `buffer` by a copy on the host, unless it is there and has no other owner.
void make_exclusive(BufferRef& buffer);

}  // namespace tarry::runtime
