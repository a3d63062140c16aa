// A partitioned graph: device programs, with host calls between them.
#pragma once

#include "hlo/translate.h"
#include "pjrt/client.h"
#include "runtime/backend.h"

namespace tarry::pjrt {

class Program final : public runtime::Executable {
 public:
  // Runs `executable` if there is one, and otherwise `call`.
  struct Step {
    runtime::StepInfo info;
    std::vector<int> inputs;  // places
    std::vector<int> outputs;
    std::vector<int> released;

    std::shared_ptr<const LoadedExecutable> executable;
    std::vector<ir::DType> dtypes;  // of the inputs
    std::vector<hlo::WordVector> vectors;
    std::vector<ir::Type> results;    // the outputs, and then the flag of any checks
    std::vector<int> aliased_result;  // by input, or -1

    ir::Node call;
  };

  // A run keeps each value in a place. The first `input_count` are its inputs.
  Program(const Client& client, std::vector<Step> steps, int input_count, int place_count,
          std::vector<int> outputs, runtime::MemoryUse memory);

  std::vector<runtime::BufferRef> run(const runtime::Arguments& arguments) const override;
  runtime::MemoryUse memory() const override;

 private:
  class Run;

  const Client& client_;
  std::vector<Step> steps_;
  int input_count_;
  int place_count_;
  std::vector<int> outputs_;
  runtime::MemoryUse memory_;
};

}  // namespace tarry::pjrt
