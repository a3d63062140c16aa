// Waiting for another thread without sleeping.
#pragma once

#include <thread>

#include "runtime/metrics.h"

namespace tarry::cpu {

// In nanoseconds. A waiting thread spins, then yields its core to any other, and then sleeps.
inline constexpr double kSpinTime = 50e3;
inline constexpr double kYieldTime = 1e6;

// Returns false if `is_ready` is still false after `limit` nanoseconds.
template <class Ready>
bool spin_until(const Ready& is_ready, double limit) {
  constexpr int kSpinsPerLook = 32;  // at the clock
  for (const runtime::Stopwatch waited;;) {
    for (int i = 0; i < kSpinsPerLook; ++i) {
      if (is_ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#else
      // Arm's `yield` takes no time on a core without hyper-threads, and this takes a little.
      asm volatile("isb");
#endif
    }
    if (waited.nanoseconds() >= limit) return false;
    if (waited.nanoseconds() > kSpinTime) std::this_thread::yield();
  }
}

}  // namespace tarry::cpu
