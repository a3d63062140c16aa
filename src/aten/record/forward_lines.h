// Gives the ops of a backward pass the lines of the forward ops that they differentiate.
#pragma once

#include "trace/tape/frontend.h"

namespace tarry::aten {

// Takes the site of an op that is being recorded, and gives the one to keep. Only the forward ops
// that it was called for are known.
trace::Site with_forward_line(trace::Site site, bool is_in_backward_pass);

}  // namespace tarry::aten
