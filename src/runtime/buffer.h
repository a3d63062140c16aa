// Buffers are shared freely and copied on write: only a sole owner may change one.
#pragma once

#include <cstddef>
#include <memory>

namespace tarry::runtime {

// A subclass owns the memory.
class Buffer {
 public:
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 protected:
  Buffer(void* data, size_t size) : data_(static_cast<std::byte*>(data)), size_(size) {}

 private:
  std::byte* data_;
  size_t size_;
};

using BufferRef = std::shared_ptr<Buffer>;

// Uninitialised. Throws OutOfMemory.
BufferRef allocate(size_t bytes);

// Replaces `buffer` by a copy if it has other owners.
void make_exclusive(BufferRef& buffer);

}  // namespace tarry::runtime
