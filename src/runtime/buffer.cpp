#include "runtime/buffer.h"

#include <cstring>
#include <new>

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
};

}  // namespace

BufferRef allocate(size_t bytes) { return std::make_shared<OwnedBuffer>(bytes); }

void make_exclusive(BufferRef& buffer) {
  if (buffer.use_count() == 1) return;
  BufferRef copy = allocate(buffer->size());
  std::memcpy(copy->data(), buffer->data(), buffer->size());
  buffer = std::move(copy);
}

}  // namespace tarry::runtime
