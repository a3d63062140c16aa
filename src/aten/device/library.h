// The engine's threads and whole primitives, as PyTorch provides them.
#pragma once

#include "cpu/support/host.h"

namespace tarry::aten {

const cpu::Threads& threads();
const cpu::Library& library();

}  // namespace tarry::aten
