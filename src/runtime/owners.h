// Counting the owners of a shared object, in order to change it if there is no other.
#pragma once

#include <atomic>
#include <memory>

namespace tarry::runtime {

// `use_count` orders nothing, so on Arm the caller could miss what a former owner did before it let
// go, such as taking a reference to a part of the object.
template <class T>
int64_t owner_count(const std::shared_ptr<T>& object) {
  const int64_t count = object.use_count();
  std::atomic_thread_fence(std::memory_order_acquire);
  return count;
}

}  // namespace tarry::runtime
