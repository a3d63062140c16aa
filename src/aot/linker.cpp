#include "aot/linker.h"

#include <elf.h>

#include "aot/relocations.h"

namespace tarry::aot {
namespace {

class ElfObject {
 public:
  explicit ElfObject(std::string_view bytes) : bytes_(bytes) {
    const auto header = table<Elf64_Ehdr>(0, sizeof(Elf64_Ehdr)).at(0);
    machine = header.e_machine;
    sections = table<Elf64_Shdr>(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
    const Elf64_Shdr& own =
        *std::ranges::find(sections, Elf64_Word{SHT_SYMTAB}, &Elf64_Shdr::sh_type);
    symbols = table<Elf64_Sym>(own.sh_offset, own.sh_size);
    names_ = contents(sections.at(own.sh_link));
  }

  template <class Entry>
  std::vector<Entry> table(size_t offset, size_t bytes) const {
    std::vector<Entry> entries(bytes / sizeof(Entry));
    bytes_.copy(reinterpret_cast<char*>(entries.data()), entries.size() * sizeof(Entry), offset);
    return entries;
  }
  std::string_view contents(const Elf64_Shdr& section) const {
    return bytes_.substr(section.sh_offset, section.sh_size);
  }
  std::string name_of(const Elf64_Sym& symbol) const {
    const std::string_view rest = names_.substr(symbol.st_name);
    return std::string(rest.substr(0, rest.find('\0')));
  }

  int machine;
  std::vector<Elf64_Shdr> sections;
  std::vector<Elf64_Sym> symbols;

 private:
  std::string_view bytes_;
  std::string_view names_;
};

}  // namespace

int64_t Linker::append(std::string_view bytes, int64_t alignment) {
  const int64_t start = (std::ssize(image) + alignment - 1) / alignment * alignment;
  image.resize(start + bytes.size());
  bytes.copy(reinterpret_cast<char*>(image.data() + start), bytes.size());
  return start;
}

int64_t Linker::import(const std::string& function, int machine) {
  const auto known = std::ranges::find(imports, function, &compiled::CodeSymbol::name);
  if (known != imports.end()) return known->offset;
  const int64_t place = append(std::string(kAddressBytes, '\0'), kAddressBytes);
  append(jump_to_import(machine), 1);
  return imports.emplace_back(compiled::CodeSymbol{function, place}).offset;
}

const std::map<std::string, int64_t>& Linker::add(const std::string& object) {
  // Each section starts a cache line, so that how its loops lie does not depend on the others.
  constexpr int64_t kLeastAlignment = 64;
  const auto [entry, is_new] = objects_.try_emplace(object);
  if (!is_new) return entry->second;
  const ElfObject elf(object);
  std::vector<int64_t> starts;  // by section; -1 for one that is left out
  for (const Elf64_Shdr& section : elf.sections) {
    const bool is_loaded = section.sh_type == SHT_PROGBITS && (section.sh_flags & SHF_ALLOC) != 0;
    ensure((section.sh_flags & SHF_WRITE) == 0, "generated code has data that it writes");
    starts.push_back(is_loaded ? append(elf.contents(section),
                                        std::max<int64_t>(section.sh_addralign, kLeastAlignment))
                               : -1);
  }
  const auto address_of = [&](const Elf64_Sym& symbol) {
    ensure(starts.at(symbol.st_shndx) >= 0, "generated code refers to a section that is left out");
    return starts[symbol.st_shndx] + static_cast<int64_t>(symbol.st_value);
  };
  for (const Elf64_Shdr& section : elf.sections) {
    if (section.sh_type != SHT_RELA || starts.at(section.sh_info) < 0) continue;
    for (const Elf64_Rela& relocation : elf.table<Elf64_Rela>(section.sh_offset, section.sh_size)) {
      const Elf64_Sym& symbol = elf.symbols.at(ELF64_R_SYM(relocation.r_info));
      const Relocation kind = relocation_of(ELF64_R_TYPE(relocation.r_info));
      const bool is_imported = symbol.st_shndx == SHN_UNDEF;
      ensure(kind.to == Relocation::Function || is_imported == (kind.to == Relocation::Address),
             "generated code cannot refer to ", elf.name_of(symbol), " in that way");
      const int64_t target = !is_imported
                                 ? address_of(symbol)
                                 : import(elf.name_of(symbol), elf.machine) +
                                       (kind.to == Relocation::Function ? kAddressBytes : 0);
      const int64_t place = starts[section.sh_info] + static_cast<int64_t>(relocation.r_offset);
      kind.apply(image, place, target + relocation.r_addend);
    }
  }
  for (const Elf64_Sym& symbol : elf.symbols) {
    if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC)
      entry->second[elf.name_of(symbol)] = address_of(symbol);
  }
  return entry->second;
}

}  // namespace tarry::aot
