#include "trace/debug/listing.h"

#include <algorithm>

#include "hlo/translate.h"
#include "trace/tape/lower.h"

namespace tarry::trace {
namespace {

std::vector<hlo::Location> locations_of(const Tape& tape, Frontend& frontend) {
  std::vector<hlo::Location> locations;
  for (const Entry& entry : tape.entries()) {
    Place place = frontend.place(entry.site);
    locations.push_back({entry.signature->name(), std::move(place.file), place.line});
  }
  return locations;
}

}  // namespace

std::string dump_for_xla(const Tape& tape, const std::vector<Root>& results, bool with_effects,
                         bool as_hlo, Frontend& frontend, const Sample& sample) {
  const hlo::Module module =
      hlo::translate(lower_standalone(tape, {}, results, with_effects, sample)).module;
  return (as_hlo ? hlo::to_hlo : hlo::to_stablehlo)(module, locations_of(tape, frontend));
}

Listing export_for_xla(const Tape& tape, const std::vector<Root>& inputs,
                       const std::vector<Root>& results, Frontend& frontend) {
  const bool draws = std::ranges::any_of(
      tape.entries(), [](const Entry& entry) { return entry.signature->draw_scalar >= 0; });
  hlo::Translation translation = hlo::translate(
      lower_standalone(tape, inputs, results, true, {}, draws), {.marks_failures = true});
  const bool takes_seed = std::erase(translation.inputs, kSeedInput) > 0;
  return {to_stablehlo(translation.module, locations_of(tape, frontend)),
          std::move(translation.inputs), takes_seed};
}

}  // namespace tarry::trace
