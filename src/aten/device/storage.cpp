#include "aten/device/storage.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "aten/device/allocator.h"
#include "aten/device/device.h"

namespace tarry::aten {
namespace {

constexpr std::array kDTypes{at::kBool, at::kByte, at::kChar,     at::kShort, at::kInt,
                             at::kLong, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};

c10::Storage new_storage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes), allocator(), true};
}

at::ScalarType checked_dtype(std::optional<at::ScalarType> dtype, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return c10::dtype_or_default(dtype);
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  const OnDevice guard(index_of(device));
  return at::detail::empty_generic(sizes, allocator(), c10::DispatchKeySet(kKey),
                                   checked_dtype(dtype, pin_memory), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(std::ranges::none_of(strides, [](int64_t s) { return s < 0; }),
              "Negative strides are not supported, got strides: ", strides);
  const OnDevice guard(index_of(device));
  return at::detail::empty_strided_generic(sizes, strides, allocator(), c10::DispatchKeySet(kKey),
                                           checked_dtype(dtype, pin_memory));
}

void grow_to_fit(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides) {
  const size_t bytes =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes())
    resize_storage(tensor.storage(), bytes, tensor.scalar_type());
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  at::detail::check_size_nonnegative(sizes);
  if (self.sizes() != sizes) restride(self, sizes, c10::contiguous_strides(sizes));
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): as the schema has it
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  restride(
      self, sizes,
      strides.size() == sizes.size() ? strides : at::IntArrayRef(c10::contiguous_strides(sizes)));
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  const OnDevice guard(self.get_device());
  return set_storage(self, new_storage(0), 0, {0}, {1});
}

// `module.to()` keeps a parameter's identity, and so its ties, only between compatible types.
bool shallow_copy_is_compatible(const at::Tensor& self, const at::Tensor& from) {
  const auto dense = [](const at::Tensor& t) {
    return on_device(t) || t.key_set().has(c10::DispatchKey::CPU);
  };
  const auto plain = [&](const at::Tensor& t) {
    return dense(t) && !t.key_set().has(c10::DispatchKey::Python);
  };
  return (plain(self) && plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

std::optional<ir::DType> to_ir(at::ScalarType dtype) {
  const auto* const found = std::ranges::find(kDTypes, dtype);
  if (found == kDTypes.end()) return std::nullopt;
  return static_cast<ir::DType>(found - kDTypes.begin());
}

at::ScalarType to_aten(ir::DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)); }

Meta Meta::of(const at::Tensor& tensor) {
  return {tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec(), tensor.is_conj(),
          tensor.is_neg()};
}

trace::TensorType Meta::type() const {
  const auto known = to_ir(dtype);
  std::string_view name = known ? name_of(*known) : c10::getDtypeNames(dtype).first;
  if (dtype == at::kComplexFloat) name = "c64";
  if (dtype == at::kComplexDouble) name = "c128";
  const auto part = c10::isComplexType(dtype) ? to_ir(c10::toRealValueType(dtype)) : std::nullopt;
  return {known, name, static_cast<int>(c10::elementSize(dtype)), {sizes, strides}, part};
}

trace::LazyStorage& lazy_storage(const at::Tensor& tensor) {
  auto* lazy = tensor.storage().data_ptr().cast_context<trace::LazyStorage>(&release_storage);
  TORCH_CHECK(lazy != nullptr, "This tensor's storage was not allocated by the xla device");
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(std::cmp_less_equal(needed, lazy->bytes), "A tensor of sizes ", tensor.sizes(),
              " needs ", needed, " bytes, but its storage has been resized to ", lazy->bytes);
  return *lazy;
}

ir::Strided bytes_of(const at::Tensor& tensor) {
  const auto size = static_cast<int64_t>(tensor.itemsize());
  ir::Strided region{tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset() * size};
  for (int64_t& stride : region.strides) stride *= size;
  region.shape.push_back(size);
  region.strides.push_back(1);
  return region;
}

at::Tensor empty_on_device(const Meta& meta) {
  const size_t bytes =
      at::detail::computeStorageNbytes(meta.sizes, meta.strides, c10::elementSize(meta.dtype));
  return tensor_on(new_storage(bytes), meta, 0);
}

at::Tensor tensor_on(c10::Storage storage, const Meta& meta, int64_t offset) {
  const c10::DispatchKeySet keys(storage.device_type() == kDeviceType ? kKey
                                                                      : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), keys, c10::scalarTypeToTypeMeta(meta.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(meta.sizes, meta.strides, offset);
  if (meta.conj) tensor._set_conj(true);
  if (meta.neg) tensor._set_neg(true);
  return tensor;
}

void resize_storage(const c10::Storage& storage, size_t bytes, at::ScalarType dtype) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const OnDevice guard(storage.device().index());
  const c10::Storage resized = new_storage(bytes);
  const size_t kept = std::min(bytes, storage.nbytes());
  if (kept % c10::elementSize(dtype) != 0) dtype = at::kByte;
  const Meta prefix{dtype, {static_cast<int64_t>(kept / c10::elementSize(dtype))}, {1}};
  const at::Tensor old = tensor_on(storage, prefix, 0);
  if (kept > 0 && tracer().has_value(lazy_storage(old))) tensor_on(resized, prefix, 0).copy_(old);
  storage.set_data_ptr_noswap(resized.set_data_ptr({}));
  storage.set_nbytes(bytes);
}

void restride(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides) {
  grow_to_fit(tensor, sizes, strides);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

void register_storage() {
  c10::SetAllocator(kDeviceType, allocator());
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library->impl("empty.memory_format", TORCH_FN(empty));
  library->impl("empty_strided", TORCH_FN(empty_strided));
  library->impl("resize_", TORCH_FN(resize));
  library->impl("set_", TORCH_FN(set_empty));
  library->impl("set_.source_Storage",
                static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  library->impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library->impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library->impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library->impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library->impl("view", TORCH_FN(at::native::view));
  library->impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library->impl("unfold", TORCH_FN(at::native::unfold));
  library->impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library->impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  library->impl("_lazy_clone", +[](const at::Tensor& self) { return self.clone(); });
  library->impl("record_stream", +[](at::Tensor&, at::Stream) {});
  library->impl("_has_compatible_shallow_copy_type", TORCH_FN(shallow_copy_is_compatible));
}

}  // namespace tarry::aten
