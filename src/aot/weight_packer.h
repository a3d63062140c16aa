// Packs the weights of one build's matmuls and convolutions, by running their routines until they
// ask for the packed copy.
//
// The build's processor may not be this one. So the routines choose as they would there, and the
// few functions that packing calls are compiled for this processor, with vectors as wide as the
// build's.
#pragma once

#include "aot/file_writer.h"
#include "aot/planning.h"
#include "cpu/codegen/kernel_cache.h"

namespace tarry::aot {

// Equal for the calls that pack the same arrays in the same way.
using WeightsKey = std::vector<int64_t>;

// Gives nothing unless the weights depend on arrays alone.
std::optional<WeightsKey> key_of_weights(const compiled::Plan& plan, const cpu::RoutineCall& call);

class WeightPacker final : public cpu::RoutineCache {
 public:
  WeightPacker(const cpu::Target& target, cpu::Jit& host, runtime::DiskCache& disk,
               const cpu::Threads& threads, const Arrays& arrays, FileWriter& file);

  cpu::Target target() override { return target_; }
  // Adds the copy that the call asks for to `stored`, if it asks for one that is not there.
  void pack(const compiled::Plan& plan, const cpu::RoutineCall& call,
            compiled::StoredWeights& stored);

 private:
  cpu::RoutineEmitter emitter_for(ir::DType dtype, bool serves_packing) override;
  cpu::Module link(const cpu::RoutineEmitter& emitter, uint64_t) override;
  cpu::Code load(const cpu::Kernel& kernel);

  cpu::Target target_;
  cpu::Target portable_;
  cpu::Jit& host_;
  cpu::KernelCache objects_;
  const cpu::Threads& threads_;
  const Arrays& arrays_;
  FileWriter& file_;
  std::map<std::vector<int64_t>, cpu::Code> kernels_;
};

}  // namespace tarry::aot
