// The numbers of fields are those of XLA's hlo.proto and xla_data.proto.
#include "pjrt/executable.h"

#include <algorithm>
#include <charconv>

#include "ir/strided.h"
#include "ir/text.h"
#include "pjrt/compile_options.h"
#include "pjrt/proto.h"
#include "runtime/metrics.h"

namespace tarry::pjrt {
namespace {

using abi::Handle;
using proto::Message;
using runtime::DeviceError;

// In the name of each operation, before the number of its origin.
constexpr std::string_view kOrigin = "entry";

const ir::Sharding* sharding_from(const Message& op_sharding, const ir::Type& type,
                                  int partitions) {
  ir::Dims tiles = op_sharding.numbers(3);
  if (tiles.empty()) return ir::Sharding::replicated(type, partitions);
  tiles.resize(type.rank());  // any other dimension counts copies
  ir::Dims devices = op_sharding.numbers(4);
  if (devices.empty()) {
    // They are 0, 1, ... as an array of some shape, transposed.
    const ir::Strided order = ir::transposed(op_sharding.numbers(9), op_sharding.numbers(10));
    for (int64_t i = 0; i < partitions; ++i) {
      devices.push_back(0);
      int64_t rest = i;
      for (size_t d = order.shape.size(); d-- > 0; rest /= order.shape[d])
        devices.back() += rest % order.shape[d] * order.strides[d];
    }
  }
  return ir::Sharding::of(type, tiles, devices);
}

// One for each array in a shape, which may be a tuple. Those of a type that we lack count as bytes.
std::vector<ir::Type> types_from(const Message& shape) {
  using enum ir::DType;
  static const std::map<int64_t, ir::DType> kTypes{{1, Bool}, {2, I8},   {3, I16},  {4, I32},
                                                   {5, I64},  {8, I32},  {10, F16}, {11, F32},
                                                   {12, F64}, {16, BF16}};
  std::vector<ir::Type> types;
  for (const Message& element : shape.messages(4))
    std::ranges::move(types_from(element), std::back_inserter(types));
  if (!types.empty()) return types;
  const auto known = kTypes.find(shape.number(2));
  return {{known != kTypes.end() ? known->second : U8, shape.numbers(3)}};
}

int origin_of(const Message& instruction) {
  std::string_view name = instruction.message(7).text(2);
  name.remove_prefix(std::min(name.size(), name.rfind(kOrigin) + kOrigin.size()));
  int origin = -1;
  std::from_chars(name.begin(), name.end(), origin);
  return origin;
}

}  // namespace

Source::Source(const Client& client, const hlo::Module& module)
    : options(compile_options(client, module)),
      partitions(module.partitions),
      replicas(module.replicas) {
  // Only a collective needs to be traced to its op. Without names, more programs share one text.
  std::vector<hlo::Location> locations;
  for (const hlo::Instruction& instruction : module.main.instructions) {
    while (partitions > 1 && std::ssize(locations) <= instruction.origin)
      locations.push_back({concat(kOrigin, locations.size())});
  }
  stablehlo = to_stablehlo(module, locations);
}

LoadedExecutable::LoadedExecutable(const Client& client, const Source& source,
                                   runtime::DiskCache& disk, const std::string& build)
    : partitions(source.partitions),
      replicas(source.replicas),
      fingerprint(std::hash<std::string>()(source.options + source.stablehlo)),
      client_(client) {
  if (client.devices().topology != nullptr) {
    compile(source);
    return;
  }
  const std::string key =
      concat(client.devices().identity, build, source.options, '\n', source.stablehlo);
  if (const std::optional<std::string> bytes = disk.load(key)) {
    try {
      load(*bytes);
      return;
    } catch (const DeviceError&) {
      disk.reject(key);
    }
  }
  compile(source);
  if (const std::optional<std::string> bytes = serialise()) disk.store(key, *bytes);
}

LoadedExecutable::~LoadedExecutable() {
  const Plugin& plugin = client_.plugin();
  if (executable_ != nullptr)
    plugin.call_quietly(abi::Executable_Destroy{.executable = executable_});
  if (loaded_ != nullptr) plugin.call_quietly(abi::LoadedExecutable_Destroy{.executable = loaded_});
}

void LoadedExecutable::compile(const Source& source) {
  if (partitions == 1 || client_.devices().platform == "cpu")
    return compile(source.stablehlo, source.options);
  try {
    compile(source.stablehlo, source.options + option_that_turns_off(kNewShardingFormat));
  } catch (const DeviceError& error) {
    if (std::string_view(error.what()).find(kNewShardingFormat) == std::string_view::npos) throw;
    compile(source.stablehlo, source.options);
  }
}

void LoadedExecutable::compile(std::string code, const std::string& options) {
  constexpr std::string_view kFormat = "mlir";
  const runtime::CodegenTimer timer;
  const Plugin& plugin = client_.plugin();
  const Client::Devices& devices = client_.devices();
  const Extended program(
      abi::Program{{}, code.data(), code.size(), kFormat.data(), kFormat.size()});
  if (devices.topology != nullptr) {
    executable_ = plugin
                      .call(abi::Compile{
                          {}, devices.topology, &program.fields, options.data(), options.size()})
                      .executable;
    return;
  }
  client_.device(client_.own_devices(partitions) - 1);
  loaded_ = plugin
                .call(abi::Client_Compile{
                    {}, devices.client, &program.fields, options.data(), options.size()})
                .executable;
  executable_ =
      plugin.call(abi::LoadedExecutable_GetExecutable{.loaded_executable = loaded_}).executable;
  ++runtime::counter("PjrtCompile");
}

void LoadedExecutable::load(const std::string& bytes) {
  const Plugin& plugin = client_.plugin();
  if (!plugin.has(abi::Function::Executable_DeserializeAndLoad))
    throw DeviceError("cannot deserialise");
  loaded_ = plugin
                .call(abi::Executable_DeserializeAndLoad{
                    {}, client_.devices().client, bytes.data(), bytes.size()})
                .loaded_executable;
  executable_ =
      plugin.call(abi::LoadedExecutable_GetExecutable{.loaded_executable = loaded_}).executable;
}

// A plugin may leave this and the next unimplemented.
std::optional<std::string> LoadedExecutable::serialise() const try {
  if (!client_.plugin().has(abi::Function::Executable_Serialize)) return {};
  const auto held = client_.plugin().call(abi::Executable_Serialize{.executable = executable_});
  std::string bytes(held.serialized_bytes, held.serialized_bytes_size);
  held.serialized_executable_deleter(held.serialized_executable);
  return bytes;
} catch (const DeviceError&) {
  return {};
}

int64_t LoadedExecutable::temporary_bytes() const try {
  if (!client_.plugin().has(abi::Function::Executable_GetCompiledMemoryStats)) return 0;
  return client_.plugin()
      .call(abi::Executable_GetCompiledMemoryStats{.executable = executable_})
      .temp_size_in_bytes;
} catch (const DeviceError&) {
  return 0;
}

LoadedExecutable::Started LoadedExecutable::start(const Lists& arguments, const ir::Dims& shared,
                                                  size_t results, int device) const {
  Extended options(abi::ExecuteOptions{.non_donatable_input_indices = shared.data(),
                                       .num_non_donatable_input_indices = shared.size()});
  const size_t devices = arguments.size();
  Started started{Lists(devices, std::vector<Handle>(results)), std::vector<Handle>(devices)};
  std::vector<const Handle*> argument_lists;
  std::vector<Handle*> result_lists;
  for (size_t i = 0; i < devices; ++i) {
    argument_lists.push_back(arguments[i].data());
    result_lists.push_back(started.results[i].data());
  }
  // Devices that took two programs in different orders would wait for each other in a collective.
  static std::mutex one_order;
  std::unique_lock lock(one_order, std::defer_lock);
  if (partitions > 1) lock.lock();
  client_.plugin().call(
      abi::LoadedExecutable_Execute{{},
                                    loaded_,
                                    &options.fields,
                                    argument_lists.data(),
                                    argument_lists.size(),
                                    arguments[0].size(),
                                    result_lists.data(),
                                    started.events.data(),
                                    partitions * replicas == 1 ? client_.device(device) : nullptr});
  return started;
}

// An HloModuleProto. The first call gives its size.
std::string LoadedExecutable::optimised_module() const {
  const Plugin& plugin = client_.plugin();
  if (!plugin.has(abi::Function::Executable_OptimizedProgram))
    throw DeviceError(
        concat("The PJRT plugin ", plugin.path(), " does not say how it shards a program"));
  Extended program(abi::Program{});
  plugin.call(abi::Executable_OptimizedProgram{{}, executable_, &program.fields});
  std::string bytes(program.fields.code_size, 0);
  program.fields.code = bytes.data();
  plugin.call(abi::Executable_OptimizedProgram{{}, executable_, &program.fields});
  const bool has_config =
      std::string_view(program.fields.format, program.fields.format_size) == "hlo_with_config";
  return has_config ? std::string(Message(bytes).text(1)) : bytes;
}

std::vector<const ir::Sharding*> LoadedExecutable::result_shardings(
    std::span<const ir::Type> types) const {
  const std::string bytes = optimised_module();
  const Message whole = Message(bytes).message(12);
  const std::vector<Message> elements = whole.messages(5);
  std::vector<const ir::Sharding*> shardings;
  for (const ir::Type& type : types)
    shardings.push_back(
        sharding_from(elements.empty() ? whole : elements.at(shardings.size()), type, partitions));
  return shardings;
}

std::vector<runtime::AddedCollective> LoadedExecutable::collectives() const {
  constexpr std::array<std::string_view, 6> kNames{"all-gather",         "all-reduce",
                                                   "all-to-all",         "collective-broadcast",
                                                   "collective-permute", "reduce-scatter"};
  std::vector<runtime::AddedCollective> found;
  if (partitions * replicas == 1) return found;
  const std::string bytes = optimised_module();
  for (const Message& computation : Message(bytes).messages(3)) {
    for (const Message& instruction : computation.messages(2)) {
      std::string_view name = instruction.text(2);
      // On a GPU, each has a start and an end.
      if (name.ends_with("-done")) name = name.substr(0, name.rfind('-'));
      if (std::ranges::count(kNames, name) == 0) continue;
      std::vector<ir::Type> types = types_from(instruction.message(3));
      // The compiler merges others into tuples, but this one's has a piece for each device.
      if (name == "all-to-all" && types.size() > 1) {
        types[0].shape.insert(types[0].shape.begin(), std::ssize(types));
        types.resize(1);
      }
      for (ir::Type& type : types)
        found.push_back({std::string(name), std::move(type), origin_of(instruction)});
    }
  }
  return found;
}

}  // namespace tarry::pjrt
