// Lets a run overwrite its donated inputs, and still leave them whole if memory runs out.
//
// The memory plan overwrites no input until every check and host call has passed. But the steps
// after that still allocate: results and scratch in routines, and small bookkeeping anywhere. So
// before an input is overwritten, one of two things is made sure:
//   the run has claimed headroom for all that its remaining steps could allocate; or
//   the input has been backed up, to be restored if the run fails.
// A claim costs two system calls and covers every later input. Small inputs, such as batch norm's
// statistics, are quicker to back up. Large ones are backed up only when memory is nearly used up.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/buffer.h"
#include "runtime/headroom.h"

namespace tarry::cpu {

// Restores the inputs that it has backed up when it is destroyed, unless the run has succeeded.
class DonationGuard {
 public:
  DonationGuard() = default;
  DonationGuard(const DonationGuard&) = delete;
  DonationGuard& operator=(const DonationGuard&) = delete;
  ~DonationGuard();

  // Takes the buffer out of `input`, for overwriting. `bytes_to_finish` is the most that the rest
  // of the run could allocate. If this throws, `input` is as it was.
  runtime::BufferRef take(runtime::BufferRef& input, int64_t bytes_to_finish);

  void succeed() { backups_.clear(); }

 private:
  struct Backup {
    runtime::BufferRef* input;
    runtime::BufferRef original;  // which may be memory that the caller's tensor lent
    runtime::BufferRef copy;
  };

  runtime::HeadroomClaim claim_;
  std::vector<Backup> backups_;
};

}  // namespace tarry::cpu
