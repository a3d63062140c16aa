// A call that has run on real tensors, from which a Replay can be made.
//
// Each storage on its tape is one of these:
//   an argument's, which each launch supplies;
//   closed over: older than the call, and used by every launch;
//   a result's, which each launch makes anew;
//   a temporary, which died with the call.
// A storage that is none of them has been put where no launch could replace it.
#pragma once

#include "aten/device/generator.h"
#include "aten/record/storages.h"
#include "trace/tape/recording.h"

namespace tarry::aten {

using LazyStorages = std::vector<std::shared_ptr<trace::LazyStorage>>;

struct RecordedCall {
  // Why no Replay would do what the call did, if there is a reason.
  std::optional<std::string> refusal() const;
  // The storages that the call made and that live on, other than its results'.
  LazyStorages kept() const;

  const trace::Recording& recording;
  Storages arguments;
  std::span<const at::Tensor> results;  // none is on a storage that is closed over
  int device;
  // Where the device's generator stood before the call, and after it.
  Draws first_draw;
  Draws end_of_draws;
  // What a forward pass keeps for its backward pass. These follow the arguments, or the results, as
  // tensors of bytes.
  LazyStorages saved_arguments;
  LazyStorages saved_results;
};

}  // namespace tarry::aten
