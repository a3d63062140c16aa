// The parts of linking that differ between x86-64 and aarch64. `machine` is ELF's number for one.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace tarry::aot {

inline constexpr int64_t kAddressBytes = 8;

// Code that jumps to the address that is stored just before it.
std::string_view jump_to_import(int machine);

// How 32 bits of an image refer to another place in it.
struct Relocation {
  enum Referent : uint8_t {
    Data,      // of the image's own
    Function,  // of the image's own, or the jump to an imported one
    Address,   // where an imported function's address is stored
  };
  enum Encoding : uint8_t {
    Distance,  // in bytes
    Branch,    // the distance in instructions, in `b` or `bl`
    Page,      // the distance between 4 KiB blocks, in `adrp`
    InPage,    // the rest of the address, in an addition, a load or a store
  };

  void apply(std::span<std::byte> image, int64_t place, int64_t target) const;

  Referent to;
  Encoding encoding;
  int scale = 0;  // a load or store counts in units of 2^scale bytes
};

// Throws for a type that generated code is not known to have.
Relocation relocation_of(uint32_t type);

}  // namespace tarry::aot
