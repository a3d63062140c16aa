#include "runtime/out_of_memory.h"

#include <stdexcept>

#include "ir/text.h"

namespace tarry::runtime {
namespace {

struct StandardError : std::runtime_error, OutOfMemory {
  using std::runtime_error::runtime_error;
};

void (*the_thrower)(const std::string&) = nullptr;

}  // namespace

// Lightning's batch-size finder knows this error by the quoted words alone.
void throw_out_of_memory(const std::string& detail) {
  const std::string message =
      concat("Tarry is out of memory. ", detail,
             " This is the device's form of \"DefaultCPUAllocator: can't allocate memory\".");
  if (the_thrower != nullptr) the_thrower(message);
  throw StandardError(message);
}

void set_out_of_memory_thrower(void (*thrower)(const std::string&)) { the_thrower = thrower; }

}  // namespace tarry::runtime
