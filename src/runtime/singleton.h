#pragma once

#include <pthread.h>

namespace tarry::runtime {

// The process's one `T`, which has a `mutex`. It is never destroyed, since tensors outlive static
// destructors, and a fork waits for the mutex, so that the child finds it free.
template <class T>
T& singleton() {
  static T* const instance = [] {
    const auto unlock = [] { singleton<T>().mutex.unlock(); };
    pthread_atfork([] { singleton<T>().mutex.lock(); }, unlock, unlock);
    return new T;
  }();
  return *instance;
}

}  // namespace tarry::runtime
