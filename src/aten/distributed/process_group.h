// The backend of torch.distributed that is named "xla". It records collectives, which Gloo then
// runs on the program's own buffers.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace tarry::aten {

c10::intrusive_ptr<c10d::Backend> make_process_group(const c10::intrusive_ptr<c10d::Backend>& gloo);

void register_ddp_timer();

}  // namespace tarry::aten
