// A module as a plugin has compiled it.
#pragma once

#include <span>

#include "hlo/module.h"
#include "pjrt/buffer.h"
#include "runtime/disk_cache.h"

namespace tarry::pjrt {

// What a plugin compiles.
struct Source {
  Source(const Client& client, const hlo::Module& module);

  std::string stablehlo;
  std::string options;
  int partitions;
  int replicas;
};

class LoadedExecutable {
 public:
  // From the disk, if that has it under this `build` of the plugin.
  LoadedExecutable(const Client& client, const Source& source, runtime::DiskCache& disk,
                   const std::string& build);
  LoadedExecutable(const LoadedExecutable&) = delete;
  LoadedExecutable& operator=(const LoadedExecutable&) = delete;
  ~LoadedExecutable();

  // By device of this process.
  using Lists = std::vector<std::vector<abi::Handle>>;
  struct Started {
    Lists results;
    std::vector<abi::Handle> events;
  };
  // Returns at once. `shared` lists the arguments that it may not overwrite. `device` counts only
  // if there is one partition.
  Started start(const Lists& arguments, const ir::Dims& shared, size_t results, int device) const;

  int64_t temporary_bytes() const;
  // For several partitions: what the compiler made of results of these types, and what it added.
  std::vector<const ir::Sharding*> result_shardings(std::span<const ir::Type> types) const;
  std::vector<runtime::AddedCollective> collectives() const;

  const int partitions;
  const int replicas;
  const size_t fingerprint;  // of its source

 private:
  void compile(const Source& source);
  void compile(std::string code, const std::string& options);
  void load(const std::string& bytes);
  std::optional<std::string> serialise() const;
  std::string optimised_module() const;

  const Client& client_;
  abi::Handle loaded_ = nullptr;  // null for devices that do not exist
  abi::Handle executable_ = nullptr;
};

}  // namespace tarry::pjrt
