// Storages on the device take memory only once a program has computed them.
#pragma once

#include <c10/core/Allocator.h>

namespace tarry::aten {

c10::Allocator* allocator();

// The deleter of every storage that it makes, whose context is a trace::LazyStorage.
void release_storage(void* storage);

}  // namespace tarry::aten
