// Headroom is memory that the system would still give this process. Work that cannot recover from
// a failed allocation asks for headroom before it starts. Asking touches no page: it maps the
// memory and unmaps it again, so it sees the limits that an allocation would see.
#pragma once

#include <cstddef>

namespace tarry::runtime {

// Whether `bytes` could be mapped now. Unless this thread works under a claim, it does not count
// the memory that others have claimed.
bool has_headroom(size_t bytes);

// Keeps headroom for the thread that made it, until it is destroyed: the pool does not grow into
// that memory for other threads. Allocations that bypass the pool can still take it.
class HeadroomClaim {
 public:
  HeadroomClaim() = default;
  HeadroomClaim(const HeadroomClaim&) = delete;
  HeadroomClaim& operator=(const HeadroomClaim&) = delete;
  ~HeadroomClaim();

  // Returns false, and claims nothing, if there is less. May succeed only once.
  bool try_claim(size_t bytes);
  bool is_held() const { return bytes_ > 0; }

  static bool covers_this_thread();

  // Extends another thread's claim to a thread that helps it, for a scope.
  class Helper {
   public:
    explicit Helper(bool is_covered);
    Helper(const Helper&) = delete;
    Helper& operator=(const Helper&) = delete;
    ~Helper();

   private:
    bool is_covered_;
  };

 private:
  size_t bytes_ = 0;
};

}  // namespace tarry::runtime
