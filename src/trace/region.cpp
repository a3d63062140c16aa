#include "trace/region.h"

#include <algorithm>

#include "ir/hash.h"
#include "ir/text.h"
#include "trace/debug/describe.h"

namespace tarry::trace {
namespace {

// In the words of PyTorch/XLA, whose users match on them.
std::string label(const Signature& signature) {
  return concat("[] ", signature.name(), ", xla_shape=", describe_outputs(signature),
                ", dynamic_dims: ()");
}

std::string label(const TracedOp* op) {
  return op != nullptr ? label(*op->signature) : "the end of the function";
}

void append_stack(std::string& text, const std::vector<Site>& stack, Frontend& frontend) {
  for (auto site = stack.rbegin(); site != stack.rend(); ++site) {
    const Place place = frontend.place(*site);
    append(text, "\n  File \"", place.file, "\", line ", place.line, ", in ", place.function);
  }
}

}  // namespace

std::vector<std::shared_ptr<Region>>& open_regions() {
  thread_local std::vector<std::shared_ptr<Region>> regions;
  return regions;
}

const Region* full_graph_region() {
  const auto& regions = open_regions();
  const auto strict = std::ranges::find_if(regions, &Region::full_graph);
  return strict == regions.end() ? nullptr : strict->get();
}

void Region::admit(const OpCall& call, Frontend& frontend) {
  wiring_ = 0;
  const size_t operands = call.signature->operands.size();
  for (size_t i = 0; i < operands; ++i) {
    const uint64_t serial = call.storages[i]->serial;
    wiring_ = mix(wiring_, 1 + numbers_.try_emplace(serial, numbers_.size()).first->second);
  }
  known_ = walk_.knows(*call.signature, wiring_);
  if (known_ || !walk_.is_full()) return;
  const TracedOp got{call.signature, wiring_};
  refuse(&got, frontend);
}

void Region::advance(const OpCall& call, Frontend& frontend) {
  for (const LazyStorage* result : call.storages.subspan(call.signature->operands.size())) {
    numbers_.try_emplace(result->serial, numbers_.size());
  }
  known_ ? walk_.follow(*call.signature, wiring_)
         : walk_.depart({call.signature, wiring_, frontend.current_stack()});
  last_ = call.signature;
}

void Region::admit_end(Frontend& frontend) {
  if (!refused_ && !walk_.knows_end() && walk_.is_full()) refuse(nullptr, frontend);
}

void Region::refuse(const TracedOp* got, Frontend& frontend) {
  refused_ = true;
  const std::vector<const TracedOp*> expected = walk_.expected();
  // This call may have left the known sequences while there was still room for another, which a
  // concurrent call then took. The op at which it left is the one to report.
  if (!walk_.departed().empty()) got = walk_.departed().data();

  std::string text =
      concat("Maximum number of different graphs allowed per function exceeded: ", *trie_->limit);
  if (got != nullptr) {
    append(text, "\nGot: ", label(got));
  } else {
    append(text, "\nReached the end of the function at: ", last_ ? label(*last_) : "its start");
  }
  if (expected.size() == 1) {
    append(text, "\nExpected: ", label(expected[0]));
  } else {
    text += "\nExpected either of:";
    for (const TracedOp* op : expected) append(text, "\n  - ", label(op));
  }

  append(text, "\n\nThis call of ", name, " (most recent call last):");
  append_stack(text, frontend.current_stack(), frontend);
  for (const TracedOp* op : expected) {
    if (op == nullptr) continue;
    append(text, "\n\nThe expected ", op->signature->name(), " was first recorded at:");
    append_stack(text, op->stack, frontend);
    if (got != nullptr)
      append(text, "\nThis call differs: ", describe_difference(*op->signature, *got->signature),
             '.');
  }
  frontend.raise(Refusal::GraphLimit, text);
}

}  // namespace tarry::trace
