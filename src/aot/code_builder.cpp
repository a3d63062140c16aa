#include "aot/code_builder.h"

#include "compiled/machine_code.h"
#include "cpu/codegen/emit.h"

namespace tarry::aot {

int64_t CodeBuilder::add(const cpu::Kernel& kernel) {
  const auto [entry, is_new] = kernels_.try_emplace(kernel.key());
  if (!is_new) return entry->second;
  cpu::Writer writer;
  emit_kernel(writer, kernel, "kernel", target_);
  return entry->second = linker.add(objects_.object_of(writer.module(), 1)).at("kernel");
}

cpu::Module CodeBuilder::link(const cpu::RoutineEmitter& emitter, uint64_t variant) {
  const std::vector<std::string>& names = emitter.names();
  const auto& offsets = linker.add(objects_.object_of(emitter.module(), std::ssize(names)));
  for (const std::string& name : names) {
    std::string symbol = compiled::routine_symbol(name, variant);
    ensure(std::ranges::count(routine_symbols, symbol, &compiled::CodeSymbol::name) == 0,
           "two routines have a function named ", name);
    routine_symbols.push_back({std::move(symbol), offsets.at(name)});
  }
  return {std::vector<void*>(names.size())};
}

}  // namespace tarry::aot
