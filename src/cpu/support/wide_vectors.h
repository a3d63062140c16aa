// Plain C++ is compiled for the oldest processors. This gives a loop wider vectors where there are
// any. It leaves out FMA, so that results are the same on all of them.
#pragma once

namespace tarry::cpu {

#ifdef __x86_64__

template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
void with_wide_vectors(const Loop& loop) {
  if (__builtin_cpu_supports("avx2")) return with_avx2(loop);
  loop();
}

#else

template <class Loop>
void with_wide_vectors(const Loop& loop) {
  loop();
}

#endif

}  // namespace tarry::cpu
