// Storages on the device are cells, which take memory only once a program has computed them.
#pragma once

#include <c10/core/Allocator.h>

namespace tarry::aten {

c10::Allocator* allocator();

// The deleter of every storage that it makes, whose context is a trace::Cell.
void release_cell(void* cell);

}  // namespace tarry::aten
