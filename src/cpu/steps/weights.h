// Connects a matmul's weights to the packed copies that are cached with the program's inputs.
#pragma once

#include "cpu/fusion/matmul_steps.h"
#include "cpu/steps/run.h"

namespace tarry::cpu {

// A packed copy that a compiled model has in its file.
struct StoredCopy {
  runtime::PackedWeights::Key key;  // as in Weights::Packing
  runtime::BufferRef copy;
};

// What is known of the weights when the program is compiled.
struct WeightSources {
  WeightSources() = default;
  // `addresses` are those of all the matmul's operands.
  WeightSources(const ir::Graph& graph, const MemoryPlan& plan, const ScheduledStep& matmul,
                std::span<const Address> addresses);

  struct Operand {
    Address address;
    int input = -1;  // the one that it lies in, unless it is computed
    bool is_replaceable = false;
  };

  std::vector<Operand> operands;
  // The inputs, runtime scalars and signature are empty if the weights may differ from run to run
  // even with the same inputs.
  std::vector<int> inputs;  // packed copies are cached with the first
  std::vector<int> runtime_scalars;
  std::vector<int64_t> signature;
  // If many matmuls of the program have this matrix, it stays packed within a run at least.
  ir::ValueId shared = ir::kNoValue;
  bool is_last_use = false;  // of that matrix
  std::span<const StoredCopy> stored;
  bool is_only_stored = false;  // then the plain weights may be missing
};

class RunWeights final : public Weights {
 public:
  // `run.pointers` must hold the matmul's operands. `prepare` computes the weights, if need be.
  RunWeights(const WeightSources& sources, Run& run, std::function<void()> prepare);

  bool may_be_kept() const override { return are_cached_ || sources_.shared != ir::kNoValue; }
  bool is_free_to_keep() const override;
  runtime::BufferRef find(const Packing& packing) override;
  void load() override;
  bool is_stored(PackedKind kind) const override;
  bool must_be_packed() const override { return sources_.is_only_stored; }

 private:
  using Request = runtime::PackedWeights::Request;

  runtime::Buffer& input(int number) const { return *run_.given.inputs[number]; }
  runtime::PackedWeights& cache() const;
  Request request_for(const Packing& packing, bool is_second_copy) const;
  void replace_inputs(const Packing& packing, const Request& request,
                      const runtime::BufferRef& copy);

  const WeightSources& sources_;
  Run& run_;
  std::function<void()> prepare_;
  bool are_cached_;  // with the inputs
  bool are_loaded_ = false;
};

}  // namespace tarry::cpu
