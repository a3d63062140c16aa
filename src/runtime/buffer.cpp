#include "runtime/buffer.h"

#include <cstring>
#include <new>

#include "runtime/packed_weights.h"
#include "runtime/pool.h"

namespace tarry::runtime {
namespace {

class OwnedBuffer final : public Buffer {
 public:
  explicit OwnedBuffer(size_t bytes)
      : Buffer(bytes < pool::kSmallest ? operator new(bytes, std::align_val_t{kAlignment})
                                       : pool::allocate(bytes),
               bytes) {}

  ~OwnedBuffer() override {
    if (size() < pool::kSmallest) {
      operator delete(data(), std::align_val_t{kAlignment});
    } else {
      pool::release(data());
    }
  }

  PackedWeights* packed_weights() override { return &packed_weights_; }

 private:
  PackedWeights packed_weights_;
};

}  // namespace

BufferRef allocate(size_t bytes) { return std::make_shared<OwnedBuffer>(bytes); }

BufferRef Zeros::download() const {
  BufferRef zeros = allocate(size());
  std::memset(zeros->data(), 0, size());
  return zeros;
}

BufferRef copy_of(const std::byte* data, size_t bytes) {
  BufferRef copy = allocate(bytes);
  if (bytes > 0) std::memcpy(copy->data(), data, bytes);
  return copy;
}

void make_exclusive(BufferRef& buffer) {
  if (!buffer->is_on_host()) buffer = buffer->download();
  if (buffer.use_count() > 1) buffer = copy_of(buffer->data(), buffer->size());
  // Reading the count orders nothing, but changing it does. This puts the caller's writes after
  // the reads of a thread that has just dropped its reference.
  BufferRef(buffer).reset();
  if (PackedWeights* const stale = buffer->packed_weights()) stale->note_change();
}

}  // namespace tarry::runtime
