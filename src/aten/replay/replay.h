// A function's tape, captured on stand-ins, and launched for any arguments of the same layout.
#pragma once

#include <functional>
#include <mutex>

#include "aten/device/storage.h"
#include "aten/record/storages.h"
#include "trace/debug/listing.h"
#include "trace/program_cache.h"
#include "trace/tape/recording.h"

namespace tarry::aten {

struct RecordedCall;
struct StepScalars;

// The first slots of the tape are the arguments' storages. Any number of threads may run it at
// once.
class Replay {
 public:
  // Is given stand-ins for the tensors, and returns tensors, which may be undefined.
  using Trace = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

  struct Result {
    int slot = -1;      // -1 if undefined
    int argument = -1;  // that it is
    int repeats = -1;   // an earlier result that it is
    Meta meta;
    int64_t offset = 0;
    bool on_host = false;
  };

  // `device` is -1 if every tensor is the CPU's. Otherwise `on_host` says which results are.
  Replay(const Storages& arguments, const Trace& trace, int device,
         const std::vector<bool>& on_host);

  // From a call that has run on the device. See recorded_call.h.
  explicit Replay(const RecordedCall& call);

  // The tape takes its slots for separate memory, which the CPU's storages need not be.
  bool accepts(const Storages& arguments) const { return arguments.are_apart(wanted_); }
  std::vector<at::Tensor> run(const Storages& arguments, const std::string& name);
  // Runs a recorded call, with new scalars for each of its optimizer steps. Gives nothing, and has
  // changed no argument, if a step has other ops, or if an op fails before any argument is written.
  // The function can then run instead, and meet that error where eager would.
  std::optional<std::vector<at::Tensor>> try_run(const Storages& arguments, const std::string& name,
                                                 std::span<StepScalars* const> steps);
  // Instead of running, adds its ops to this thread's pending ones. All must be on the device.
  std::vector<at::Tensor> splice(const Storages& arguments) const;

  // The results, and then the new value of each argument that is written.
  trace::Listing stablehlo(std::vector<int>& written) const;

  const std::shared_ptr<const trace::Tape>& tape() const { return tape_; }
  const std::vector<Result>& results() const { return results_; }
  int64_t draws() const { return draws_; }

 private:
  // A runtime scalar of the tape that is an offset into an argument's storage.
  struct OffsetScalar {
    int scalar;
    int element_bytes;
  };

  class BoundCall;

  void describe_results(trace::Tape& tape, std::span<const at::Tensor> outputs,
                        const Storages& arguments, std::span<const at::Tensor> stand_ins);
  void launch(BoundCall& call, const std::string& name);
  std::vector<at::Tensor> results_of(BoundCall& call, const Storages& arguments) const;
  void find_wanted_slots(size_t argument_slots);
  void find_varying_scalars(size_t argument_slots);

  std::shared_ptr<const trace::Tape> tape_;
  std::vector<bool> wanted_;  // by slot: whether it is written, and is an argument or a result
  std::vector<trace::Root> inputs_;
  std::vector<Result> results_;
  std::vector<int>
      draw_scalars_;  // each is a random op's key, and the next runtime scalar its counter
  int64_t draws_ = 0;
  std::vector<std::vector<OffsetScalar>> offset_scalars_;  // by storage
  std::vector<trace::Recording::Range> optimizer_steps_;
  size_t repeatable_entries_ = 0;  // if one of the first so many fails, nothing has changed
  int device_;

  // The program that ran last, which spares the next run a search of the cache.
  std::mutex mutex_;
  trace::VariantRef variant_;
  uint64_t hash_ = 0;
};

}  // namespace tarry::aten
