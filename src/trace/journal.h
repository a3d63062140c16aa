// What the external calls of a failed program did, so that its replay calls none of them again.
#pragma once

#include <exception>
#include <map>

#include "trace/tape/tape.h"

namespace tarry::trace {

class Journal final : public runtime::Journal {
 public:
  struct Outcome {
    // The storages that the call wrote, and then its results.
    std::vector<runtime::BufferRef> values;
    std::exception_ptr error;
  };

  explicit Journal(const Tape& tape) : tape_(tape) {}

  void call(const runtime::HostOp& op, int origin, std::span<std::byte* const> storages,
            const runtime::Word* words, std::span<runtime::BufferRef> results) override;
  // Null if the entry has not run.
  const Outcome* find(int entry) const;
  // If not, the tape cannot be replayed.
  bool is_complete() const { return is_complete_; }

 private:
  bool may_fail_after(int entry);

  const Tape& tape_;
  std::optional<int> last_fallible_;
  bool is_complete_ = true;
  std::map<int, Outcome> outcomes_;
};

}  // namespace tarry::trace
