// Lowerings that leave the checking of a call, and the layout of its results, to ATen's kernel.
// That costs one run of it for each signature, so the commonest ops do without.
#pragma once

#include "aten/record/lowering.h"

namespace tarry::aten {

using Layouts = std::vector<std::optional<Meta>>;
// Gives a value for each layout. It may leave out those that are undefined or empty.
using Computation = std::function<std::vector<Expr>(Call&, const Layouts&)>;

Rule probed(Computation compute, std::vector<std::string> specialised = {});
// For an op with one result.
Rule probed(std::function<Expr(Call&, const Meta&)> compute,
            std::vector<std::string> specialised = {});

// Declines a tensor that is not of floats.
inline Expr floats(Call& call, int i) {
  Expr x = call.tensor(i);
  require(x && is_float(x.dtype()));
  return x;
}

}  // namespace tarry::aten
