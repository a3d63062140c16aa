// Communication with other processes, as effects on the tape. So it runs within the step's program,
// in the order in which it was called, whatever else each rank's graph holds.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "ir/expr.h"

namespace tarry::aten {

using Tensors = std::vector<at::Tensor>;

// From a collective's one input to its outputs, one after another. Both are vectors.
using CollectiveLowering = std::function<ir::Expr(const ir::Expr& input)>;

struct Collective {
  std::string name;
  // Calls with the same name, group, settings and layouts must have the same action.
  int64_t group = 0;
  std::vector<std::string> settings;
  Tensors inputs;
  Tensors outputs;
  bool in_place = false;  // it also writes its one input
  // Gets contiguous tensors on the host, and must be done with them when it returns.
  std::function<void(Tensors& inputs, Tensors& outputs)> action;
  // If the devices can run it themselves, for the dtypes that the IR has. Every rank has one, or
  // none does.
  CollectiveLowering lowering;
};

// Records the call if its tensors are the device's. If they are the host's, runs it at once.
void communicate(Collective call);

// Whether this thread's next collectives go through the host, even if the devices could run them.
void keep_collectives_on_host(bool keeps);

// Runs the collectives that are pending. Whatever waits for another rank must do this first, since
// that rank may be waiting in one of them.
void finish_collectives();
// A failure belongs to the thread that recorded the collective, whichever thread finished it.
void raise_failed_collective();

}  // namespace tarry::aten
