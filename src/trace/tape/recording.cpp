#include "trace/tape/recording.h"

#include "trace/tape/collective.h"

namespace tarry::trace {
namespace {

thread_local Recording* running = nullptr;

}  // namespace

Recording::Recording(bool is_dry) {
  if (is_dry) {
    tape_ = dry_run_.emplace().tape;
  } else {
    tape_ = std::make_shared<Tape>();
    running = this;
  }
}

Recording::~Recording() {
  if (running == this) running = nullptr;
}

// It lets go of the older storages' values, which a program may then overwrite.
void Recording::stop() {
  if (running == this) running = nullptr;
  if (dry_run_ && dry_run_->draws > 0) refuse("its backward pass draws random numbers");
  dry_run_.reset();
  if (constants_) return;
  constants_ = tape_->take_inputs();
  for (size_t s = 0; s < constants_->size(); ++s) {
    if (is_older(*tape_->slots()[s].storage)) (*constants_)[s].reset();
  }
}

Recording* Recording::current() { return running; }

void Recording::append(const OpCall& call, Frontend& frontend) {
  if (is_collective(*call.signature))
    refuse("it calls a collective at " + frontend.describe(call.site));
  if (!refusal) tape_->append(call);
}

bool Recording::knows(const LazyStorage& storage) const {
  return is_older(storage) || tape_->find(storage) >= 0;
}

void Recording::refuse(const std::string& why) {
  if (!refusal) refusal = why;
}

void Recording::note_error() {
  if (running != nullptr) running->refuse("it catches an error that depends on values");
}

runtime::BufferRef Recording::constant(size_t slot) const {
  const FutureRef& future = constants_.value().at(slot);
  return future ? future->value() : nullptr;
}

}  // namespace tarry::trace
