// The backend of torch.distributed that is named "xla". It records collectives, which the devices
// then run themselves, or else Gloo on the program's own buffers.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "pjrt/group.h"

namespace tarry::aten {

// `devices` is null unless those of these ranks can reach each other.
c10::intrusive_ptr<c10d::Backend> make_process_group(const c10::intrusive_ptr<c10d::Backend>& gloo,
                                                     std::shared_ptr<pjrt::Group> devices);

void register_ddp_timer();

}  // namespace tarry::aten
