// Explains a cache miss by the known graph that is most like it.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/metrics.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

// What is kept of a tape that has run, so that later tapes can be compared with it.
struct Outline {
  struct Op {
    SignatureRef signature;
    Site site;
    uint32_t first_operand;
  };

  Outline(const Tape& tape, uint64_t hash, Site flushed_at, ir::Placement placement = {});

  uint64_t hash;
  Site flushed_at;
  ir::Placement placement;
  std::vector<Op> ops;
  std::vector<int32_t> operands;       // slots
  std::vector<int64_t> storage_bytes;  // by slot
};

// Where, and how, a new graph first differs from a known one.
struct Departure {
  std::shared_ptr<const Outline> known;
  std::shared_ptr<const Outline> got;
  size_t op;  // the first that differs; one past the last of a graph that ends there
  Site site;
  std::string what;
  bool is_of_size = false;  // the two have the same ops, on other shapes
};

// For a known graph that is now wanted with more results than any of its programs `computed`.
Departure explain_new_results(const std::shared_ptr<const Outline>& outline, const Tape& tape,
                              const std::vector<bool>& wanted, const std::vector<bool>& computed);
// For a known graph whose programs took this runtime scalar for fixed.
Departure explain_new_scalar(const std::shared_ptr<const Outline>& outline, const Tape& tape,
                             int scalar);

class Recompiles {
 public:
  static constexpr size_t kRemembered = 64;
  // A line that has caused this many recompiles is not warming up.
  static constexpr int kTolerated = 8;
  // Nor are they worth a warning, unless they take this much of the time.
  static constexpr double kToleratedShare = 0.1;

  // Notes that a graph has run.
  void remember(const std::shared_ptr<const Outline>& outline);
  // Compares it with the nearest recent graph. Gives nothing if none is related to it, by having
  // the same ops, a source line in common, or the same line that flushed it.
  std::optional<Departure> explain(const std::shared_ptr<const Outline>& outline) const;
  // Counts a recompile. Once for a loop that keeps making costly ones, says how many it has made.
  std::optional<int> count_to_warn_of(const Departure& departure, double nanoseconds);

  void clear() { *this = {}; }

 private:
  struct Tally {
    int count = 0;
    bool has_warned = false;
    double nanoseconds = 0;    // of all but the first
    runtime::Stopwatch since;  // the first
  };

  std::deque<std::shared_ptr<const Outline>> recent_;  // the latest first
  std::map<Site, Tally> tallies_;                      // by the line that caused them
};

}  // namespace tarry::trace
