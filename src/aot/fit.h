// Finds, for each number of a plan that depends on the sizes, a formula that gives it.
//
// Such a number is an extent, a stride, an offset or a count of bytes. It is nearly always a
// constant times some of the extents of the model's tensors, and otherwise has a factor that is a
// short sum of those. A float is mostly a ratio of two. Few formulas are so simple, so a dozen
// plans determine one.
#pragma once

#include "compiled/archive.h"
#include "compiled/manifest.h"

namespace tarry::aot {

using Sizes = std::vector<int64_t>;  // by symbol

// The formulas from which others are built.
struct Factors {
  compiled::Formulas formulas;
  std::vector<compiled::FormulaId> atoms;  // the symbols, and quotients, minima and the like
  std::vector<compiled::FormulaId> all;    // with those that are made of them, and floats
};

class Fit {
 public:
  enum Verdict : uint8_t { Predicted, Refitted, OtherStructure, NoFormula };

  Fit(const Factors& factors, Sizes sizes, compiled::ArchiveWriter plan);

  // Leaves out a plan that gets one of the last two verdicts.
  Verdict add(const Sizes& sizes, const compiled::ArchiveWriter& plan);

  const std::vector<int64_t>& words() const { return first_.words; }
  const std::vector<Sizes>& sizes() const { return sizes_; }
  const compiled::Formulas& formulas() const { return formulas_; }
  const std::vector<compiled::Patch>& patches() const { return patches_; }

 private:
  bool refit();

  const Factors* factors_;
  compiled::ArchiveWriter first_;
  std::vector<Sizes> sizes_;
  std::vector<std::vector<int64_t>> plans_;
  compiled::Formulas formulas_;
  std::vector<compiled::Patch> patches_;
};

}  // namespace tarry::aot
