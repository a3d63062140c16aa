#include "trace/capture.h"

#include <utility>

namespace tarry::trace {
namespace {

thread_local Capture* innermost = nullptr;

}  // namespace

Capture::Capture() : outer_(std::exchange(innermost, this)) {}

Capture::~Capture() { innermost = outer_; }

Capture* Capture::current() { return innermost; }

void Capture::add_input(Cell& cell) {
  cell.datum = std::make_shared<Datum>();
  tape->slot_of(cell);
  cell.held_by_tape = false;
}

}  // namespace tarry::trace
