// PyTorch runs a composite kernel on any device, but some read their tensors' memory, and ours has
// no address. Each of those gets a kernel that runs it on the host. tests/python/crash_sweep.py
// looks for more of them.
#pragma once

namespace tarry::aten {

void register_memory_readers();
// For recurrent layers on packed sequences, where they have no kernel of ours.
void register_readers_of_batch_sizes();

}  // namespace tarry::aten
