// A compiled model, loaded. Any number of threads may use it at once.
#pragma once

#include "compiled/file.h"
#include "compiled/machine_code.h"
#include "compiled/plan.h"
#include "compiled/thread_pool.h"
#include "cpu/program.h"
#include "ir/hash.h"
#include "runtime/lru.h"

namespace tarry::compiled {

class Model {
 public:
  // The program for one set of sizes. Its plan has given up its steps.
  struct Prepared {
    Plan plan;
    std::unique_ptr<const cpu::Program> program;
    // By update: its size if the program leaves it in another argument's memory, and otherwise 0.
    std::vector<size_t> moved_bytes;
  };

  static constexpr int kMaxThreads = 4096;

  // With 0 `threads`, it has one for each core.
  Model(const std::string& path, int threads);

  const Manifest& manifest() const { return file_.manifest; }
  const Build& build() const { return build_; }
  // As they are in the file. A writer copies one first.
  const std::vector<runtime::BufferRef>& arrays() const { return arrays_; }

  // Looks only at the arguments' types, and at the values of dynamic integers.
  std::shared_ptr<const Prepared> prepare(std::span<const TensorView> arguments) const;
  // The steps of the build's variant `number`, checked and ready for their code.
  Plan plan_of(size_t number, std::span<const int64_t> sizes) const;

  CustomOps custom_ops;

 private:
  static constexpr size_t kKeptPrograms = 64;

  size_t variant_for(std::span<const int64_t> sizes) const;
  void check_memory_sizes(const Plan& plan, std::span<const TensorView> arguments) const;
  cpu::Linked link(Plan& plan, const Variant& variant) const;

  ThreadPool threads_;
  File file_;
  const Build& build_;
  Formulas formulas_;
  std::vector<std::shared_ptr<std::byte>> zeros_;  // the pages of the arrays that are zeros
  std::vector<runtime::BufferRef> arrays_;
  std::vector<std::vector<cpu::StoredCopy>> stored_weights_;

  mutable std::mutex mutex_;  // guards the next two
  mutable MachineCode code_;
  mutable runtime::Lru<std::vector<int64_t>, std::shared_ptr<const Prepared>, WordsHash> programs_{
      kKeptPrograms};
};

}  // namespace tarry::compiled
