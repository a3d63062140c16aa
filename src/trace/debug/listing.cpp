#include "trace/debug/listing.h"

#include "hlo/translate.h"
#include "trace/tape/lower.h"

namespace tarry::trace {

Listing list_for_xla(const Tape& tape, const std::vector<Root>& inputs,
                     const std::vector<Root>& results, bool with_effects, bool as_hlo,
                     Frontend& frontend, const Sample& sample) {
  hlo::Translation translation =
      hlo::translate(lower_standalone(tape, inputs, results, with_effects, sample));
  std::vector<hlo::Location> locations;
  for (const Entry& entry : tape.entries()) {
    Place place = frontend.place(entry.site);
    locations.push_back({entry.signature->name(), std::move(place.file), place.line});
  }
  return {
      as_hlo ? to_hlo(translation.module, locations) : to_stablehlo(translation.module, locations),
      std::move(translation.inputs)};
}

}  // namespace tarry::trace
