// The signature of a collective, such as an all-reduce: a call that every rank must make once.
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
