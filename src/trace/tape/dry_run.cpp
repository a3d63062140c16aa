#include "trace/tape/dry_run.h"

#include <utility>

namespace tarry::trace {
namespace {

thread_local DryRun* innermost = nullptr;

}  // namespace

CaptureRefused::CaptureRefused(const std::string& why) : std::runtime_error(kPrefix + why) {
  if (innermost != nullptr) innermost->refusal = why;
}

DryRun::DryRun() : outer_(std::exchange(innermost, this)) {}

DryRun::~DryRun() { innermost = outer_; }

DryRun* DryRun::current() { return innermost; }

bool DryRun::plans_any_sizes() {
  for (const DryRun* each = innermost; each != nullptr; each = each->outer_) {
    if (each->has_any_sizes) return true;
  }
  return false;
}

void DryRun::add_input(LazyStorage& storage) {
  storage.future = std::make_shared<FutureBuffer>();
  tape->slot_of(storage);
}

}  // namespace tarry::trace
