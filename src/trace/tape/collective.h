// An external call to other ranks.
#pragma once

#include "trace/tape/signature.h"

namespace tarry::trace {

class Collective : public Signature {
 public:
  Collective() { effectful = external = true; }
};

inline bool is_collective(const Signature& signature) {
  return signature.external && dynamic_cast<const Collective*>(&signature) != nullptr;
}

}  // namespace tarry::trace
