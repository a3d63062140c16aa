// A call that has run on real tensors, from which a Replay can be made.
//
// Each storage on its tape is one of these:
//   an argument's, which each launch supplies;
//   a result's, which each launch makes anew;
//   a temporary.
// Every tensor that is older than the call counts as an argument, however the call reached it.
#pragma once

#include "aten/device/generator.h"
#include "aten/record/storages.h"
#include "trace/tape/recording.h"

namespace tarry::aten {

using LazyStorages = std::vector<std::shared_ptr<trace::LazyStorage>>;

struct RecordedCall {
  // Why no Replay would do what the call did, if there is a reason.
  std::optional<std::string> refusal() const;

  const trace::Recording& recording;
  Storages arguments;
  std::span<const at::Tensor> results;
  int device;
  // Where the device's generator stood before the call, and after it.
  Draws first_draw;
  Draws end_of_draws;
  // What a forward pass keeps for its backward pass. These follow the arguments, or the results, as
  // tensors of bytes.
  LazyStorages saved_arguments;
  LazyStorages saved_results;
};

// The ops of an optimizer's step, and the scalars that they had. It holds no storage.
struct StepScalars {
  explicit StepScalars(const trace::Tape& tape);

  // `runtime_scalars` are those of `tape`. Gives false if its entries in `range` are other ops.
  bool copy_into(const trace::Tape& tape, trace::Recording::Range range,
                 std::vector<runtime::RuntimeScalar>& runtime_scalars) const;

  std::vector<trace::SignatureRef> ops;
  std::vector<runtime::RuntimeScalar> scalars;  // those of each op in turn
  bool ran_before_failure = false;  // in the last replay, which then failed at a later op
};

}  // namespace tarry::aten
