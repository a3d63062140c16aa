#include "compiled/machine_code.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <system_error>

#include "compiled/file.h"

namespace tarry::compiled {

MachineCode::MachineCode(const Build& build, std::span<const std::byte> image)
    : target_(cpu::find_target(build.target)->target()),
      pages_(map_pages(image.size(), PROT_READ | PROT_WRITE)) {
  std::ranges::copy(image, pages_.get());
  for (const CodeSymbol& import : build.imports) {
    const void* const address = dlsym(RTLD_DEFAULT, import.name.c_str());
    if (address == nullptr)
      throw Error(Error::Processor, "it calls ", import.name,
                  ", which this system's libraries lack");
    std::memcpy(pages_.get() + import.offset, static_cast<const void*>(&address), sizeof address);
  }
  if (mprotect(pages_.get(), image.size(), PROT_READ | PROT_EXEC) != 0) {
    throw Error(Error::Processor,
                "this process may not load machine code: ", std::generic_category().message(errno));
  }
  auto* const start = reinterpret_cast<char*>(pages_.get());
  __builtin___clear_cache(start, start + image.size());
  for (const CodeSymbol& routine : build.routines) routines_[routine.name] = routine.offset;
}

cpu::Module MachineCode::link(const cpu::RoutineEmitter& emitter, uint64_t variant) {
  cpu::Module module{{}, pages_};
  for (const std::string& name : emitter.names()) {
    const auto found = routines_.find(routine_symbol(name, variant));
    expect(found != routines_.end(), "it lacks the function ", name);
    module.functions.push_back(pages_.get() + found->second);
  }
  return module;
}

}  // namespace tarry::compiled
