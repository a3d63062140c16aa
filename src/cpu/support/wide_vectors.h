// Plain C++ is compiled for the oldest processors. This gives a loop wider vectors where there are
// any. It leaves out FMA, so that results are the same on all of them.
#pragma once

#include "runtime/processor.h"

namespace tarry::cpu {

#ifdef __x86_64__

template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
void with_wide_vectors(const Loop& loop) {
  static const bool has_avx2 = runtime::has_feature("x86-64-v3");
  has_avx2 ? with_avx2(loop) : loop();
}

#else

template <class Loop>
void with_wide_vectors(const Loop& loop) {
  loop();
}

#endif

}  // namespace tarry::cpu
