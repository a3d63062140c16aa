#include "aten/device/host.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/strides.h>

#include <atomic>
#include <mutex>

#include "runtime/pool.h"
#include "runtime/singleton.h"

namespace tarry::aten {
namespace {

thread_local int host_scopes = 0;

// ATen's kernels allocate their own results and temporaries, and from malloc those would be fresh
// pages at every step. So while a HostScope lives, this stands in for PyTorch's CPU allocator and
// serves that thread from our pool. Afterwards PyTorch's own is back, and other tensors pay
// nothing.
class PoolingAllocator final : public c10::Allocator {
 public:
  static PoolingAllocator& instance() { return runtime::singleton<PoolingAllocator>(); }

  // It stays in place while it has users: scopes, and blocks from the pool that ATen still holds.
  // oneDNN frees a block through whichever allocator is in place by then.
  void add_user() {
    const std::scoped_lock lock(mutex);
    if (users_++ > 0 || c10::GetCPUAllocator() == this) return;
    original_ = c10::GetCPUAllocator();
    if (original_.load()->raw_deleter() != nullptr) c10::SetCPUAllocator(this);
  }

  void remove_user() {
    const std::scoped_lock lock(mutex);
    if (--users_ == 0 && c10::GetCPUAllocator() == this) c10::SetCPUAllocator(original_);
  }

  // Notes that `block` has left ATen, and will be freed by its own deleter.
  void hand_over(c10::DataPtr& block) {
    if (block.compare_exchange_deleter(&release, [](void* p) { runtime::pool::release(p); }))
      remove_user();
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (host_scopes == 0 || bytes < runtime::pool::kSmallest)
      return original_.load()->allocate(bytes);
    void* data = runtime::pool::allocate(bytes);
    add_user();
    return {data, data, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  std::mutex mutex;

 private:
  static void release(void* data) {
    if (runtime::pool::release(data)) {
      instance().remove_user();
    } else {
      instance().original_.load()->raw_deallocate(data);
    }
  }

  int64_t users_ = 0;
  std::atomic<c10::Allocator*> original_ = nullptr;
};

class AdoptedBuffer final : public runtime::Buffer {
 public:
  AdoptedBuffer(c10::Storage storage, size_t bytes)
      : Buffer(storage.mutable_data(), bytes), storage_(std::move(storage)) {
    PoolingAllocator::instance().hand_over(storage_.mutable_data_ptr());
  }

  runtime::PackedWeights* packed_weights() override { return &packed_weights_; }

 private:
  c10::Storage storage_;  // nothing else refers to it
  runtime::PackedWeights packed_weights_;
};

c10::DispatchKeySet skipped_keys() {
  return c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
}

bool same_positions(const at::Tensor& tensor, const Meta& meta) {
  for (size_t d = 0; d < meta.sizes.size(); ++d) {
    if (meta.sizes[d] > 1 && tensor.strides()[d] != meta.strides[d]) return false;
  }
  return tensor.storage_offset() == 0;
}

std::vector<int64_t> usual_strides(at::IntArrayRef sizes, at::MemoryFormat format) {
  switch (format) {
    case at::MemoryFormat::ChannelsLast: return c10::get_channels_last_strides_2d(sizes);
    case at::MemoryFormat::ChannelsLast3d: return c10::get_channels_last_strides_3d(sizes);
    default: return at::IntArrayRef(c10::contiguous_strides(sizes)).vec();
  }
}

}  // namespace

at::Tensor with_usual_strides(const at::Tensor& x, at::MemoryFormat format) {
  const std::vector<int64_t> usual = usual_strides(x.sizes(), format);
  if (x.strides() == at::IntArrayRef(usual)) return x;
  return x.contiguous(format).as_strided(x.sizes(), usual);
}

HostScope::HostScope() : keys_(c10::default_included_set, skipped_keys()) {
  if (host_scopes++ == 0) PoolingAllocator::instance().add_user();
}

HostScope::~HostScope() {
  if (--host_scopes == 0) PoolingAllocator::instance().remove_user();
}

at::Tensor borrow(std::byte* data, const Meta& meta) {
  const size_t bytes =
      at::detail::computeStorageNbytes(meta.sizes, meta.strides, c10::elementSize(meta.dtype));
  return tensor_on({c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(data, c10::kCPU)}, meta,
                   0);
}

c10::Storage share(runtime::BufferRef buffer) {
  auto* owner = new runtime::BufferRef(std::move(buffer));
  c10::DataPtr data((*owner)->data(), owner,
                    [](void* p) { delete static_cast<runtime::BufferRef*>(p); }, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), (*owner)->size(), std::move(data),
          c10::GetCPUAllocator(), true};
}

runtime::BufferRef to_buffer(at::Tensor tensor, const Meta& meta) {
  TORCH_CHECK(tensor.defined() && tensor.sizes() == at::IntArrayRef(meta.sizes),
              "The shape of this op's result depends on its values, which Tarry did not know");
  const size_t bytes = c10::multiply_integers(meta.sizes) * c10::elementSize(meta.dtype);
  if (tensor.scalar_type() == meta.dtype && same_positions(tensor, meta) && !tensor.is_conj() &&
      !tensor.is_neg() && !tensor._is_zerotensor() && tensor.use_count() == 1 && bytes > 0) {
    c10::Storage storage = tensor.storage();
    tensor.reset();
    const bool allocated = storage.data_ptr().get_context() == storage.data();
    if (storage.use_count() == 1 && allocated)
      return std::make_shared<AdoptedBuffer>(std::move(storage), bytes);
    tensor = tensor_on(std::move(storage), meta, 0);
  }
  runtime::BufferRef buffer = runtime::allocate(bytes);
  borrow(buffer->data(), meta).copy_(tensor);
  return buffer;
}

Meta dense_meta(const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
      "The xla device has no nested, quantized or MKL-DNN tensors");
  Meta meta{tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec()};
  if (!tensor.is_non_overlapping_and_dense()) meta.strides = ir::row_major_strides(meta.sizes);
  return meta;
}

}  // namespace tarry::aten
