// A failed program is rerun op by op, but a custom op or a collective must not run twice. The
// journal keeps what each such call gave, for the rerun to use.
#pragma once

#include <exception>
#include <map>

#include "trace/tape/tape.h"

namespace tarry::trace {

class Journal final : public runtime::Journal {
 public:
  struct Record {
    // The storages that the call wrote, and then its results.
    std::vector<runtime::BufferRef> values;
    std::exception_ptr error;
  };

  explicit Journal(const Tape& tape) : tape_(tape) {}

  void call(const runtime::HostOp& op, int origin, std::span<std::byte* const> storages,
            const runtime::RuntimeScalar* runtime_scalars,
            std::span<runtime::BufferRef> results) override;
  void note_collectives() override { has_device_collectives_ = true; }
  bool has_device_collectives() const { return has_device_collectives_; }
  // Null if the entry has not run.
  const Record* find(int entry) const;
  // False if a call was made and not kept, so that the tape cannot be rerun.
  bool is_complete() const { return is_complete_; }

 private:
  bool may_fail_after(int entry);

  const Tape& tape_;
  std::optional<int> last_fallible_;
  bool is_complete_ = true;
  bool has_device_collectives_ = false;
  std::map<int, Record> records_;
};

}  // namespace tarry::trace
