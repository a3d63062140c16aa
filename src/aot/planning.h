// Turns a dry run of an exported model, at one set of sizes, into a plan.
#pragma once

#include "compiled/plan.h"
#include "trace/tape/tape.h"

namespace tarry::aot {

// The model has no program at some sizes.
struct Refusal : std::runtime_error {
  Refusal(const std::string& why, bool is_eagers) : std::runtime_error(why), is_eagers(is_eagers) {}
  bool is_eagers;  // whether eager PyTorch raises there too
};

struct RecordedModel {
  // A contiguous tensor that fills its slot.
  struct Output {
    int slot;
    ir::Type type;
  };

  std::shared_ptr<const trace::Tape> tape;
  std::vector<compiled::Source> sources;  // of the first slots
  std::vector<Output> outputs;
  int64_t draws = 0;
};

// The contents of a model's arrays: those of its state, and then the constants that its ops make.
class Arrays {
 public:
  explicit Arrays(std::vector<std::span<const std::byte>> state) : all_(std::move(state)) {}

  // Equal constants are one array.
  int add_constant(const runtime::BufferRef& buffer);
  const std::vector<std::span<const std::byte>>& all() const { return all_; }

 private:
  std::vector<std::span<const std::byte>> all_;
  std::map<std::string, int> constants_;  // by their contents, which `all_` points to
};

// Throws Refusal, naming the op, if one would need ATen.
compiled::Plan make_plan(const RecordedModel& recorded, const cpu::Target& target,
                         const cpu::Threads& threads, trace::Frontend& frontend, Arrays& arrays);

}  // namespace tarry::aot
