#include "pjrt/client.h"

#include <bit>

#include "ir/text.h"
#include "runtime/backend.h"
#include "runtime/metrics.h"

namespace tarry::pjrt {
namespace {

using abi::Handle;
using runtime::BufferRef;
using runtime::DeviceError;

abi::Buffer_Type buffer_type(ir::DType dtype) {
  using enum abi::Buffer_Type;
  constexpr std::array kTypes{PRED, U8, S8, S16, S32, S64, F16, BF16, F32, F64};
  return kTypes.at(static_cast<size_t>(dtype));
}

// Protocol buffers' wire format, for field numbers below 16 and lengths and numbers below 128.
std::string number_field(int field, int value) {
  return {static_cast<char>(field << 3), static_cast<char>(value)};
}

std::string bytes_field(int field, std::string_view bytes) {
  return concat(static_cast<char>(field << 3 | 2), static_cast<char>(bytes.size()), bytes);
}

// A CompileOptionsProto: one replica and one partition, to run on any device, and with none of the
// liberties that XLA can be told not to take.
std::string compile_options() {
  std::string options =
      bytes_field(3, number_field(4, 1) + number_field(5, 1)) + number_field(4, 1);
  for (const char* flag : {"xla_allow_excess_precision", "xla_cpu_enable_fast_min_max"})
    options += bytes_field(7, bytes_field(1, flag) + bytes_field(2, number_field(2, 0)));
  return options;
}

abi::NamedValue named_value(const Client::Options::value_type& option) {
  const auto& [name, value] = option;
  abi::NamedValue named{
      {sizeof named}, name.data(), name.size(), abi::NamedValue_Type::kInt64, 0, 1};
  if (const auto* text = std::get_if<std::string>(&value)) {
    named.type = abi::NamedValue_Type::kString;
    named.int64_value = std::bit_cast<int64_t>(text->data());
    named.value_size = text->size();
  } else {
    named.int64_value = std::get<int64_t>(value);
  }
  return named;
}

}  // namespace

DeviceBuffer::~DeviceBuffer() {
  client_.plugin().call_quietly(abi::Buffer_Destroy{.buffer = handle});
  const std::scoped_lock lock(client_.mutex_);
  if (client_.downloaded_ != this) return;
  client_.downloaded_ = nullptr;
  client_.download_.reset();
}

BufferRef DeviceBuffer::download() const {
  {
    const std::scoped_lock lock(client_.mutex_);
    if (client_.downloaded_ == this) return client_.download_;
  }
  BufferRef host = runtime::allocate(size());
  const Plugin& plugin = client_.plugin();
  if (size() > 0) {
    plugin.await(
        plugin
            .call(abi::Buffer_ToHostBuffer{.src = handle, .dst = host->data(), .dst_size = size()})
            .event);
  }
  const std::scoped_lock lock(client_.mutex_);
  client_.downloaded_ = this;
  return client_.download_ = host;
}

bool DeviceBuffer::is_deleted() const {
  return client_.plugin().call(abi::Buffer_IsDeleted{.buffer = handle}).is_deleted;
}

LoadedExecutable::~LoadedExecutable() {
  client_.plugin().call_quietly(abi::LoadedExecutable_Destroy{.executable = handle_});
}

std::vector<BufferRef> LoadedExecutable::run(std::span<const Handle> arguments,
                                             const ir::Dims& shared,
                                             const std::vector<ir::Type>& results,
                                             int device) const {
  Extended options(abi::ExecuteOptions{.non_donatable_input_indices = shared.data(),
                                       .num_non_donatable_input_indices = shared.size()});
  std::vector<Handle> handles(results.size());
  const Handle* const argument_list = arguments.data();
  Handle* const output_list = handles.data();
  Handle done = nullptr;
  client_.plugin().call(abi::LoadedExecutable_Execute{{},
                                                      handle_,
                                                      &options.fields,
                                                      &argument_list,
                                                      1,
                                                      arguments.size(),
                                                      &output_list,
                                                      &done,
                                                      client_.device(device)});
  std::vector<BufferRef> buffers;
  for (size_t i = 0; i < results.size(); ++i) {
    buffers.push_back(std::make_shared<DeviceBuffer>(client_, handles[i], results[i].dtype,
                                                     results[i].bytes(), device));
  }
  client_.plugin().await(done);
  return buffers;
}

// For what a plugin may leave unimplemented.
template <class Ask>
auto LoadedExecutable::ask(abi::Function function, const Ask& ask) const
    -> std::optional<decltype(ask(nullptr))> {
  const Plugin& plugin = client_.plugin();
  if (!plugin.has(function)) return std::nullopt;
  Handle executable = nullptr;
  std::optional<decltype(ask(nullptr))> answer;
  try {
    executable =
        plugin.call(abi::LoadedExecutable_GetExecutable{.loaded_executable = handle_}).executable;
    answer = ask(executable);
  } catch (const DeviceError&) {
    answer.reset();
  }
  if (executable != nullptr) plugin.call_quietly(abi::Executable_Destroy{.executable = executable});
  return answer;
}

std::optional<std::string> LoadedExecutable::serialise() const {
  return ask(abi::Function::Executable_Serialize, [&](Handle executable) {
    const auto held = client_.plugin().call(abi::Executable_Serialize{.executable = executable});
    std::string bytes(held.serialized_bytes, held.serialized_bytes_size);
    held.serialized_executable_deleter(held.serialized_executable);
    return bytes;
  });
}

int64_t LoadedExecutable::temporary_bytes() const {
  const auto bytes = ask(abi::Function::Executable_GetCompiledMemoryStats, [&](Handle executable) {
    return client_.plugin()
        .call(abi::Executable_GetCompiledMemoryStats{.executable = executable})
        .temp_size_in_bytes;
  });
  return bytes.value_or(0);
}

Client::Client(std::string path, const Options& options) : plugin_(std::move(path)) {
  std::vector<abi::NamedValue> values;
  for (const auto& option : options) values.push_back(named_value(option));
  handle_ = plugin_.call(abi::Client_Create{{}, values.data(), values.size()}).client;
  const auto found = plugin_.call(abi::Client_AddressableDevices{.client = handle_});
  devices_.assign(found.addressable_devices,
                  found.addressable_devices + found.num_addressable_devices);
  if (devices_.empty())
    throw DeviceError(concat("The PJRT plugin ", plugin_.path(), " found no device"));

  const auto name = plugin_.call(abi::Client_PlatformName{.client = handle_});
  platform_.assign(name.platform_name, name.platform_name_size);
  const auto version = plugin_.call(abi::Client_PlatformVersion{.client = handle_});
  const auto kind = plugin_.call(abi::DeviceDescription_Kind{
      {}, plugin_.call(abi::Device_GetDescription{.device = devices_[0]}).device_description});
  identity_ = concat("PJRT ", plugin_.version(), ' ', platform_, ' ',
                     std::string_view(version.platform_version, version.platform_version_size), ' ',
                     std::string_view(kind.device_kind, kind.device_kind_size), compile_options());
}

BufferRef Client::upload(const void* data, size_t bytes, ir::DType dtype, int device) const {
  const auto count = static_cast<int64_t>(bytes / size_of(dtype));
  const auto made = plugin_.call(abi::Client_BufferFromHostBuffer{
      .client = handle_,
      .data = data,
      .type = buffer_type(dtype),
      .dims = &count,
      .num_dims = 1,
      .host_buffer_semantics = abi::HostBufferSemantics::kImmutableOnlyDuringCall,
      .device = devices_.at(device)});
  auto buffer = std::make_shared<DeviceBuffer>(*this, made.buffer, dtype, bytes, device);
  plugin_.await(made.done_with_host_buffer);
  return buffer;
}

const DeviceBuffer& Client::place(BufferRef& buffer, ir::DType dtype, int device) const {
  static runtime::Counter& uploads = runtime::counter("PjrtUpload");
  const auto* placed = dynamic_cast<const DeviceBuffer*>(buffer.get());
  if (placed == nullptr || placed->dtype != dtype) {
    ++uploads;
    const BufferRef host = runtime::on_host(buffer);
    buffer = upload(host->data(), host->size(), dtype, device);
  } else if (placed->device != device) {
    const Handle copy =
        plugin_.call(abi::Buffer_CopyToDevice{{}, placed->handle, devices_.at(device)}).dst_buffer;
    buffer = std::make_shared<DeviceBuffer>(*this, copy, dtype, buffer->size(), device);
  }
  return static_cast<const DeviceBuffer&>(*buffer);
}

std::unique_ptr<LoadedExecutable> Client::compile(const std::string& stablehlo) const {
  constexpr std::string_view kFormat = "mlir";
  const Extended program(
      abi::Program{{}, stablehlo.data(), stablehlo.size(), kFormat.data(), kFormat.size()});
  const std::string options = compile_options();
  return std::make_unique<LoadedExecutable>(
      *this,
      plugin_
          .call(abi::Client_Compile{{}, handle_, &program.fields, options.data(), options.size()})
          .executable);
}

std::unique_ptr<LoadedExecutable> Client::deserialise(const std::string& bytes) const {
  if (!plugin_.has(abi::Function::Executable_DeserializeAndLoad))
    throw DeviceError("cannot deserialise");
  return std::make_unique<LoadedExecutable>(
      *this,
      plugin_.call(abi::Executable_DeserializeAndLoad{{}, handle_, bytes.data(), bytes.size()})
          .loaded_executable);
}

}  // namespace tarry::pjrt
