// The lowered calls for which the CPU engine uses the op's own kernel. `make cliffs` finds them.
#pragma once

#include "aten/record/signature.h"

namespace tarry::aten {

// `signature` must have the call's results.
bool is_quicker_on_host(const Arguments& arguments, const Signature& signature);

}  // namespace tarry::aten
