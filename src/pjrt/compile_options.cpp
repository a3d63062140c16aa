// A test in tests/python/pjrt/test_backends.py has jaxlib read these fields back by their names.
#include "pjrt/compile_options.h"

#include <cstdlib>

#include "pjrt/proto.h"

namespace tarry::pjrt {
namespace {

using proto::bytes_field;
using proto::number_field;

// The fields of the messages in XLA's compile_options.proto and xla_data.proto.
struct CompileOptions {
  static constexpr int kExecutableBuildOptions = 3;
  static constexpr int kCompilePortableExecutable = 4;
  static constexpr int kEnvOptionOverrides = 7;
};
struct ExecutableBuildOptions {
  static constexpr int kDeviceOrdinal = 1;
  static constexpr int kNumReplicas = 4;
  static constexpr int kNumPartitions = 5;
  static constexpr int kUseSpmdPartitioning = 6;
  static constexpr int kDeviceAssignment = 9;
  static constexpr int kAllowSpmdShardingPropagationToOutput = 12;
  static constexpr int kUseShardyPartitioner = 19;
};
struct DeviceAssignment {
  static constexpr int kReplicaCount = 1;
  static constexpr int kComputationCount = 2;
  static constexpr int kComputationDevices = 3;
};
struct ComputationDevice {
  static constexpr int kReplicaDeviceIds = 1;
};
struct MapEntry {
  static constexpr int kKey = 1;
  static constexpr int kValue = 2;
};
struct OptionOverride {
  static constexpr int kBoolField = 2;
  static constexpr int kIntField = 3;
};

// A module has several replicas or several partitions, and never both.
std::string device_assignment(const Client& client, const hlo::Module& module) {
  const std::vector<int>& ids = client.devices().ids;
  std::string assignment = number_field(DeviceAssignment::kReplicaCount, module.replicas) +
                           number_field(DeviceAssignment::kComputationCount, module.partitions);
  for (int partition = 0; partition < module.partitions; ++partition) {
    std::string devices;
    for (int i = partition; i < partition + module.replicas; ++i)
      devices +=
          number_field(ComputationDevice::kReplicaDeviceIds, i < std::ssize(ids) ? ids[i] : i);
    assignment += bytes_field(DeviceAssignment::kComputationDevices, devices);
  }
  return assignment;
}

std::string build_options(const Client& client, const hlo::Module& module) {
  using Fields = ExecutableBuildOptions;
  // The default of 0 would name the machine's first card, which may be another rank's.
  constexpr auto kAnyDevice = static_cast<uint64_t>(-1);
  std::string options = number_field(Fields::kDeviceOrdinal, kAnyDevice) +
                        number_field(Fields::kNumReplicas, module.replicas) +
                        number_field(Fields::kNumPartitions, module.partitions);
  if (module.replicas * module.partitions > 1)
    options += bytes_field(Fields::kDeviceAssignment, device_assignment(client, module));
  if (module.partitions == 1) return options;
  options += number_field(Fields::kUseSpmdPartitioning, 1) +
             number_field(Fields::kUseShardyPartitioner, 1);
  for (const ir::Sharding* sharding : module.result_shardings)
    options +=
        number_field(Fields::kAllowSpmdShardingPropagationToOutput, sharding == nullptr ? 1 : 0);
  return options;
}

// Each is an OptionOverrideProto.
std::map<std::string, std::string> flags(const Client& client, const hlo::Module& module) {
  const std::string off = number_field(OptionOverride::kBoolField, 0);
  const std::string on = number_field(OptionOverride::kBoolField, 1);
  // Turn off excess precision and fast min/max, so that results match eager.
  std::map<std::string, std::string> all{{"xla_allow_excess_precision", off},
                                         {"xla_cpu_enable_fast_min_max", off}};
  if (client.devices().platform != "cuda") return all;
  // With these two, a process would wait for others that are not running the same program.
  all["xla_gpu_shard_autotuning"] = off;
  all["xla_gpu_enable_nccl_comm_splitting"] = off;
  // Processes that timed their kernels differently could order the collectives differently.
  if (module.partitions > 1 && client.processes() > 1)
    all["xla_gpu_autotune_level"] = number_field(OptionOverride::kIntField, 0);
  if (module.numerics.is_deterministic) all["xla_gpu_deterministic_ops"] = on;

  // This scheduler overlaps collectives with computation. The user's own setting wins.
  const std::string scheduler = "xla_gpu_enable_latency_hiding_scheduler";
  const char* const users = std::getenv("XLA_FLAGS");
  const bool is_set =
      users != nullptr && std::string_view(users).find(scheduler) != std::string_view::npos;
  if (module.replicas * module.partitions > 1 && !is_set) all[scheduler] = on;
  return all;
}

std::string override_of(std::string_view flag, const std::string& setting) {
  return bytes_field(CompileOptions::kEnvOptionOverrides,
                     bytes_field(MapEntry::kKey, flag) + bytes_field(MapEntry::kValue, setting));
}

}  // namespace

std::string compile_options(const Client& client, const hlo::Module& module) {
  std::string options =
      bytes_field(CompileOptions::kExecutableBuildOptions, build_options(client, module));
  if (module.replicas * module.partitions == 1)
    options += number_field(CompileOptions::kCompilePortableExecutable, 1);
  for (const auto& [name, setting] : flags(client, module)) options += override_of(name, setting);
  return options;
}

std::string option_that_turns_off(std::string_view flag) {
  return override_of(flag, number_field(OptionOverride::kBoolField, 0));
}

}  // namespace tarry::pjrt
