#include "trace/tape/capture.h"

#include <utility>

namespace tarry::trace {
namespace {

thread_local Capture* innermost = nullptr;

}  // namespace

CaptureRefused::CaptureRefused(const std::string& why) : std::runtime_error(kPrefix + why) {
  if (innermost != nullptr) innermost->refusal = why;
}

Capture::Capture() : outer_(std::exchange(innermost, this)) {}

Capture::~Capture() { innermost = outer_; }

Capture* Capture::current() { return innermost; }

void Capture::add_input(LazyStorage& storage) {
  storage.future = std::make_shared<FutureBuffer>();
  tape->slot_of(storage);
}

}  // namespace tarry::trace
