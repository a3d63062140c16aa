#include "pjrt/client.h"

#include <bit>

#include "ir/text.h"

namespace tarry::pjrt {
namespace {

using runtime::DeviceError;

abi::NamedValue named_value(const std::string& name, const Client::Option& value) {
  using enum abi::NamedValue_Type;
  const auto as = [&](abi::NamedValue_Type type, int64_t bits, size_t size = 1) {
    return abi::NamedValue{{sizeof(abi::NamedValue)}, name.data(), name.size(), type, bits, size};
  };
  if (const auto* flag = std::get_if<bool>(&value)) return as(kBool, *flag ? 1 : 0);
  if (const auto* real = std::get_if<float>(&value))
    return as(kFloat, std::bit_cast<uint32_t>(*real));
  if (const auto* text = std::get_if<std::string>(&value))
    return as(kString, std::bit_cast<int64_t>(text->data()), text->size());
  if (const auto* list = std::get_if<std::vector<int64_t>>(&value))
    return as(kInt64List, std::bit_cast<int64_t>(list->data()), list->size());
  return as(kInt64, std::get<int64_t>(value));
}

int compute_capability(const Plugin& plugin, abi::Handle description) {
  const auto listed = plugin.call(abi::DeviceDescription_Attributes{{}, description});
  for (const abi::NamedValue& each : std::span(listed.attributes, listed.num_attributes)) {
    if (std::string_view(each.name, each.name_size) != "compute_capability") continue;
    std::string digits(std::bit_cast<const char*>(each.int64_value), each.value_size);
    std::erase(digits, '.');
    return std::stoi(digits);
  }
  return 0;
}

}  // namespace

void Client::configure(Options options, std::string platform) {
  const std::scoped_lock lock(mutex_);
  if (has_started_)
    throw DeviceError(concat("The PJRT plugin ", plugin_.path(), " is in use already"));
  options_ = std::move(options);
  absent_platform_ = std::move(platform);
}

void Client::join(std::shared_ptr<Store> store, int rank, int world_size,
                  std::chrono::milliseconds timeout) {
  Options options = options_;
  options["node_id"] = int64_t{rank};
  options["num_nodes"] = int64_t{world_size};
  configure(std::move(options));
  store_ = std::move(store);
  if (std::ssize(devices().ids) != world_size)
    throw DeviceError(concat("The PJRT plugin ", plugin_.path(), " found ", devices().ids.size(),
                             " devices for ", world_size, " ranks"));
  rank_ = rank;
  everyone_ = std::make_shared<Group>(ir::all_dims(world_size), world_size, rank, store_, timeout);
}

const Client::Devices& Client::devices() const {
  if (has_started_) return devices_;
  const std::scoped_lock lock(mutex_);
  if (!is_initialised_) plugin_.initialise();
  is_initialised_ = true;
  if (!has_started_) devices_ = connect();
  has_started_ = true;
  return devices_;
}

Client::Devices Client::connect() const {
  std::vector<abi::NamedValue> values;
  for (const auto& [name, value] : options_) values.push_back(named_value(name, value));
  Devices found{.platform = absent_platform_};
  if (!absent_platform_.empty()) {
    if (!plugin_.has(abi::Function::TopologyDescription_Create) ||
        !plugin_.has(abi::Function::Compile))
      throw DeviceError(
          concat("The PJRT plugin ", plugin_.path(), " compiles only for devices that it has"));
    found.topology =
        plugin_
            .call(abi::TopologyDescription_Create{
                {}, found.platform.data(), found.platform.size(), values.data(), values.size()})
            .topology;
    return found;
  }
  abi::Client_Create arguments{{}, values.data(), values.size()};
  if (store_) offer(*store_, arguments);
  found.client = plugin_.call(arguments).client;
  const auto name = plugin_.call(abi::Client_PlatformName{.client = found.client});
  found.platform.assign(name.platform_name, name.platform_name_size);
  const auto listed = plugin_.call(abi::Client_AddressableDevices{.client = found.client});
  for (abi::Handle device : std::span(listed.addressable_devices, listed.num_addressable_devices)) {
    const abi::Handle description =
        plugin_.call(abi::Device_GetDescription{.device = device}).device_description;
    found.handles.push_back(device);
    found.ids.push_back(plugin_.call(abi::DeviceDescription_Id{{}, description}).id);
    const auto kind = plugin_.call(abi::DeviceDescription_Kind{{}, description});
    found.kind.assign(kind.device_kind, kind.device_kind_size);
    if (found.platform == "cuda")
      found.compute_capability = compute_capability(plugin_, description);
  }
  if (found.handles.empty())
    throw DeviceError(concat("The PJRT plugin ", plugin_.path(), " found no device"));
  if (store_) found.ids = ids_of_all_devices(found.client);

  const auto version = plugin_.call(abi::Client_PlatformVersion{.client = found.client});
  found.identity = concat("PJRT ", plugin_.version(), ' ', found.platform, ' ',
                          std::string_view(version.platform_version, version.platform_version_size),
                          ' ', found.kind);
  return found;
}

std::vector<int> Client::ids_of_all_devices(abi::Handle client) const {
  std::multimap<int, int> by_process;
  const auto listed = plugin_.call(abi::Client_Devices{.client = client});
  for (abi::Handle device : std::span(listed.devices, listed.num_devices)) {
    const abi::Handle description =
        plugin_.call(abi::Device_GetDescription{.device = device}).device_description;
    by_process.emplace(
        plugin_.call(abi::DeviceDescription_ProcessIndex{{}, description}).process_index,
        plugin_.call(abi::DeviceDescription_Id{{}, description}).id);
  }
  std::vector<int> ids;
  for (const auto& [process, id] : by_process) ids.push_back(id);
  return ids;
}

abi::Handle Client::device(int64_t index) const {
  const std::vector<abi::Handle>& handles = devices().handles;
  if (index < std::ssize(handles)) return handles[index];
  throw DeviceError(concat("The PJRT plugin ", plugin_.path(), " has ", handles.size(),
                           " devices, and none for xla:", index));
}

bool Client::has_device_memory() const {
  return devices().platform != "cpu" &&
         plugin_.has(abi::Function::Client_CreateUninitializedBuffer);
}

// The plugin's own figures cannot tell, since they leave out fragmentation and other users of the
// card. Its allocator keeps what it is given back, for the next requests.
void Client::require_memory(int device, const ir::Dims& sizes) const {
  const auto release = [this](abi::Handle buffer) {
    plugin_.call_quietly(abi::Buffer_Destroy{.buffer = buffer});
  };
  std::vector<std::unique_ptr<void, decltype(release)>> blocks;
  for (const int64_t& size : sizes) {
    const abi::Client_CreateUninitializedBuffer block{.client = devices().client,
                                                      .shape_dims = &size,
                                                      .shape_num_dims = 1,
                                                      .shape_element_type = abi::Buffer_Type::U8,
                                                      .device = this->device(device)};
    if (size > 0) blocks.emplace_back(plugin_.call(block).buffer, release);
  }
}

void Client::count_bytes(int64_t device, int64_t bytes, bool is_shard) const {
  const std::scoped_lock lock(mutex_);
  Usage& usage = usages_[device];
  usage.peak = std::max(usage.peak, usage.bytes += bytes);
  has_shards_ |= is_shard;
}

std::optional<abi::Device_MemoryStats> Client::plugins_memory(int device) const {
  if (!plugin_.has(abi::Function::Device_MemoryStats)) return {};
  const abi::Handle handle = this->device(device);
  try {
    return plugin_.call(abi::Device_MemoryStats{.device = handle});
  } catch (const DeviceError&) {
    return {};
  }
}

std::optional<runtime::DeviceMemory> Client::memory(int device) const {
  const std::optional<abi::Device_MemoryStats> stats = plugins_memory(device);
  const std::scoped_lock lock(mutex_);
  const Usage& usage = usages_[device];
  if (!stats) {
    if (!has_shards_) return {};
    return {{usage.bytes, usage.peak, usage.bytes}};
  }
  // A plugin's peak cannot be reset. One that has not risen since tells nothing.
  const bool has_peak =
      stats->peak_bytes_in_use_is_set && stats->peak_bytes_in_use > usage.plugins_peak_at_reset;
  return {{stats->bytes_in_use,
           has_peak ? stats->peak_bytes_in_use : std::max(stats->bytes_in_use, usage.peak),
           stats->pool_bytes_is_set ? stats->pool_bytes : stats->bytes_in_use,
           stats->bytes_limit_is_set ? std::optional(stats->bytes_limit) : std::nullopt}};
}

void Client::reset_peak_memory(int device) const {
  const std::optional<abi::Device_MemoryStats> stats = plugins_memory(device);
  const std::scoped_lock lock(mutex_);
  Usage& usage = usages_[device];
  usage.peak = usage.bytes;
  if (stats) usage.plugins_peak_at_reset = stats->peak_bytes_in_use;
}

}  // namespace tarry::pjrt
