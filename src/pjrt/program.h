// A partitioned graph: device programs, with host calls between them.
#pragma once

#include "hlo/translate.h"
#include "pjrt/rendezvous.h"
#include "pjrt/transfers.h"

namespace tarry::pjrt {

class Program final : public runtime::Executable {
 public:
  // Runs `executable` if there is one, and otherwise `call`.
  struct PluginStep {
    runtime::StepInfo info;
    std::vector<int> inputs;  // places
    std::vector<int> outputs;
    std::vector<int> released;

    std::shared_ptr<const LoadedExecutable> executable;
    // Its parameters are the inputs, a flag if it has one, and the vectors. The flag says whether
    // earlier programs went well, and comes back after the outputs, false if this one did not.
    std::vector<Layout> parameters;
    std::vector<Layout> results;
    bool has_flag = false;
    bool can_fail = false;
    std::vector<hlo::ScalarVector> vectors;
    ir::HostScalars scalars;
    std::vector<int> aliased_result;  // by parameter, or -1
    std::vector<GroupCalls> groups;   // in the order of their first collectives
    int64_t temporary_bytes = 0;

    ir::Node call;
  };

  // A run keeps each value in a place. The first `input_count` are its inputs.
  Program(const Transfers& transfers, std::vector<PluginStep> steps, int input_count,
          int place_count, std::vector<int> outputs, runtime::MemoryUse memory,
          std::vector<const ir::Sharding*> shardings);

  std::vector<runtime::BufferRef> run(const runtime::Arguments& arguments) const override;
  runtime::MemoryUse memory() const override;
  std::shared_ptr<runtime::Launch> launch(const runtime::Arguments& arguments,
                                          const runtime::Launch* after) const override;
  bool can_launch() const override;
  bool may_not_fit() const override;
  std::span<const ir::Sharding* const> shardings() const override { return shardings_; }
  std::vector<runtime::AddedCollective> collectives() const override;

 private:
  class Run;

  const Transfers& transfers_;
  std::vector<PluginStep> steps_;
  int input_count_;
  int place_count_;
  std::vector<int> outputs_;
  runtime::MemoryUse memory_;
  std::vector<const ir::Sharding*> shardings_;
  mutable std::atomic<bool> has_started_ = false;
};

}  // namespace tarry::pjrt
