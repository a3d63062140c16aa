#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

namespace tarry::aten {

// Runs the op's CPU kernel now, on the operands' own buffers, with their aliasing intact. This is
// for ops that cannot wait on the tape, and for calls whose outcome only eager can tell.
void run_immediately(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace tarry::aten
