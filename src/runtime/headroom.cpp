#include "runtime/headroom.h"

#include <sys/mman.h>

#include <atomic>

namespace tarry::runtime {
namespace {

std::atomic<size_t> claimed_bytes = 0;
thread_local int claims_on_this_thread = 0;

bool can_map(size_t bytes) {
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return false;
  munmap(mapping, bytes);
  return true;
}

}  // namespace

bool has_headroom(size_t bytes) {
  return can_map(HeadroomClaim::covers_this_thread() ? bytes : bytes + claimed_bytes);
}

HeadroomClaim::~HeadroomClaim() {
  if (!is_held()) return;
  claimed_bytes -= bytes_;
  --claims_on_this_thread;
}

bool HeadroomClaim::try_claim(size_t bytes) {
  // The total grows first, so that two threads cannot both count on the same memory.
  const size_t total = claimed_bytes += bytes;
  if (!can_map(total)) {
    claimed_bytes -= bytes;
    return false;
  }
  bytes_ = bytes;
  ++claims_on_this_thread;
  return true;
}

bool HeadroomClaim::covers_this_thread() { return claims_on_this_thread > 0; }

HeadroomClaim::Helper::Helper(bool is_covered) : is_covered_(is_covered) {
  if (is_covered_) ++claims_on_this_thread;
}

HeadroomClaim::Helper::~Helper() {
  if (is_covered_) --claims_on_this_thread;
}

}  // namespace tarry::runtime
