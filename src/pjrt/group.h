// Processes whose devices run collectives together.
//
// A device that waits in a collective cannot be called back, and by then its program has been
// donated the weights. So the processes meet first. Each announces the collectives of the program
// that it is about to start, and waits until the others have announced the first of them. Their
// programs may end at different collectives. A collective ends only once all have started it, so
// no process gets further ahead than one announcement.
#pragma once

#include <atomic>
#include <mutex>
#include <span>

#include "ir/collective.h"
#include "pjrt/store.h"

namespace tarry::pjrt {

class Group final : public ir::Group {
 public:
  // `position` is this process's among the `ranks`. The store is this group's alone.
  Group(ir::Dims ranks, int world_size, int position, std::shared_ptr<Store> store,
        std::chrono::milliseconds timeout);

  // A line of an announcement that only the ranks with the same `subject` must agree on.
  static std::string about(std::string_view subject, std::string_view line);

  // These two throw runtime::DeviceError, after which the group is closed in every process. The
  // second checks the others' announcements against this one's last.
  void announce(std::vector<std::string> collectives) const;
  void meet(bool waits) const;
  // Later programs fail with this reason.
  void close(const std::string& why) const;

  std::atomic<std::chrono::milliseconds> timeout;

 private:
  [[noreturn]] void fail(const std::string& why) const;
  // The ranks that have yet to announce the first collective.
  ir::Dims absent_ranks() const;

  int position_;
  std::shared_ptr<Store> store_;
  std::vector<std::string> keys_;  // by position

  mutable std::mutex mutex_;
  mutable std::string why_closed_;
  // The last announcement, and how many collectives came before it. Only one program runs at once.
  mutable std::vector<std::string> announced_;
  mutable int64_t first_ = 0;
};

}  // namespace tarry::pjrt
